"""Reading and writing of notes, in the formats that `core.file_formats` registers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from keras_notes.core.contour import Contour
from keras_notes.core.errors import ForeignFileError, LabelError, OutputError, translate_import_errors
from keras_notes.core.file_formats import FORMATS, READABLE_FORMATS, WRITABLE_FORMATS, FileFormat, is_contour_file
from keras_notes.core.files import StrPath, write_atomically
from keras_notes.core.notes import Notes
from keras_notes.core.options import WriteOptions, sanitise_text
from keras_notes.formats import tables


def find_format(path: StrPath, formats_by_suffix: Mapping[str, FileFormat] = WRITABLE_FORMATS) -> FileFormat:
    if (suffix := Path(path).suffix.lower()) not in formats_by_suffix:
        raise LabelError(f"{path}: a note file's name must end in one of {', '.join(formats_by_suffix)}")
    return formats_by_suffix[suffix]


@translate_import_errors()
def load_writer(path: StrPath) -> Callable[[Notes, Path, WriteOptions], None]:
    """Import and return the writer for the suffix of `path`. The import is lazy, as some writers load slowly."""
    return import_module(f"{__name__}.{find_format(path).writer}").write_notes


def parse_options(**options: Any) -> WriteOptions:
    """Validate the options of `Notes.save`, and read the file that `beats` may name."""
    if isinstance(path := options.get("beats"), str | os.PathLike):
        options["beats"] = import_module(f"{__name__}.rhythm_tables").read_beats(path)
        if len(options["beats"]) < 2:
            raise LabelError(f"{path}: expected at least 2 beats, but got {len(options['beats'])}")
    return WriteOptions.parse(**options)


def add_default_title(options: WriteOptions, notes: Notes, fallback: str = "") -> WriteOptions:
    """Return `options` with `default_title` set to the score's title, the recording's name or `fallback`."""
    recording_path = _get_source_path(notes)
    title = (notes.structure and notes.structure.title) or (recording_path.stem if recording_path else fallback)
    return replace(options, default_title=sanitise_text(title))


def apply_selection(notes: Notes, options: WriteOptions) -> tuple[Notes, WriteOptions]:
    """Apply `options.part`, `options.bars` and `options.lead_sheet` to `notes`, and align stored chords to beats.

    The `selection` module is imported only if it is needed.
    """
    has_outdated_chords = notes.instrumentation.chords and options.overrides_rhythm
    if options.part is None and options.bars is None and not options.lead_sheet and not has_outdated_chords:
        return notes, options
    return import_module(f"{__name__}.selection").apply_options(notes, options)


def list_output_paths(path: StrPath, has_contour: bool) -> list[Path]:
    """Return the paths written by saving to `path`, including `NAME.f0.csv` for a CSV file if `has_contour`."""
    path, table_format = Path(path), FORMATS["csv"]
    if not has_contour or find_format(path) is not table_format or is_contour_file(path):
        return [path]
    base_name = path.stem[: -len(table_format.infix)] if path.stem.lower().endswith(table_format.infix) else path.stem
    return [path, path.with_name(f"{base_name}.f0.csv")]


def read_notes(path: StrPath) -> Notes:
    reader = import_module(f"{__name__}.{find_format(path, READABLE_FORMATS).reader}")
    return reader.parse_notes(read_bytes(path), str(path))


def is_foreign_file(path: Path) -> bool:
    """Return whether `path` holds data other than notes. A corrupt note file returns False."""
    try:
        read_notes(path)
    except LabelError as error:
        return isinstance(error, ForeignFileError)
    return False


def write_notes(notes: Notes, path: StrPath, options: WriteOptions) -> list[Path]:
    write_file, recording_path = load_writer(path), _get_source_path(notes)
    notes, options = apply_selection(notes, add_default_title(options, notes, Path(path).stem))
    output_paths = list_output_paths(path, notes.contour is not None)
    if recording_path and recording_path.exists() and Path(path).exists() and recording_path.samefile(path):
        raise OutputError(f"output path {path} is the recording that was transcribed; choose another path")
    for output_path in output_paths:
        if not is_contour_file(output_path):
            with write_atomically(output_path) as temporary_path:
                write_file(notes, temporary_path, options)
        elif notes.contour is None:
            raise LabelError(f"{output_path}: the notes have no contour; transcribe with a melody model")
        else:
            write_contour(notes.contour, output_path)
    return output_paths


def read_contour(path: StrPath) -> Contour:
    return tables.parse_contour(read_bytes(path), str(path))


def write_contour(contour: Contour, path: StrPath) -> None:
    with write_atomically(path) as temporary_path:
        tables.write_contour(contour, temporary_path)


def read_bytes(path: StrPath) -> bytes:
    max_bytes = READABLE_FORMATS.get(Path(path).suffix.lower(), FORMATS["csv"]).max_bytes
    try:
        if Path(path).exists() and not Path(path).is_file():  # reading a named pipe would block
            raise LabelError(f"{path} is not a regular file")
        if Path(path).stat().st_size > max_bytes:
            raise LabelError(f"{path} is larger than the limit of {max_bytes // 10**6} MB")
        return Path(path).read_bytes()
    except OSError as error:
        raise LabelError(f"{path}: {error.strerror}") from error


def _get_source_path(notes: Notes) -> Path | None:
    return Path(notes.source[0]) if notes.source and isinstance(notes.source[0], str | os.PathLike) else None
