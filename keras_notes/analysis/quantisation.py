"""Quantisation of onsets to a known beat grid, with detection of grid alignment, swing and latency."""

from collections.abc import Sequence

import numpy as np

from keras_notes.analysis.features import group_chords
from keras_notes.core.metre import BEAT_STEPS, QUINTUPLET_STEPS
from keras_notes.core.score import DEFAULT_TEMPO, ScoreStructure

GRID_DIVISIONS = np.array([1, 2, 3, 4, 5, 6, 8, 12])  # of a quarter note
LATENCIES_SECONDS = np.array([0, -0.02, 0.02])  # candidate offsets of a performance from the metronome
MIN_COHERENCE = 0.2  # the mean cosine of the onsets' phases; it is near 0 in a free performance
MIN_Z_SCORE, MIN_DEFAULT_GRID_Z_SCORE = 3.0, 4.0  # the second is for 4/4 at 120 bpm, the MIDI default
JITTER_RANGE_SECONDS = (0.003, 0.04)
SWING_RANGE = (0.56, 0.70)  # the first note's fraction of a swung pair's duration
# The cost, in log probability, by the number of divisions per beat. Key 0 is the union of all divisions.
SIMPLE_COSTS = {1: 0, 2: 0.5, 4: 1.5, 3: 3, 8: 4.5, 6: 5.5, 5: 6, 0: 10}
COMPOUND_COSTS = {1: 0, 3: 0.5, 6: 1.5, 2: 4, 12: 4.5, 4: 6, 0: 10}


def is_played_to_grid(onsets: np.ndarray, structure: ScoreStructure) -> bool:
    """Return whether the sorted `onsets`, in seconds, are aligned with the beat grid of `structure`."""
    if not len(onsets):
        return False
    chord_times = group_chords(onsets).times
    quarters = structure.seconds_to_quarters(chord_times)
    is_default_grid = np.all(structure.tempi[:, 1] == DEFAULT_TEMPO) and {str(m) for m in structure.metres} == {"4/4"}
    if is_default_grid and not _has_quarter_pulse(quarters):
        return False
    exact_quarters = structure.seconds_to_quarters(onsets)
    is_exact = (abs((exact_quarters[:, None] * [24, 20] + 0.5) % 1 - 0.5) < 0.06).any(axis=1)
    if is_exact.mean() > 0.9 and (len(chord_times) > 2 or not is_default_grid):
        return True
    quarters = structure.seconds_to_quarters(chord_times[:, None] - LATENCIES_SECONDS)
    cosines = np.cos(2 * np.pi * (quarters - structure.find_bars(quarters)["quarter"])[..., None] * GRID_DIVISIONS)
    # A performance without a metronome may align with the grid locally, so both halves must exceed MIN_COHERENCE.
    coherences = np.min([half.sum(axis=0) / max(len(half), 1) for half in np.array_split(cosines, 2)], axis=0)
    z_scores = cosines.mean(axis=0) * np.sqrt(2 * len(chord_times))
    min_z_score = MIN_DEFAULT_GRID_Z_SCORE if is_default_grid else MIN_Z_SCORE
    return bool(np.any((coherences > MIN_COHERENCE) & (z_scores > min_z_score)))


def _has_quarter_pulse(quarters: np.ndarray) -> bool:
    """Return whether over 25% of the onsets at `quarters` have another onset 1 or 2 quarter notes later.

    For sparse onsets the lags are 2, 4 or 8. This rejects a steady 80 or 90 bpm in a file marked 120 bpm.
    """
    median_gap = np.median(np.diff(quarters)) if len(quarters) > 1 else 0
    next_quarters = quarters[:, None] + ([1, 2] if median_gap < 1.9 else [2, 4, 8])
    has_successor = np.searchsorted(quarters, next_quarters - 0.08) < np.searchsorted(quarters, next_quarters + 0.08)
    return bool(has_successor.any(axis=1).mean() > 0.25)


def estimate_swing(beats: np.ndarray) -> tuple[float, float] | None:
    """Estimate the swing of the onsets at `beats`, or return None if there is none within `SWING_RANGE`.

    The result is the length of a swung pair of notes in beats, and the first note's fraction of that length.
    """
    for pair_beats in (1.0, 0.5):
        phases = beats / pair_beats % 1
        late_phases, early_count = phases[(phases > 0.44) & (phases < 0.85)], np.sum((phases > 0.15) & (phases <= 0.44))
        if len(late_phases) >= max(4, 4 * early_count, 0.1 * len(beats)):
            swing_fraction = float(np.median(late_phases))
            if (
                SWING_RANGE[0] <= swing_fraction <= SWING_RANGE[1]
                and np.mean(abs(late_phases - swing_fraction) < 0.07) > 0.7
            ):
                return pair_beats, swing_fraction
    return None


