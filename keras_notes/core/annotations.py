"""The labels of a recording, and the field table that defines the batch schema."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from keras_notes.core.beats import BeatGrid, build_drum_hits
from keras_notes.core.constants import FRAME_RATE, HOP, SAMPLE_RATE
from keras_notes.core.contour import Contour, FrameContour, count_frames
from keras_notes.core.note_array import ROW_COLUMNS, NoteArray


@dataclass(frozen=True)
class Annotations:
    """The labels of one recording. A field is None if the recording has no such label."""

    notes: NoteArray | None = None
    contour: Contour | None = None
    has_times: bool = True  # False if `notes` gives only the order of the pitches
    has_ends: bool = True  # False if the loss must ignore the offsets of `notes`
    beats: BeatGrid | None = None  # empty if the recording has no pulse
    drum_hits: NoteArray | None = None  # with General MIDI keys as pitches; empty if it has no drums

    @staticmethod
    def from_pitches(pitches: list[Any]) -> Annotations:
        return Annotations(NoteArray.from_rows([(0, 0, pitch, 0) for pitch in pitches]), has_times=False)

    def scale_rhythm_times(self, factor: float) -> Annotations:
        """Multiply the times of `beats` and `drum_hits` by `factor`, for audio that is resampled."""
        beats, hits = self.beats and self.beats.scale_times(factor), self.drum_hits
        hits = hits and hits.map_times(lambda times: times * factor)
        return replace(self, beats=beats, drum_hits=hits)

    @property
    def timed_notes(self) -> NoteArray | None:
        return self.notes if self.has_times else None

    @property
    def is_empty(self) -> bool:
        return all(getattr(self, name) is None for name, field in FIELDS.items() if field.shape)


class Field(NamedTuple):
    """The encoding of a field of `Annotations` in a batch. A boolean field has an empty `shape`."""

    shape: tuple[Any, ...] = ()  # of one clip; the first axis is padded with zeros, and is "rows" or "frames"
    encode: Callable[[Any, int], Any] = lambda flag, frame_count: bool(flag)
    decode: Callable[[Any], Any] = bool


def _encode_notes(notes: NoteArray, frame_count: int) -> np.ndarray:
    """Return the rows of `notes` sorted by onset, with negative onsets last, as the CTC loss expects."""
    return notes.to_rows()[np.argsort(np.where(notes.onset < 0, np.inf, notes.onset), kind="stable")]


def _encode_drum_hits(hits: NoteArray, frame_count: int) -> np.ndarray:
    return np.c_[hits.onset, hits.pitch, hits.velocity]


FIELDS = {
    "notes": Field(("rows", len(ROW_COLUMNS)), _encode_notes, lambda rows: NoteArray.from_rows(rows[rows[:, 2] > 0])),
    "contour": Field(("frames",), lambda contour, frame_count: contour.to_frames(frame_count), FrameContour),
    "has_times": Field(),
    "has_ends": Field(),
    "beats": Field(
        ("rows", 2), lambda beats, _: beats.to_rows(), lambda rows: BeatGrid.from_rows(rows[rows[:, 1] > 0])
    ),
    "drum_hits": Field(("rows", 3), _encode_drum_hits, lambda rows: build_drum_hits(rows[rows[:, 1] > 0])),
}
# The dtype and the shape of each label of a batch, without the batch axis. Each array has a flag for its presence.
BATCH_SCHEMA: dict[str, tuple[str, tuple[Any, ...]]] = {
    **{name: ("float32" if field.shape else "bool", field.shape) for name, field in FIELDS.items()},
    **{f"has_{name}": ("bool", ()) for name, field in FIELDS.items() if field.shape},
    "length": ("int32", ()),
}


@dataclass(frozen=True)
class Clip:
    audio: Any  # samples; for a whole recording, any object that returns them when it is sliced
    annotations: Annotations

    def replace_annotations(self, **fields: Any) -> Clip:
        return Clip(self.audio, replace(self.annotations, **fields))

    def crop(self, start: int, end: int) -> Clip:
        """Select the samples from `start`, a multiple of `HOP`, to `end`."""
        audio, contour = self.audio[start:end], self.annotations.contour
        events = {name: getattr(self.annotations, name) for name in ("notes", "beats", "drum_hits")}
        start_and_duration = start / SAMPLE_RATE, len(audio) / SAMPLE_RATE
        events = {name: value.crop(*start_and_duration) for name, value in events.items() if value is not None}
        if contour is not None:
            contour = FrameContour(contour.to_frames(count_frames(end))[start // HOP :])
        return Clip(audio, replace(self.annotations, contour=contour, **events))

    def split_spans(self, max_seconds: float) -> list[tuple[int, int]]:
        """Return the start and end sample of windows of at most `max_seconds`. An untimed clip is one window."""
        frame_count = count_frames(len(self.audio))
        max_frames = max(int(max_seconds * FRAME_RATE), 1)
        window_count = math.ceil(frame_count / max_frames) if self.annotations.has_times else 1
        boundary_samples = np.minimum(HOP * np.linspace(0, frame_count, window_count + 1).astype(int), len(self.audio))
        return list(pairwise(boundary_samples.tolist()))
