"""Viterbi decoding of the notation model's per-note predictions into one consistent sequence."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from keras_notes.core.metre import BEAT_STEPS

POSITION_WEIGHT = 0.35  # below 1 because the predictions for adjacent notes are strongly correlated
SAME_ONSET_LOG_PROB = -0.03  # at or above this, a note shares the previous onset without a search
MIN_STEP_LOG_PROB = -12.0  # floor that permits any step, as after a miscounted pause
BACKWARD_STEP_LOG_PROB = -1000.0
MAX_SHIFT_STEPS = 9  # between an onset and its grid position
ON_BEAT_JITTER_SECONDS, OFF_BEAT_JITTER_BEATS = 0.025, 0.07  # an off-beat onset has both
BLOCK_ROWS = 64  # small enough to stay in the CPU cache


def decode_viterbi(log_probs: np.ndarray, transitions: Iterable[np.ndarray]) -> np.ndarray:
    """Return the best state path for the emission `log_probs`, of shape (row, state).

    `transitions` yields a (target, source) matrix of log probabilities for each row after the first.
    """
    backpointers, path_log_probs = np.zeros(log_probs.shape, np.int16), log_probs[0].astype(float)
    row_starts = log_probs.shape[1] * np.arange(log_probs.shape[1])
    for index, matrix in zip(range(1, len(log_probs)), transitions, strict=False):
        candidates = matrix + path_log_probs
        backpointers[index] = best_states = candidates.argmax(axis=1)
        path_log_probs = candidates.take(row_starts + best_states) + log_probs[index]
    path = [int(path_log_probs.argmax())]
    for row in backpointers[:0:-1]:
        path.append(row[path[-1]])
    return np.array(path[::-1], int)


def decode_steps(
    step: np.ndarray, position: np.ndarray, beats: np.ndarray, beat_seconds: np.ndarray, grid_steps: list[int]
) -> np.ndarray:
    """Return each note's onset in grid steps, in ascending order.

    Args:
        step, position: The notation model's log probabilities.
        beats: The performed onsets, in beats from the first bar line.
        beat_seconds: The duration of the beat at each onset.
        grid_steps: The allowed steps of a beat. They divide it at least in two.
    """
    chord_starts = np.flatnonzero(np.r_[True, step[1:, 0] < SAME_ONSET_LOG_PROB])
    chord_sizes = np.diff(chord_starts, append=len(step))
    chord_steps = (BEAT_STEPS * np.add.reduceat(beats.clip(0), chord_starts) / chord_sizes)[:, None]
    candidates = (np.rint(chord_steps).astype(int) + np.arange(-MAX_SHIFT_STEPS, MAX_SHIFT_STEPS + 1)).clip(0)
    offsets = candidates % BEAT_STEPS
    offset_probs = np.exp(position).reshape(len(position), -1, BEAT_STEPS).sum(axis=1)
    offset_log_probs = np.add.reduceat(np.log(offset_probs + 1e-4), chord_starts) / np.sqrt(chord_sizes)[:, None]
    on_beat_jitter = ON_BEAT_JITTER_SECONDS / beat_seconds[chord_starts, None]
    jitter = np.hypot(on_beat_jitter, OFF_BEAT_JITTER_BEATS * (offsets > 0))
    errors = (candidates - chord_steps) / BEAT_STEPS / jitter
    emissions = POSITION_WEIGHT * np.take_along_axis(offset_log_probs, offsets, axis=1)
    emissions -= 4 * np.log1p(errors**2 / 7) + np.log(jitter)  # Student's t
    emissions[~np.isin(offsets, grid_steps)] = -np.inf
    transition_blocks = _generate_transitions(step[chord_starts[1:]].clip(MIN_STEP_LOG_PROB), candidates)
    path = decode_viterbi(emissions, chain.from_iterable(transition_blocks))
    return np.repeat(np.maximum.accumulate(candidates[np.arange(len(path)), path]), chord_sizes)


def _generate_transitions(step: np.ndarray, candidates: np.ndarray) -> Iterator[np.ndarray]:
    """Yield blocks of (chord, target, source) log probabilities of the `step` between consecutive `candidates`."""
    for start in range(0, len(step), BLOCK_ROWS):
        rows, block = step[start : start + BLOCK_ROWS], candidates[start : start + BLOCK_ROWS + 1]
        distances = block[1:, :, None] - block[:-1, None]
        indices = distances.clip(0, step.shape[1] - 1) + step.shape[1] * np.arange(len(rows))[:, None, None]
        yield np.where(distances < 0, BACKWARD_STEP_LOG_PROB, rows.take(indices))
