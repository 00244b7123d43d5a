"""Compensation for an instrument that is tuned sharp or flat."""

from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, LOWEST_PITCH
from keras_notes.layers.base import Float32Layer, Shape, Tensor, register
from keras_notes.layers.streaming import compute_moving_mean, move_channels_first

TUNING_PITCH_RANGE = (55, 91)  # lower bins are too broad, and higher strings have stretched tuning
IN_TUNE_BIAS = 0.04  # the margin in the normalised histogram that is needed to leave concert pitch
INVERSE_TEMPERATURE = 100


@register
class Retune(Float32Layer):
    """Shifts the output of `RelativeLevel` by up to one bin to cancel the tuning offset over `memory_frames`.

    In training it is the identity, so that the later layers learn to tolerate errors in the estimated tuning.

    Args:
        memory_frames: The window over which the tuning is estimated.

    Example:
        >>> tuple(kn.layers.Retune()(np.ones((1, 10, 295, 3), "float32")).shape)
        (1, 10, 295, 3)
    """

    def __init__(self, memory_frames: int = 400, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory_frames = memory_frames

    def call(self, spectrogram: Tensor, training: bool = False) -> Tensor:
        if training:
            return spectrogram
        start, stop = ((pitch - LOWEST_PITCH) * BINS_PER_KEY for pitch in TUNING_PITCH_RANGE)
        band = move_channels_first(spectrogram[:, :, start:stop])
        onset_strength = ops.exp(9 * (band[0] - 1)) * band[-1]  # approximate amplitude, times its increase
        pooling_matrix = np.tile(np.eye(BINS_PER_KEY, dtype="float32"), ((stop - start) // BINS_PER_KEY, 1))
        histogram = compute_moving_mean(ops.matmul(onset_strength, pooling_matrix), self.memory_frames)
        fractions = histogram / (ops.sum(histogram, axis=-1, keepdims=True) + 1e-4)
        weights = ops.softmax(INVERSE_TEMPERATURE * (fractions + np.array([0, IN_TUNE_BIAS, 0], "float32")))
        flat_weight, in_tune_weight, sharp_weight = (
            weights[:, :, index : index + 1, None] for index in range(BINS_PER_KEY)
        )
        padded = ops.pad(spectrogram, [(0, 0), (0, 0), (1, 1), (0, 0)])
        return flat_weight * padded[:, :, :-2] + in_tune_weight * spectrogram + sharp_weight * padded[:, :, 2:]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
