"""The beat grid of a band clip, and the patterns that repeat on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from keras_notes.core.beats import BeatGrid
from keras_notes.synthesis.signals import sample_item, sample_log_uniform

SLOTS_PER_BEAT = 4
# By name: the duration in beats of a pair of notes, and the range of the second note's position within the pair.
SWINGS = {
    "none": (1.0, 0.5, 0.5),
    "eighth": (1.0, 0.57, 0.7),
    "triplet": (1.0, 2 / 3, 2 / 3),
    "sixteenth": (0.5, 0.55, 0.67),
}


@dataclass(frozen=True)
class Timeline:
    """Positions count beats from a downbeat at `beat_times[0]`."""

    beat_times: np.ndarray  # seconds from the clip's start; the last is the end of the last bar
    beats_per_bar: int
    swing_beats: float = 1.0
    swing_ratio: float = 0.5

    @property
    def beat_count(self) -> int:
        return len(self.beat_times) - 1

    @cached_property
    def tempo(self) -> float:
        return 60 * self.beat_count / float(np.ptp(self.beat_times))

    def apply_swing(self, positions: np.ndarray) -> np.ndarray:
        pair_indices, fractions = np.divmod(positions / self.swing_beats, 1)
        return self.swing_beats * (pair_indices + np.interp(fractions, [0, 0.5, 1], [0, self.swing_ratio, 1]))

    def positions_to_seconds(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, np.arange(len(self.beat_times)), self.beat_times)

    def to_beat_grid(self) -> BeatGrid:
        return BeatGrid(self.beat_times, np.arange(len(self.beat_times)) % self.beats_per_bar == 0)


def sample_beat_times(rng: Generator, tempo: float, beats_per_bar: int, seconds: float, is_exact: bool) -> np.ndarray:
    """Sample the beat times of whole bars at about `tempo` for a clip of `seconds`; a constant tempo if `is_exact`.

    The bars start within the clip with probability 0.15, and may end within it with probability 0.06.
    """
    beat_seconds = 60 / tempo
    start_time = rng.uniform(0, 2) if rng.random() < 0.15 else -rng.uniform(0.3, 0.3 + 4 * beats_per_bar * beat_seconds)
    end_time = rng.uniform(0.6, 1) * seconds if rng.random() < 0.06 else 1.1 * seconds + 1
    beat_count = beats_per_bar * int((end_time - start_time) / beat_seconds / beats_per_bar + 1)
    log_periods = np.zeros(beat_count)
    if not is_exact:
        knots = rng.normal(0, sample_log_uniform(rng, 0.003, 0.03), 2 + beat_count // 8)
        log_periods += np.interp(np.linspace(0, len(knots) - 1, beat_count), np.arange(len(knots)), knots)
        log_periods += rng.normal(0, sample_log_uniform(rng, 0.003, 0.02), beat_count)
        if rng.random() < 0.06:  # a change of tempo, gradual or sudden
            tempo_ramp = (np.arange(beat_count) - rng.uniform(0, beat_count)) / sample_log_uniform(rng, 1, 30)
            log_periods += rng.uniform(-0.25, 0.25) * tempo_ramp.clip(-0.5, 0.5)
    return start_time + np.r_[0, np.cumsum(beat_seconds * np.exp(log_periods))]


def sample_pattern(rng: Generator, pattern: str, timeline: Timeline, variation: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the onsets, and the probability that `pattern` gives each.

    One, two or four bars are sampled and repeated. `variation` is the fraction of the slots that are resampled.
    """
    slot_count = SLOTS_PER_BEAT * timeline.beat_count
    probabilities = np.resize([int(digit) / 9 for digit in pattern.replace(" ", "")], slot_count)
    repeated_uniforms = np.resize(
        rng.random(SLOTS_PER_BEAT * timeline.beats_per_bar * rng.choice([1, 2, 2, 4])), slot_count
    )
    slot_indices = np.flatnonzero(
        np.where(rng.random(slot_count) < variation, rng.random(slot_count), repeated_uniforms) < probabilities
    )
    return slot_indices / SLOTS_PER_BEAT, probabilities[slot_indices]


def sample_name(rng: Generator, names: str) -> str:
    """Sample one of the space-separated `names`. Repeating a name raises its probability."""
    return sample_item(rng, names.split())