def convert_swing(
    beats: np.ndarray, pair_beats: float, source_fraction: float = 0.5, target_fraction: float = 0.5
) -> np.ndarray:
    """Return `beats` with `source_fraction` of each `pair_beats` moved to `target_fraction`; 0.5 is no swing."""
    pair_indices, phases = np.divmod(beats / pair_beats, 1)
    return (pair_indices + np.interp(phases, [0, source_fraction, 1], [0, target_fraction, 1])) * pair_beats


def estimate_latency(beats: np.ndarray, beat_seconds: np.ndarray) -> float:
    """Return the median delay in seconds from a beat to its onsets in `beats`. `beat_seconds` is the beat period."""
    errors_seconds = ((beats + 0.5) % 1 - 0.5) * beat_seconds
    errors_seconds = errors_seconds[abs(errors_seconds) < np.minimum(0.06, beat_seconds / 8)]
    return float(np.median(errors_seconds)) if len(errors_seconds) else 0.0


def quantise_beats(
    beats: np.ndarray, beat_seconds: np.ndarray, grid_steps: Sequence[int], is_compound: bool
) -> np.ndarray:
    """Quantise `beats` to grid steps, dividing each beat so as to minimise timing error plus complexity cost.

    Args:
        beats: The onsets, in beats from the first bar line.
        beat_seconds: The duration of the beat at each onset.
        grid_steps: The allowed steps of a beat. They include QUINTUPLET_STEPS if quintuplets are allowed.
        is_compound: Whether the metre is compound, which selects `COMPOUND_COSTS` instead of `SIMPLE_COSTS`.
    """
    beat_indices, phases = np.divmod(beats.clip(0), 1)
    beat_ids = np.unique(beat_indices, return_inverse=True)[1]

    def snap_phases(division: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the step nearest to each of `phases` with `division` divisions per beat, and errors in seconds."""
        non_quintuplet_steps = [step for step in grid_steps if is_compound or step not in QUINTUPLET_STEPS[1:]]
        grid_phases = (
            np.arange(division + 1) / division if division else np.r_[non_quintuplet_steps, BEAT_STEPS] / BEAT_STEPS
        )
        nearest_phases = grid_phases[np.searchsorted((grid_phases[1:] + grid_phases[:-1]) / 2, phases)]
        return np.rint(nearest_phases * BEAT_STEPS), (phases - nearest_phases) * beat_seconds

    def compute_median_error(*divisions: int) -> float:
        return float(np.median(np.min([abs(snap_phases(division)[1]) for division in divisions], axis=0)))

    # `common_error` overestimates the jitter of music with finer divisions; `fine_error` underestimates any jitter.
    common_error = compute_median_error(6) if is_compound else compute_median_error(3, 4)
    fine_error = compute_median_error(12) if is_compound else compute_median_error(5, 6, 8)
    jitter = np.clip(min(1.6 * common_error, 4 * fine_error), *JITTER_RANGE_SECONDS)
    candidate_steps, costs = [], []
    for division, beat_cost in (COMPOUND_COSTS if is_compound else SIMPLE_COSTS).items():
        if {round(BEAT_STEPS * index / division) for index in range(division)} <= set(grid_steps):
            steps, errors = snap_phases(division)
            note_costs = 4 * np.log1p((errors / jitter) ** 2 / 7) + 0.7 * np.log(division or 16)  # Student's t
            costs.append(beat_cost + np.bincount(beat_ids, note_costs))
            if division == 5:  # a quintuplet needs 3 off-beat onsets, or 1 if the jitter is at most 5 ms
                onset_beat_ids = np.unique(np.c_[beat_ids, steps][steps % BEAT_STEPS > 0], axis=0)[:, 0].astype(int)
                costs[-1][np.bincount(onset_beat_ids, minlength=len(costs[-1])) < (3 if jitter > 0.005 else 1)] = np.inf
            candidate_steps.append(steps)
    chosen_steps = np.array(candidate_steps)[np.argmin(costs, axis=0)[beat_ids], np.arange(len(beats))]
    return (BEAT_STEPS * beat_indices + chosen_steps).astype(int)
