"""Estimation of a note's frequency at a finer resolution than its key."""

import math

import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT, LOWEST_PITCH
from keras_notes.core.contour import compute_bin_pitches, midi_to_hz
from keras_notes.layers.base import Float32Layer, Shape, Tensor, register

HARMONICS = (2, 3, 4, 6)  # the overtones that lie a whole number of bins from the fundamental
RADIUS_BINS = 2  # to either side of a key; the adjacent key's peak lies just outside


@register
class KeyFrequency(Float32Layer):
    """Maps a `LogSpectrum` to `(batch, frames, 88)`: the frequency, in Hz, of the strongest pitch near each key.

    It is a peak of the harmonic sum, refined by parabolic interpolation. A key with no peak gets its nominal frequency.

    Example:
        >>> round(float(kn.layers.KeyFrequency()(np.zeros((1, 1, 295), "float32"))[0, 0, 48]))
        440
    """

    def call(self, power: Tensor) -> Tensor:
        margin_bins = RADIUS_BINS - BINS_PER_KEY // 2 + 1  # bins outside the keyboard's range
        bin_count = KEY_COUNT * BINS_PER_KEY + 2 * margin_bins
        bin_shifts = [round(12 * BINS_PER_KEY * math.log2(harmonic)) for harmonic in HARMONICS]
        amplitude = ops.pad(
            ops.sqrt(power), [(0, 0), (0, 0), (margin_bins, max(bin_shifts) + bin_count - power.shape[-1])]
        )
        harmonic_sum = sum(
            (amplitude[:, :, shift : shift + bin_count] for shift in bin_shifts), amplitude[:, :, :bin_count]
        )
        log_sum = ops.log(harmonic_sum + 1e-7)
        left_difference, right_difference = (
            log_sum[:, :, 1:-1] - log_sum[:, :, :-2],
            log_sum[:, :, 1:-1] - log_sum[:, :, 2:],
        )
        offset_semitones = (left_difference - right_difference) / (
            2 * BINS_PER_KEY * ops.maximum(left_difference + right_difference, 1e-6)
        )
        pitches = compute_bin_pitches(bin_count - 2, LOWEST_PITCH, BINS_PER_KEY) - (margin_bins - 1) / BINS_PER_KEY
        relative_amplitude = harmonic_sum[:, :, 1:-1] / (ops.max(harmonic_sum, axis=-1, keepdims=True) + 1e-7)
        weight = ops.where(
            ops.minimum(left_difference, right_difference) > 0, ops.square(ops.square(relative_amplitude)), 0.0
        )
        keys = np.arange(LOWEST_PITCH, LOWEST_PITCH + KEY_COUNT, dtype="float32")
        weight_sum, pitch_sum = (
            self._pool_by_key(x) for x in (weight, weight * (offset_semitones + pitches.astype("float32")))
        )
        deviation_semitones = (pitch_sum - weight_sum * keys) / (weight_sum + 1e-12)
        return midi_to_hz(keys) * ops.exp(deviation_semitones * (math.log(2) / 12))

    @staticmethod
    def _pool_by_key(x: Tensor) -> Tensor:
        """Return the mean of `x` over the bins within `RADIUS_BINS` of each key."""
        means = ops.average_pool(ops.reshape(x, (-1, x.shape[-1], 1)), 2 * RADIUS_BINS + 1, strides=BINS_PER_KEY)
        return ops.reshape(means, (ops.shape(x)[0], -1, KEY_COUNT))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:2], KEY_COUNT
