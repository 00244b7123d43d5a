"""Discovery and parsing of the label files next to recordings. No model is run."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np

from keras_notes import audio, formats
from keras_notes.audio.discovery import IGNORED_SUFFIXES
from keras_notes.core.annotations import Annotations
from keras_notes.core.errors import ForeignFileError, LabelError, LabelWarning, format_list
from keras_notes.core.file_formats import FORMATS, is_contour_file
from keras_notes.core.files import StrPath
from keras_notes.core.notes import note_to_midi
from keras_notes.formats.dataset_layouts import SplitFinder, find_musicnet_label_directory
from keras_notes.formats.delimited_text import decode_lines
from keras_notes.formats.splits import LabelledRecording, select_for_training

type RecordingFiles = StrPath | Iterable[StrPath | tuple[StrPath, StrPath]]

_TABLE_SUFFIXES, _MIDI_SUFFIXES = FORMATS["csv"].readable_suffixes, FORMATS["mid"].readable_suffixes
# In order of preference. A file without an infix may contain lyrics or other text instead.
LABEL_SUFFIXES = [f".notes{suffix}" for suffix in _TABLE_SUFFIXES] + [*_MIDI_SUFFIXES]
LABEL_SUFFIXES += [f".f0{suffix}" for suffix in _TABLE_SUFFIXES] + [*_TABLE_SUFFIXES]
SCORE_SUFFIXES = [f".score{suffix}" for suffix in (*_MIDI_SUFFIXES, *FORMATS["musicxml"].readable_suffixes)]
LABEL_FILE_NAMES = "NAME.mid, NAME.notes.csv, NAME.f0.csv or NAME.txt"
TIME_TOLERANCE_SECONDS = 0.01
MAX_LISTED_PATHS = 10


def find_labelled_recordings(source: RecordingFiles, with_scores: bool = False) -> list[LabelledRecording]:
    """Pair the recordings of `source` with their label files, in path order, and warn about those that have none.

    `source` is a directory, a recording, or a list of those and of (recording, label file) pairs. If `with_scores`,
    a recording may have a score in place of labels.
    """
    is_single_path = isinstance(source, str | os.PathLike)
    entries = [source] if isinstance(source, str | os.PathLike) else list(source)
    description = str(source) if is_single_path else f"the list of {len(entries)} files"
    paths_by_absolute_path = {Path(os.path.abspath(path)): (path, labels) for path, labels in _expand_entries(entries)}
    is_directory = is_single_path and os.path.isdir(description)
    root_directory = (
        description
        if is_directory or not paths_by_absolute_path
        else os.path.commonpath([path.parent for path in paths_by_absolute_path])
    )
    index_directory, split_finder, recordings, skipped_paths = cache(_index_directory), SplitFinder(), [], []
    for absolute_path, (path, label_path) in sorted(paths_by_absolute_path.items()):
        siblings = index_directory(path.parent)
        matched_paths = (
            [label_path] if label_path else _match_files(path.stem, siblings, [*LABEL_SUFFIXES, *SCORE_SUFFIXES])
        )
        if not matched_paths and (label_directory := find_musicnet_label_directory(path)):
            matched_paths = _match_files(path.stem, index_directory(label_directory), LABEL_SUFFIXES)
        if not matched_paths:
            skipped_paths.append(path)
            continue
        label_paths = [candidate for candidate in matched_paths if not _is_score_file(path, candidate)]
        relative_path, split = Path(os.path.relpath(absolute_path, root_directory)), split_finder.find_split(path)
        # Recordings that share a label file, such as take.wav and take.mp3, are one performance.
        group, score_path = matched_paths[0].resolve(), None if label_paths else matched_paths[0]
        read_labels = partial(read_annotations, path, label_paths)
        recordings.append(LabelledRecording(path, relative_path, group, split, read_labels, score_path))
    if not recordings:
        raise LabelError(f"{description} contains no recording with a label file ({LABEL_FILE_NAMES})")
    if not with_scores:
        skipped_paths += [recording.path for recording in recordings if recording.score]
        if not (recordings := [recording for recording in recordings if not recording.score]):
            raise LabelError(f"{description} has only scores as labels; they have no times and suit only fine-tuning")
    if skipped_names := format_list(skipped_paths, MAX_LISTED_PATHS):
        warnings.warn(f"skipped, no {LABEL_FILE_NAMES} found: {skipped_names}", LabelWarning, stacklevel=2)
    return recordings


def _expand_entries(entries: Iterable[StrPath | tuple[StrPath, StrPath]]) -> Iterator[tuple[Path, Path | None]]:
    """Yield (recording path, label path or None) for each recording in `entries`, expanding directories."""
    for entry in entries:
        paths = [Path(entry)] if isinstance(entry, str | os.PathLike) else list(map(Path, entry))
        if missing_paths := [path for path in paths if not path.exists()]:
            raise LabelError(f"{missing_paths[0]}: no such directory or file")
        if len(paths) == 2:
            yield paths[0], paths[1]
        elif len(paths) != 1:
            raise LabelError(f"expected a path or a (recording, label file) pair, but got {entry}")
        elif paths[0].is_dir():
            yield from ((path, None) for path in audio.find_recordings(paths[0], report_skipped=True))
        elif not paths[0].name.lower().endswith(IGNORED_SUFFIXES):  # a glob also matches the label files
            yield paths[0], None


def read_labelled_directory(directory: StrPath) -> dict[Path, Annotations]:
    """Read the labels of the recordings under `directory` that no official split holds out of training."""
    (recordings,) = select_for_training(find_labelled_recordings(directory), None)
    return {recording.path: recording.read_labels() for recording in recordings}


def read_estimate(recording: Path) -> Annotations | None:
    """Read the label files or the JSON file named after `recording`, which itself need not exist."""
    siblings = _index_directory(recording.parent) if recording.parent.is_dir() else {}
    # `transcribe` keeps the suffixes of recordings that share a stem, as in take.mp3.mid.
    for stem, suffixes in product((recording.name, recording.stem), (LABEL_SUFFIXES, FORMATS["json"].suffixes)):
        if paths := _match_files(stem, siblings, suffixes):
            return read_annotations(recording, paths)
    return None


def _is_score_file(recording: Path, path: Path) -> bool:
    return path.name.casefold().removeprefix(recording.stem.casefold()) in SCORE_SUFFIXES


def read_label_file(path: Path) -> Annotations:
    if is_contour_file(path):
        return Annotations(contour=formats.read_contour(path))
    try:
        if path.suffix.lower() == ".txt" and (pitches := _parse_note_names(formats.read_bytes(path), str(path))):
            return Annotations.from_pitches(pitches)
        notes = formats.read_notes(path)
        return Annotations(notes.array, notes.contour)
    except ForeignFileError as error:
        try:
            return Annotations(contour=formats.read_contour(path))
        except ForeignFileError:
            raise error from None


def read_annotations(recording: Path, paths: list[Path]) -> Annotations:
    """Merge the label files `paths` of `recording`. Raise `LabelError` if two of them are inconsistent."""
    labels_by_path, errors = {}, []
    for path in paths:
        try:
            labels_by_path[path] = read_label_file(path)
        except ForeignFileError as error:
            if path.stem.casefold() != recording.stem.casefold():
                raise
            errors.append(error)
    if not labels_by_path:
        raise errors[0]
    contour_paths = [path for path in labels_by_path if labels_by_path[path].contour is not None]
    note_paths = [path for path in labels_by_path if labels_by_path[path].notes is not None]
    for first_path, *other_paths in filter(None, (contour_paths, note_paths)):
        for path in other_paths:
            # MAPS pairs each .mid with a .txt whose offsets may treat the sustain pedal differently.
            if not _are_consistent(
                labels_by_path[first_path], labels_by_path[path], compare_offsets=path.suffix.lower() != ".txt"
            ):
                raise LabelError(f"{first_path} and {path} contain different notes for one recording; remove one")
    note_labels = max(
        (labels_by_path[path] for path in note_paths), key=lambda labels: labels.has_times, default=Annotations()
    )
    return Annotations(
        note_labels.notes, labels_by_path[contour_paths[0]].contour if contour_paths else None, note_labels.has_times
    )


def _index_directory(directory: Path) -> dict[str, Path]:
    return {path.name.casefold(): path for path in directory.iterdir()}


def _match_files(stem: str, siblings: dict[str, Path], suffixes: Sequence[str]) -> list[Path]:
    return [siblings[name] for suffix in suffixes if (name := stem.casefold() + suffix) in siblings]


def _parse_note_names(content: bytes, source: str) -> list[int] | None:
    """Parse a pitch sequence such as "C4 E4 67". Return None if `content` appears to be a table."""
    lines = [(n, line) for n, line in enumerate(decode_lines(content, source), 1) if not line.lstrip().startswith("# ")]
    tokens = [(line_number, token) for line_number, line in lines for token in re.findall(r"[^\s,;|\"]+", line)]
    if not tokens:
        raise ForeignFileError(f"{source} is empty")
    pitches = [_parse_pitch(token) for _, token in tokens]
    if 2 * pitches.count(None) > len(pitches) or re.search(rb"(?m)^[\d.,]*\d[.,]\d+\t", content):
        return None
    if None in pitches:
        line_number, token = tokens[pitches.index(None)]
        raise LabelError(f"{source}, line {line_number}: {token!r} is not a note name such as C4, F#3 or Bb2")
    return [pitch for pitch in pitches if pitch is not None]


def _parse_pitch(token: str) -> int | None:
    return int(token) if re.fullmatch("[0-9]{2,3}", token) and 21 <= int(token) <= 108 else note_to_midi(token)


def _are_consistent(first: Annotations, second: Annotations, compare_offsets: bool) -> bool:
    if first.notes is None or second.notes is None:
        first_rows, second_rows = (np.asarray(labels.contour)[:, :2] for labels in (first, second))
        return len(first_rows) == len(second_rows) and bool(abs(first_rows - second_rows).max(initial=0) < 0.1)
    if not (first.has_times and second.has_times):
        return np.array_equal(first.notes.rounded_pitch, second.notes.rounded_pitch)
    first_notes, second_notes = (
        notes[np.lexsort((notes.onset, notes.rounded_pitch))] for notes in (first.notes, second.notes)
    )
    if not np.array_equal(first_notes.rounded_pitch, second_notes.rounded_pitch):
        return False
    time_errors = np.maximum(
        abs(first_notes.onset - second_notes.onset), compare_offsets * abs(first_notes.offset - second_notes.offset)
    )
    return bool(time_errors.max(initial=0) <= TIME_TOLERANCE_SECONDS)
