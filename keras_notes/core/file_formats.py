"""The registry of note file formats. Every list of their suffixes derives from it."""

from pathlib import PurePath
from typing import NamedTuple

GENERIC_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".xml")  # also used by files that contain no notes


class FileFormat(NamedTuple):
    """A note file format. `writer` and `reader` name lazily imported modules of `keras_notes.formats`."""

    suffixes: tuple[str, ...]  # writable, and readable if `reader` is set
    writer: str  # has `write_notes(notes, path, options)`
    reader: str | None = None  # has `parse_notes(content, source)`
    read_only_suffixes: tuple[str, ...] = ()
    infix: str = ""  # between the stem and the suffix of a generated file name
    has_metre: bool = False  # whether it stores a tempo, a metre and a key
    unfolds_repeats: bool = False  # whether repeats are expanded into playback order on writing
    max_bytes: int = 100_000_000  # to read; ten hours of contour take 90 MB, and of MIDI 3 MB

    @property
    def output_suffix(self) -> str:
        return self.infix + self.suffixes[0]

    @property
    def readable_suffixes(self) -> tuple[str, ...]:
        return (*self.suffixes, *self.read_only_suffixes) if self.reader else ()


FORMATS = {
    "mid": FileFormat(
        (".mid", ".midi"), "midi", "midi_reader", has_metre=True, unfolds_repeats=True, max_bytes=20_000_000
    ),
    "csv": FileFormat((".csv",), "tables", "tables", (".tsv", ".txt"), infix=".notes"),
    "json": FileFormat((".json",), "json_notes", "json_notes"),
    "musicxml": FileFormat((".musicxml",), "musicxml", "musicxml_reader", (".mxl", ".xml"), has_metre=True),
    "pdf": FileFormat((".pdf",), "pdf", has_metre=True),
    "svg": FileFormat((".svg",), "svg", has_metre=True),
    "png": FileFormat((".png",), "png"),
    # The infix prevents the output from replacing the recording.
    "wav": FileFormat((".wav",), "wav", infix=".notes", unfolds_repeats=True),
}
READABLE_FORMATS = {suffix: entry for entry in FORMATS.values() for suffix in entry.readable_suffixes}
WRITABLE_FORMATS = {suffix: entry for entry in FORMATS.values() for suffix in entry.suffixes}


def is_contour_file(path: PurePath) -> bool:
    """Return whether `path` has a name such as `NAME.f0.csv` or `NAME.f0.txt`."""
    return path.stem.lower().endswith(".f0") and path.suffix.lower() in FORMATS["csv"].readable_suffixes


def is_note_file(path: PurePath) -> bool:
    return path.suffix.lower() in READABLE_FORMATS and not is_contour_file(path)


def has_generic_suffix(path: PurePath) -> bool:
    return path.suffix.lower() in GENERIC_SUFFIXES and not path.name.lower().endswith(FORMATS["csv"].output_suffix)
