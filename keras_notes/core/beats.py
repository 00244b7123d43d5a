"""Beats and drum classes: the labels and the results of the rhythm model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.core.note_array import NoteArray

# The General MIDI keys of each drum class. The model reports the first.
DRUM_CLASSES = {
    "kick": (36, 35),
    "snare": (38, 37, 39, 40),
    "hi_hat": (42, 44, 46),
    "tom": (47, 41, 43, 45, 48, 50),
    "cymbal": (49, 51, 52, 53, 55, 57, 59),
}
DRUM_KEYS = np.array([keys[0] for keys in DRUM_CLASSES.values()])
DRUM_HIT_SECONDS = 0.05  # the duration of a hit's note
MIN_BEAT_INTERVAL_SECONDS = 0.05
LIVE_DELAY_FRAMES = 3  # of the rhythm model's `live_` outputs


@dataclass(frozen=True, eq=False)
class BeatGrid:
    """The beats of a recording. Indexing with a slice or a mask selects beats.

    Args:
        times: In seconds, in ascending order.
        is_downbeat: Whether each beat starts a bar; all False if the bars are unknown.

    Example:
        >>> beats = kn.BeatGrid(np.arange(6) / 2, np.arange(6) % 3 == 0)
        >>> beats[beats.is_downbeat].times.tolist()
        [0.0, 1.5]
    """

    times: np.ndarray
    is_downbeat: np.ndarray

    @staticmethod
    def from_rows(rows: ArrayLike) -> BeatGrid:
        """Build a `BeatGrid` from `rows` of (time in seconds, beat number), where beat number 1 is a downbeat."""
        times, numbers = np.reshape(np.asarray(rows, float), (-1, 2)).T
        return BeatGrid(times, numbers == 1)

    def to_rows(self) -> np.ndarray:
        """Return rows of a time and a number that is 1 on a downbeat and 2 on any other beat."""
        return np.c_[self.times, 2 - self.is_downbeat]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: np.ndarray | slice) -> BeatGrid:
        return BeatGrid(self.times[index], self.is_downbeat[index])

    def shift_times(self, seconds: float) -> BeatGrid:
        return BeatGrid(self.times + seconds, self.is_downbeat)

    def scale_times(self, factor: float) -> BeatGrid:
        return BeatGrid(self.times * factor, self.is_downbeat)

    def crop(self, start: float, seconds: float) -> BeatGrid:
        """Select the beats within `seconds` after `start` and one more on each side, with times relative to `start`."""
        first_index, end_index = np.searchsorted(self.times, [start, start + seconds])
        return self[max(first_index - 1, 0) : end_index + 1].shift_times(-start)


@dataclass(frozen=True, slots=True)
class BeatEvent:
    """A predicted beat, which a `Stream` with `beats=True` reports about 0.1 s before it occurs.

    Args:
        kind: Always "beat".
        time: The time of the beat in the audio, in seconds since the stream began.
        beat: Its number in the bar; 1 is the downbeat.
        tempo: In beats per minute.

    Example:
        >>> event = kn.BeatEvent("beat", time=2.5, beat=1, tempo=120.0)
        >>> event.time + 60 / event.tempo  # the next beat
        3.0
    """

    kind: Literal["beat"]
    time: float
    beat: int
    tempo: float


def build_drum_hits(rows: ArrayLike) -> NoteArray:
    """Convert rows of a time, a General MIDI key and a velocity (0 if unknown) to notes."""
    times, keys, velocities = np.reshape(np.asarray(rows, float), (-1, 3)).T
    return NoteArray(times, times + DRUM_HIT_SECONDS, keys, velocities)
