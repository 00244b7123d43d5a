"""The base class of the clip generators, instrument pools, and excerpts of real recordings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from keras_notes.core.annotations import Clip
from keras_notes.core.beats import BeatGrid
from keras_notes.core.constants import FRAME_RATE, HIGHEST_PITCH, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.contour import FrameContour, count_frames
from keras_notes.core.note_array import NoteArray
from keras_notes.synthesis.effects import PRE_ROLL
from keras_notes.synthesis.pack import NoteBank, Pack, Recording
from keras_notes.synthesis.signals import compute_rms, interpolate_cubic, sample_weighted_item

MAX_SHIFT_SEMITONES = 5


class Excerpt:
    """A random segment of `recording`, resampled to `length` samples with a pitch shift of `semitones`."""

    def __init__(self, rng: Generator, recording: Recording, length: int, semitones: float) -> None:
        self._recording = recording
        self.has_ends = recording.annotations.has_ends
        self._length = length
        self._semitones = semitones
        self._speed = 2 ** (semitones / 12)
        self._start_time = rng.uniform(-0.1, max(len(recording.tracks) - length * self._speed, 0) / SAMPLE_RATE + 0.1)

    def read_track(self, channel: int = -1, shift_seconds: float = 0, speed_factor: float = 1) -> np.ndarray:
        """Return `channel` including the pre-roll, scaled so that the entire track has an RMS of about 1."""
        indices = np.arange(-PRE_ROLL, self._length)
        positions = (self._start_time + shift_seconds) * SAMPLE_RATE + self._speed * speed_factor * indices
        track, start = self._recording.tracks[:, channel], max(int(positions[0]) - 2, 0)
        segment = np.pad(track[start : max(int(positions[-1]), 0) + 4], 2).astype(np.float32)
        track_rms = compute_rms(track[::7].astype(np.float32))
        return interpolate_cubic(segment, np.maximum(positions - start + 2, 0)) / track_rms

    def get_contour(self) -> FrameContour | None:
        if (contour := self._recording.annotations.contour) is None:
            return None
        pitches = contour.to_frames(count_frames(len(self._recording.tracks)))
        times = self._start_time + np.arange(count_frames(self._length)) / FRAME_RATE * self._speed
        return FrameContour(FrameContour((pitches + self._semitones) * (pitches > 0)).pitches_at(times))

    def get_beats(self) -> BeatGrid | None:
        """Return all of the recording's beats, with times relative to the excerpt."""
        if (beats := self._recording.annotations.beats) is None:
            return None
        return beats.shift_times(-self._start_time).scale_times(1 / self._speed)

    def get_notes(self) -> NoteArray | None:
        if (notes := self._recording.annotations.notes) is None:
            return None
        notes = notes.crop(self._start_time, self._length * self._speed / SAMPLE_RATE).change_speed(self._semitones)
        return notes.select_pitch_range(LOWEST_PITCH, HIGHEST_PITCH)


@dataclass
class ClipGenerator:
    """Base class of the infinite training clip generators. A clip depends only on its index and these fields."""

    pack: Pack
    length: int  # in samples
    seed: int
    music: str = "lines"
    instrument: NoteBank | None = None  # if set, the only instrument that renders the music or its melody
    recording_fractions: Mapping[str, float] = field(default_factory=dict)  # recording set name -> fraction of clips

    def __post_init__(self) -> None:
        """Create the instruments. Subclasses override this."""

    @property
    def seconds(self) -> float:
        return self.length / SAMPLE_RATE

    def generate_clip(self, index: int) -> Clip:
        raise NotImplementedError

    def sample_excerpt(self, rng: Generator, fractions: Mapping[str, float], length: int = 0) -> Excerpt | None:
        """Sample from each recording set with its probability in `fractions`, and otherwise return None.

        A nonzero `length` overrides the generator's.
        """
        set_index = int(np.searchsorted(np.cumsum(list(fractions.values())), rng.random()))
        if set_index == len(fractions):
            return None
        recordings = self.pack.recordings[list(fractions)[set_index]]
        lengths = np.array([len(recording.tracks) for recording in recordings])
        recording = sample_weighted_item(rng, recordings, lengths)
        semitones = rng.triangular(-MAX_SHIFT_SEMITONES, 0, MAX_SHIFT_SEMITONES)
        has_integer_pitches = (notes := recording.annotations.notes) is not None and not notes.has_fractional_pitches
        return Excerpt(rng, recording, length or self.length, round(semitones) if has_integer_pitches else semitones)


def create_pool[Item](create_item: Callable[[int], Item], pool_size: int, clips_per_item: int) -> Callable[..., Item]:
    """Return `sample(rng, clip_index)` over `pool_size` cached items, replacing one every `clips_per_item` clips."""
    get_item = lru_cache(pool_size + pool_size // 3)(create_item)
    return lambda rng, clip_index: get_item(clip_index // clips_per_item + int(rng.integers(pool_size)))
