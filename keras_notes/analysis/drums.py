"""Peak picking that converts the rhythm model's drum activations to hits."""

from array import array

import numpy as np

from keras_notes.core.beats import DRUM_CLASSES, DRUM_KEYS, build_drum_hits
from keras_notes.core.constants import FRAME_RATE
from keras_notes.core.note_array import NoteArray

CONTEXT_SECONDS = 8
MIN_HIT_COUNT, MIN_CONFIDENT_COUNT = 16, 4
CONFIDENT_ACTIVATION = 0.75


class DrumPicker:
    """Collects drum hits as the local maxima above 0.5 in consecutive chunks of activations."""

    def __init__(self) -> None:
        self._rows = array("f")  # frame, fractional offset, class, velocity and activation
        self._history = np.zeros((1, 2, len(DRUM_CLASSES)), np.float32)  # activations and velocities
        self._first_frame = -1  # of `_history`

    def add_frames(self, activations: np.ndarray, velocities: np.ndarray) -> None:
        frame_outputs = np.concatenate([self._history, np.stack([activations, velocities], axis=1)])
        previous_activation, activation, next_activation = (
            frame_outputs[:-2, 0],
            frame_outputs[1:-1, 0],
            frame_outputs[2:, 0],
        )
        frames, class_indices = peak_indices = np.nonzero(
            (activation > 0.5) & (activation > previous_activation) & (activation >= next_activation)
        )
        # The fractional frame offset of each peak, by parabolic interpolation.
        offsets = (
            0.5
            * (next_activation - previous_activation)[peak_indices]
            / (2 * activation - previous_activation - next_activation)[peak_indices]
        )
        rows = np.c_[
            self._first_frame + 1 + frames,
            offsets,
            class_indices,
            frame_outputs[1:-1, 1][peak_indices],
            activation[peak_indices],
        ]
        self._rows.frombytes(rows.astype(np.float32).tobytes())
        self._history = frame_outputs[-2:].copy()
        self._first_frame += len(frame_outputs) - len(self._history)

    def to_hits(self) -> NoteArray:
        """Return the hits sorted by onset, excluding isolated ones, which are mostly consonants, plucks and noise."""
        frames, offsets, classes, velocities, activations = np.frombuffer(self._rows, np.float32).reshape(-1, 5).T
        times = ((frames.astype(float) + offsets) / FRAME_RATE).clip(0).round(4)
        hits = build_drum_hits(np.c_[times, DRUM_KEYS[classes.astype(int)], velocities.round()])
        hits = hits.replace(confidence=activations.astype(float).round(3)).sort_by_onset()
        return hits[_detect_drum_passages(hits)]


def _detect_drum_passages(hits: NoteArray) -> np.ndarray:
    """Return a mask of the `hits` that have at least `MIN_HIT_COUNT` hits within `CONTEXT_SECONDS`.

    At least `MIN_CONFIDENT_COUNT` of those must have a confidence above `CONFIDENT_ACTIVATION`.
    """
    start_indices, end_indices = (
        np.searchsorted(hits.onset, hits.onset + shift_seconds) for shift_seconds in (-CONTEXT_SECONDS, CONTEXT_SECONDS)
    )
    confident_counts = np.r_[0, np.cumsum(hits.confidence > CONFIDENT_ACTIVATION)]
    return (end_indices - start_indices >= MIN_HIT_COUNT) & (
        confident_counts[end_indices] - confident_counts[start_indices] >= MIN_CONFIDENT_COUNT
    )
