"""The self-similarity of a passage at multiples of each candidate beat period: evidence for its metre and tempo."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_notes.analysis.features import (
    BEAT_PERIODS,
    CHORD_GAP_SECONDS,
    compute_moving_average,
    get_releases,
    group_chords,
)
from keras_notes.core.note_array import NoteArray

LAG_BEATS = np.array([1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 1, 1.5, 2, 3, 4, 6, 8, 9, 12, 16])
CHANNEL_COUNT = 12  # the onset density, then one for each of `_describe_chords`
PERIODICITY_SHAPE = (len(BEAT_PERIODS), len(LAG_BEATS) * CHANNEL_COUNT + 4)
MIN_LAG_SECONDS, BINS_PER_OCTAVE, BIN_COUNT = 0.025, 24, 276
POOL_BINS = 5  # spans the interval between two of `BEAT_PERIODS`
MAX_LAG_CHORDS = 100
PRIOR_PAIR_COUNT = 8  # shrinks the mean similarity of a bin with few pairs towards 0
MOTIF_CHORDS = 4


def measure_periodicity(notes: NoteArray) -> np.ndarray:
    """Return features of `PERIODICITY_SHAPE` for `notes`, which are sorted by onset."""
    chord_starts = group_chords(notes.onset).starts
    times, chord_count = notes.onset[chord_starts], len(chord_starts)
    first_chords, offsets = np.nonzero(np.arange(chord_count)[:, None] + np.arange(1, MAX_LAG_CHORDS) < chord_count)
    second_chords = first_chords + offsets + 1
    pair_bins, pair_indices = _find_bins(times[second_chords] - times[first_chords]), first_chords * chord_count
    pair_indices += second_chords
    similarities = [(rows @ rows.T).take(pair_indices) for rows in _describe_chords(notes, chord_starts)]
    sums = np.stack([np.bincount(pair_bins, weights, BIN_COUNT) for weights in (None, *similarities)])
    sums = sums[:, 1:-1] + (sums[:, :-2] + sums[:, 2:]) / 2
    means = 3 * sums / (sums[0] + PRIOR_PAIR_COUNT)
    duration = times[-1] - times[0] + 0.5
    lags = MIN_LAG_SECONDS * 2 ** (np.arange(1, BIN_COUNT - 1) / BINS_PER_OCTAVE)
    poisson_counts = 2 * np.log(2) / BINS_PER_OCTAVE * lags * (chord_count / duration) ** 2 * (duration - lags).clip(0)
    means[0] = np.log((sums[0] + 1) / (poisson_counts + 1)).clip(-2)
    peaks = sliding_window_view(means, POOL_BINS, axis=1).max(axis=2)
    peaks = peaks.T[_find_bins(BEAT_PERIODS[:, None] * LAG_BEATS) - 1 - POOL_BINS // 2]
    reference_seconds = [0.7, duration / 32, 3 * duration / chord_count, 6 * duration / len(notes)]
    columns = peaks.reshape(len(BEAT_PERIODS), -1), np.log2(BEAT_PERIODS[:, None] / reference_seconds)
    return np.concatenate(columns, axis=1, dtype=np.float32).clip(-4, 4)


def _find_bins(lags: np.ndarray) -> np.ndarray:
    return np.rint(BINS_PER_OCTAVE * np.log2(lags / MIN_LAG_SECONDS)).astype(int).clip(0, BIN_COUNT - 1)


def _describe_chords(notes: NoteArray, chord_starts: np.ndarray) -> list[np.ndarray]:
    """Return standardised (chord, feature) matrices, in which the dot product of two rows measures one similarity."""
    pitch, times = notes.rounded_pitch, notes.onset[chord_starts]
    top_pitch, bass_pitch = np.maximum.reduceat(pitch, chord_starts), np.minimum.reduceat(pitch, chord_starts)
    log_gaps = np.log(np.diff(times, append=times[-1] + 0.5))
    log_durations = np.log(np.maximum.reduceat(get_releases(notes) - notes.onset, chord_starts).clip(0.05))
    velocities = np.maximum.reduceat(notes.velocity, chord_starts)
    accents = np.sqrt(np.diff(chord_starts, append=len(notes))), bass_pitch, top_pitch, log_durations, velocities
    chroma = np.add.reduceat(np.eye(12)[pitch % 12], chord_starts)
    local_chroma = _stack_motifs(chroma).reshape(len(times), 12, -1).sum(axis=2)
    interval_classes = np.digitize(_find_melodic_intervals(notes), [-4.5, -2.5, -0.5, 0.5, 2.5, 4.5])
    descriptors = [
        *((accent - compute_moving_average(accent))[:, None] for accent in accents),
        _stack_motifs((log_gaps - compute_moving_average(log_gaps)).clip(-1, 1)[:, None]),
        _stack_motifs(np.cbrt(np.diff(np.c_[top_pitch, bass_pitch], axis=0, prepend=pitch[0]))),
        _stack_motifs(np.add.reduceat(np.eye(7)[interval_classes], chord_starts).clip(max=1)),
        _stack_motifs(chroma.clip(max=1)),
        local_chroma / np.linalg.norm(local_chroma, axis=1, keepdims=True),
        np.add.reduceat(pitch[:, None] == np.unique(pitch), chord_starts, dtype=float),
    ]
    centred_descriptors = (rows - rows.mean(axis=0) for rows in descriptors)
    return [(rows / np.sqrt((rows**2).sum() / len(rows) + 1e-3)).astype(np.float32) for rows in centred_descriptors]


def _stack_motifs(rows: np.ndarray) -> np.ndarray:
    """Join each of `rows` with the following ones, `MOTIF_CHORDS` in all. The result's inner index is the chord."""
    indices = np.arange(len(rows))[:, None] + np.arange(MOTIF_CHORDS)
    return rows.take(indices, axis=0, mode="clip").swapaxes(1, 2).reshape(len(rows), -1)


def _find_melodic_intervals(notes: NoteArray) -> np.ndarray:
    """Return each note's interval in semitones from the recent note that most probably precedes it in its voice."""
    indices = (np.arange(len(notes))[:, None] - np.arange(1, 9)).clip(0)
    intervals, gaps = notes.pitch[:, None] - notes.pitch[indices], notes.onset[:, None] - notes.onset[indices]
    costs = abs(intervals) + 1.5 * np.arange(8) + 99 * (gaps < CHORD_GAP_SECONDS)
    return intervals[np.arange(len(notes)), costs.argmin(axis=1)]
