"""The official splits and label directories of MAESTRO and MusicNet, found from a recording's path."""

import json
import os
import re
from functools import cache
from pathlib import Path, PurePosixPath

from keras_notes.core.errors import LabelError
from keras_notes.formats import read_bytes
from keras_notes.formats.delimited_text import TableLayout, read_rows
from keras_notes.formats.splits import UNKNOWN_SPLIT, normalize_split

MAESTRO_METADATA_NAMES = [f"maestro-v{version}.0.0.{suffix}" for version in "321" for suffix in ("csv", "json")]
MAESTRO_METADATA_LAYOUT = TableLayout({"split": (), "midi_filename": ()}, required_count=2, units={})
MAESTRO_STEM_PATTERN = r"(MIDI-Unprocessed|ORIG-MIDI)_.*wav.*"


class SplitFinder:
    """Finds the official subset of recordings, and reads each metadata file once."""

    def __init__(self) -> None:
        self._read_maestro_splits = cache(_read_maestro_splits)

    def find_split(self, recording: Path) -> str | None:
        for path in dict.fromkeys((Path(os.path.abspath(recording)), recording.resolve())):  # either may be a symlink
            if find_musicnet_label_directory(path):
                return normalize_split(path.parent.name.removesuffix("_data"))
            for directory in path.parents:
                if split := self._read_maestro_splits(directory).get(path.stem):
                    return split
        return UNKNOWN_SPLIT if re.fullmatch(MAESTRO_STEM_PATTERN, recording.stem) else None


def find_musicnet_label_directory(recording: Path) -> Path | None:
    """Return `train_labels` for a recording in `train_data`, and likewise for the test subset, if it exists."""
    audio_directory = Path(os.path.abspath(recording)).parent
    if audio_directory.name not in ("train_data", "test_data"):
        return None
    label_directory = audio_directory.with_name(audio_directory.name.replace("_data", "_labels"))
    return label_directory if label_directory.is_dir() else None


def _read_maestro_splits(directory: Path) -> dict[str, str]:
    """Map file stems to their splits, from the MAESTRO metadata file in `directory`; empty if there is none."""
    path = next((directory / name for name in MAESTRO_METADATA_NAMES if os.path.isfile(directory / name)), None)
    if path is None:
        return {}
    content = read_bytes(path)
    rows = read_rows(content, str(path), MAESTRO_METADATA_LAYOUT, dict) if path.suffix == ".csv" else None
    try:
        table = json.loads(content) if rows is None else rows
        if isinstance(table, dict):  # version 3 stores columns
            table = [{name: table[name][key] for name in ("split", "midi_filename")} for key in table["split"]]
        return {PurePosixPath(row["midi_filename"]).stem: normalize_split(row["split"]) for row in table}
    except (ValueError, LookupError, TypeError) as error:
        raise LabelError(f"{path}: expected MAESTRO's split and midi_filename for each piece ({error})") from error
