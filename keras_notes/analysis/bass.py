"""Bass note candidates from the default model's activations, as its note decoder has low bass recall in a mix."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_notes.analysis.mlp import average_ranges, compute_probabilities
from keras_notes.core.constants import FRAME_RATE, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.note_array import NoteArray

CANDIDATE_KEYS = slice(24 - LOWEST_PITCH, 61 - LOWEST_PITCH)
MIN_ONSET_PROBABILITY, PEAK_RADIUS_FRAMES = 0.04, 3
MIN_CANDIDATE_PROBABILITY = 0.05
PEAK_DELAY_SECONDS = 0.02  # from an onset to the peak of its probability
MIN_ACTIVATION, MIN_NOTE_FRAMES = 0.25, 5
BLOCK_FRAMES, CONTEXT_FRAMES = 1500, 150  # the context on each side also limits a candidate's duration

_ONSET_LAGS = np.array([-8, -5, -3, -2, -1, 0, 1, 2, 3, 5, 8])
_ACTIVATION_LAGS = np.array([-16, -10, -6, -4, -2, 0, 2, 4, 6, 9, 13, 20])
_INTERVALS = np.array([-24, -19, -12, -7, -5, -2, -1, 0, 1, 2, 5, 7, 12, 19, 24])
_REGISTER_EDGES = np.array([-24, -13, -8, -3, 0, 1, 4, 9, 14, 25, 48])  # relative to the candidate's key
_KEY_PADDING = 24


class BassDetector:
    """Scores onset probability peaks in blocks of `BLOCK_FRAMES`, and retains only the bass note candidates.

    `start_time` is the time of the first frame in seconds; for a stream, that is minus the graph's latency.
    """

    def __init__(self, start_time: float = 0) -> None:
        self._start_time = start_time - CONTEXT_FRAMES / FRAME_RATE  # of the buffer
        self._buffer = [np.zeros((CONTEXT_FRAMES, 2, KEY_COUNT), np.float32)]
        self._candidates: list[NoteArray] = []

    def push(self, onset: np.ndarray, activation: np.ndarray) -> None:
        """Append the next frames' `onset` probabilities and `activation`, each of shape (frame, `KEY_COUNT`)."""
        self._buffer.append(np.stack([onset, activation], axis=1, dtype=np.float32))
        if sum(map(len, self._buffer)) >= BLOCK_FRAMES + 2 * CONTEXT_FRAMES:
            frames = np.concatenate(self._buffer)
            while len(frames) >= BLOCK_FRAMES + 2 * CONTEXT_FRAMES:
                self._score_block(frames[: BLOCK_FRAMES + 2 * CONTEXT_FRAMES])
                frames, self._start_time = frames[BLOCK_FRAMES:], self._start_time + BLOCK_FRAMES / FRAME_RATE
            self._buffer = [frames]

    def finish(self) -> NoteArray:
        """Return all candidates, sorted by onset. They may overlap; `confidence` is the probability of a bass note."""
        frames = np.concatenate(self._buffer)
        end_time = self._start_time + len(frames) / FRAME_RATE
        self._score_block(np.pad(frames, [(0, CONTEXT_FRAMES), (0, 0), (0, 0)]))
        candidates = NoteArray.concatenate(self._candidates)
        onsets, offsets = (times.clip(0, max(end_time, 0)).round(4) for times in (candidates.onset, candidates.offset))
        return candidates.replace(onset=onsets, offset=offsets)[offsets > onsets]

    def _score_block(self, frames: np.ndarray) -> None:
        candidates, features = extract_candidates(frames, self._start_time)
        probabilities = compute_probabilities("bass_candidates", features)[:, 0]
        self._candidates.append(candidates.replace(confidence=probabilities)[probabilities > MIN_CANDIDATE_PROBABILITY])


def extract_candidates(frames: np.ndarray, start_time: float) -> tuple[NoteArray, np.ndarray]:
    """Return the candidates and their features, except in the `CONTEXT_FRAMES` at each end of `frames`.

    `frames` has the shape (frame, 2, key), with onset probabilities and activations, and begins at `start_time`.
    """
    padded_bass_onset = np.pad(frames[:, 0, CANDIDATE_KEYS], [(PEAK_RADIUS_FRAMES,) * 2, (0, 0)])
    peak_offsets = sliding_window_view(padded_bass_onset, 2 * PEAK_RADIUS_FRAMES + 1, axis=0).argmax(axis=-1)
    is_peak = (peak_offsets == PEAK_RADIUS_FRAMES) & (frames[:, 0, CANDIDATE_KEYS] > MIN_ONSET_PROBABILITY)
    frame_indices, key_indices = is_peak[CONTEXT_FRAMES:-CONTEXT_FRAMES].nonzero()
    frame_indices, key_indices = frame_indices + CONTEXT_FRAMES, key_indices + CANDIDATE_KEYS.start
    onset, activation = np.pad(frames, [(0, 0), (0, 0), (_KEY_PADDING, 0)]).transpose(1, 0, 2)
    frame_column, key_column = frame_indices[:, None], key_indices[:, None] + _KEY_PADDING

    features = [
        (key_indices[:, None] - 20) / 10,
        np.sqrt(onset[frame_column + _ONSET_LAGS, key_column]),
        activation[frame_column + _ACTIVATION_LAGS, key_column],
    ]
    for spectra in (
        np.sqrt(onset[frame_column + np.arange(-2, 3)].max(axis=1)) ** 1.5,
        average_ranges(activation, frame_indices - 7, frame_indices - 2),
        average_ranges(activation, frame_indices + 1, frame_indices + 7),
        np.sqrt(average_ranges(activation**2, frame_indices - CONTEXT_FRAMES, frame_indices + CONTEXT_FRAMES)),
    ):
        cumulative_sums = np.cumulative_sum(spectra, axis=1, include_initial=True)
        register_sums = np.diff(np.take_along_axis(cumulative_sums, key_column + _REGISTER_EDGES, axis=1))
        features += [np.take_along_axis(spectra, key_column + _INTERVALS, axis=1), np.log1p(register_sums.clip(0))]

    is_active = activation[frame_column + np.arange(MIN_NOTE_FRAMES, CONTEXT_FRAMES), key_column] > MIN_ACTIVATION
    durations = (MIN_NOTE_FRAMES + is_active.cumprod(axis=1).sum(axis=1)) / FRAME_RATE
    onsets = start_time + frame_indices / FRAME_RATE - PEAK_DELAY_SECONDS
    candidates = NoteArray(onsets, onsets + durations, key_indices + float(LOWEST_PITCH), np.zeros(len(frame_indices)))
    return candidates, np.concatenate(features, axis=1, dtype=np.float32)
