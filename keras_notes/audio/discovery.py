"""Discovery of the audio files in a directory."""

import warnings
from pathlib import Path

from keras_notes.core.errors import SkippedWarning, format_list
from keras_notes.core.file_formats import FORMATS, READABLE_FORMATS

SUFFIXES = {
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".voc"),
    *(".flac", ".alac", ".ape", ".wv", ".tta", ".tak", ".shn", ".dsf", ".dff"),
    *(".mp3", ".mp2", ".mpa", ".mpga", ".m4a", ".m4b", ".m4r", ".aac", ".adts", ".ac3", ".eac3", ".dts", ".mpc"),
    *(".ogg", ".oga", ".opus", ".spx", ".mka", ".weba", ".wma", ".amr", ".awb", ".3ga", ".gsm", ".ra"),
    *(".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".3gp", ".3g2", ".avi", ".wmv", ".asf", ".flv", ".f4v"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".ogv", ".mxf", ".dv", ".rm"),
}
# Label files and this package's outputs, which are skipped without a warning.
IGNORED_SUFFIXES = (*READABLE_FORMATS, *(file_format.output_suffix for file_format in FORMATS.values()))
MAX_LISTED_FILES = 10


def find_recordings(directory: Path, *, report_skipped: bool = False) -> list[Path]:
    """Find the recordings under `directory` recursively by suffix, ignoring hidden files and directories."""
    recordings: list[Path] = []
    skipped_paths: list[Path] = []
    for path in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if not (is_hidden or path.name.lower().endswith(IGNORED_SUFFIXES) or path.is_dir()):
            (recordings if path.suffix.lower() in SUFFIXES and path.is_file() else skipped_paths).append(path)
    if skipped_paths and report_skipped:
        names = format_list(skipped_paths, MAX_LISTED_FILES)
        warnings.warn(f"skipped files without an audio or video suffix: {names}", SkippedWarning, stacklevel=2)
    return recordings
