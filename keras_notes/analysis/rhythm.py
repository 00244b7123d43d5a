"""The rhythm of a performance: each note's grid position and each beat's time."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np

from keras_notes.analysis.features import BEAT_PERIODS, is_single_melody
from keras_notes.analysis.search import decode_viterbi
from keras_notes.core.metre import BEAT_STEPS, METRE_CLASSES, Metre
from keras_notes.core.note_array import NoteArray

MAX_JITTER_SECONDS = 0.03  # onsets within this distance of a regular grid get a constant tempo
MELODY_TEMPO_BPM, MELODY_PRIOR_WEIGHT = 100, 3.0
NOTES_PER_BEAT, DENSITY_PRIOR_WEIGHT = 7, 2.0
MAX_NOTE_GAP_SECONDS = 2.0  # a longer rest doesn't lower the note density
TEMPO_CHANGE_COST = 0.25  # per `BEAT_PERIODS` class, between consecutive passages


@dataclass(frozen=True)
class Rhythm:
    metre: Metre  # the initial metre
    tempo: float  # overall, in beats per minute
    steps: np.ndarray  # each note's onset in grid steps from the first bar line
    beat_times: np.ndarray  # seconds, from the first bar line to past the last note; may start negative

    def seconds_to_steps(self, seconds: np.ndarray) -> np.ndarray:
        return BEAT_STEPS * np.interp(seconds, self.beat_times, np.arange(len(self.beat_times)))

    def steps_to_seconds(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps / BEAT_STEPS, np.arange(len(self.beat_times)), self.beat_times)

    @staticmethod
    def from_onsets(
        metre: Metre, steps: np.ndarray, onsets: np.ndarray, end_time: float, period: float, tempo: float | None
    ) -> Rhythm:
        """Fit beats to `steps` and `onsets`. `period` is the approximate seconds per beat; `tempo` overrides it."""
        beat_times = _fit_beat_times(onsets, steps, period, end_time, is_fixed=tempo is not None)
        active_beat_times = beat_times[steps[0] // BEAT_STEPS : steps[-1] // BEAT_STEPS + 2]
        window_beats = min(8, len(active_beat_times) - 1)  # in beats; the median over these windows is robust to pauses
        window_durations = np.sort(active_beat_times[window_beats:] - active_beat_times[:-window_beats])
        return Rhythm(
            metre, tempo or 60 * window_beats / float(window_durations[len(window_durations) // 2]), steps, beat_times
        )


def apply_tempo_prior(log_probs: np.ndarray, notes: NoteArray) -> np.ndarray:
    """Add a log-normal prior on the period to `log_probs` (passage, metre, period).

    It favours `MELODY_TEMPO_BPM` if `notes` are a single melody, and otherwise `NOTES_PER_BEAT`.
    """
    if is_single_melody(notes):
        return log_probs - MELODY_PRIOR_WEIGHT * np.log2(BEAT_PERIODS * MELODY_TEMPO_BPM / 60) ** 2
    seconds_per_note = np.diff(notes.onset, append=notes.offset[-1]).clip(0.001, MAX_NOTE_GAP_SECONDS).mean()
    return log_probs - DENSITY_PRIOR_WEIGHT * np.log2(BEAT_PERIODS / seconds_per_note / NOTES_PER_BEAT) ** 2


def compute_metre_log_probs(log_probs: np.ndarray, tempo: float | None) -> np.ndarray:
    """Return a score for each of `METRE_CLASSES`, given `log_probs` (passage, metre, period) and any known `tempo`."""
    log_prior = -0.5 * (np.log(BEAT_PERIODS * tempo / 60) / 0.08) ** 2 if tempo else 0
    return np.logaddexp.reduce(log_probs + log_prior, axis=2).mean(axis=0)


def choose_metre(log_probs: np.ndarray, tempo: float | None) -> Metre:
    return METRE_CLASSES[int(compute_metre_log_probs(log_probs, tempo).argmax())]


def choose_periods(log_probs: np.ndarray, metre: Metre) -> np.ndarray:
    """Return each passage's beat period in seconds, given `log_probs` (passage, metre, period) and `metre`."""
    emissions, period_indices = (
        log_probs[:, METRE_CLASSES.index(metre.find_nearest_class())],
        np.arange(len(BEAT_PERIODS)),
    )
    best_indices = decode_viterbi(
        emissions, repeat(-TEMPO_CHANGE_COST * abs(period_indices[:, None] - period_indices).clip(max=8))
    )
    weights = (
        np.exp(emissions - emissions.max(axis=1, keepdims=True)) * (abs(period_indices - best_indices[:, None]) <= 1)
        + 1e-30
    )
    return np.exp(weights @ np.log(BEAT_PERIODS) / weights.sum(axis=1))


def snap_to_grid(steps: np.ndarray, grid_steps: list[int]) -> np.ndarray:
    """Round `steps` to the nearest of `grid_steps`, which are offsets within a beat."""
    targets = np.r_[grid_steps, BEAT_STEPS]
    beats, offsets = np.divmod(steps, BEAT_STEPS)
    return (BEAT_STEPS * beats + targets[np.searchsorted((targets[1:] + targets[:-1]) / 2, offsets)]).astype(int)


def _fit_beat_times(times: np.ndarray, steps: np.ndarray, period: float, end_time: float, is_fixed: bool) -> np.ndarray:
    """Return beat times up to `end_time`, fitted to the onset `times` at grid `steps`.

    They are evenly spaced if that fits within `MAX_JITTER_SECONDS`, and otherwise interpolated and smoothed. `period`
    is the approximate seconds per beat, which is tried first if `is_fixed`.
    """
    steps, chord_starts, chord_sizes = np.unique(steps, return_index=True, return_counts=True)
    times, beats = times[chord_starts + (chord_sizes - 1) // 2], steps / BEAT_STEPS
    times = np.maximum.accumulate(times - 0.02 * beats) + 0.02 * beats  # at least 20 ms per beat
    beat_indices = np.arange(np.ceil(beats[-1] + 2 * max(end_time - times[-1], 0) / period) + 2)
    fitted_period = np.polyfit(beats, times, 1)[0] if len(beats) > 1 else period
    for candidate_period in (period if is_fixed else 60 / max(round(60 / fitted_period), 1), fitted_period):
        residuals = times - candidate_period * beats
        if np.ptp(residuals) < 2 * MAX_JITTER_SECONDS:
            return residuals.mean() + candidate_period * beat_indices
    residuals = np.interp(beat_indices, beats, times - period * beats)
    smoothed_residuals = np.convolve(np.pad(residuals, 1, mode="edge"), [0.25, 0.5, 0.25], "valid")
    raw_beat_times = residuals + period * beat_indices
    max_shift_seconds = min(MAX_JITTER_SECONDS, np.diff(raw_beat_times).min() / 4)
    return raw_beat_times + (smoothed_residuals - residuals).clip(-max_shift_seconds, max_shift_seconds)
