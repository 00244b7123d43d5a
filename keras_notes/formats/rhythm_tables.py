"""Readers of the beat table `NAME.beats.csv` and the drum hit table `NAME.drums.csv`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_notes import formats
from keras_notes.core.annotations import Annotations
from keras_notes.core.beats import MIN_BEAT_INTERVAL_SECONDS, BeatGrid, build_drum_hits
from keras_notes.core.errors import ForeignFileError, LabelError
from keras_notes.core.files import StrPath
from keras_notes.core.note_array import NoteArray
from keras_notes.formats.delimited_text import TIME_UNITS, TableLayout, parse_number, read_rows

TIME_HEADINGS = ("times", "seconds", "timestamp", "onset", "start")
BEAT_LAYOUT = TableLayout({"time": TIME_HEADINGS, "beat": ("number", "downbeat")}, 2, {"time": TIME_UNITS})
DRUM_LAYOUT = TableLayout({"time": TIME_HEADINGS, "key": ("pitch", "note"), "velocity": ()}, 2, {"time": TIME_UNITS})
RHYTHM_FILE_NAMES = "NAME.beats.csv or NAME.drums.csv"
MAX_BEAT_NUMBER = 24


def read_rhythm_annotations(recording: Path) -> Annotations:
    """Read whichever of `RHYTHM_FILE_NAMES` exist next to `recording`."""
    beats_path, drums_path = (recording.with_suffix(f".{infix}.csv") for infix in ("beats", "drums"))
    return Annotations(
        beats=read_beats(beats_path) if beats_path.exists() else None,
        drum_hits=read_drum_hits(drums_path) if drums_path.exists() else None,
    )


def read_beats(path: StrPath) -> BeatGrid:
    """Read a `BeatGrid` from `path`, whose rows are a time and an optional beat number (1 on a downbeat).

    A file with only a header gives an empty grid.
    """
    content = formats.read_bytes(path)
    try:
        return _parse_beats(content, str(path), BEAT_LAYOUT)
    except LabelError as error:
        if b"." in content and not isinstance(error, ForeignFileError):  # the commas are not decimal marks
            raise
        try:
            return _parse_beats(content, str(path), replace(BEAT_LAYOUT, required_count=1))
        except LabelError as single_column_error:
            raise (single_column_error if isinstance(error, ForeignFileError) else error) from None


def read_drum_hits(path: StrPath) -> NoteArray:
    """Read drum hits from `path`, with the columns time, key (General MIDI) and, optionally, velocity."""
    return build_drum_hits(read_rows(formats.read_bytes(path), str(path), DRUM_LAYOUT, _parse_hit)).sort_by_onset()


def _parse_beats(content: bytes, source: str, layout: TableLayout) -> BeatGrid:
    beats = BeatGrid.from_rows(read_rows(content, source, layout, _parse_beat))
    if len(indices := np.flatnonzero(np.diff(beats.times) < MIN_BEAT_INTERVAL_SECONDS)):
        previous_time, time = beats.times[indices[0] : indices[0] + 2]
        raise LabelError(
            f"{source}: expected ascending beat times at least {MIN_BEAT_INTERVAL_SECONDS} s apart, "
            f"but {time:g} follows {previous_time:g}"
        )
    return beats


def _parse_beat(fields: Mapping[str, str]) -> tuple[float, float]:
    return _parse_time(fields), _parse_integer(fields, "beat", range(MAX_BEAT_NUMBER + 1), default=0)


def _parse_hit(fields: Mapping[str, str]) -> tuple[float, float, float]:
    key, velocity = _parse_integer(fields, "key", range(27, 88)), _parse_integer(fields, "velocity", range(128), 0)
    return _parse_time(fields), key, velocity


def _parse_time(fields: Mapping[str, str]) -> float:
    if not 0 <= (time := parse_number(fields, "time")) < math.inf:
        raise LabelError(f"expected a time of at least 0 seconds, got {time}")
    return time


def _parse_integer(fields: Mapping[str, str], column: str, valid_range: range, default: float | None = None) -> float:
    if (value := parse_number(fields, column, default)) not in valid_range:
        raise LabelError(f"expected an integer {column} from {valid_range[0]} to {valid_range[-1]}, got {value:g}")
    return value
