"""Sample rate conversion inside a graph."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.errors import OptionError
from keras_notes.layers.base import Float32Layer, Tensor, register
from keras_notes.layers.streaming import derive_constant, prepend_history

DELAY_SAMPLES = 16  # half the filter length, at the lower rate


@register
class Resample(Float32Layer):
    """Downsamples `from_rate` to `to_rate`, with a delay of `DELAY_SAMPLES`. The output must be a multiple of `hop`."""

    def __init__(self, from_rate: int, to_rate: int, hop: int, **kwargs: Any) -> None:
        if not to_rate < from_rate <= 12 * to_rate or hop * from_rate % to_rate:
            raise OptionError(
                f"expected a sample_rate from {to_rate} to {12 * to_rate} Hz at which this model's frame of "
                f"{1000 * hop / to_rate:g} ms is a whole number of samples, such as 48000, but got {from_rate}"
            )
        super().__init__(**kwargs)
        self.from_rate = from_rate
        self.to_rate = to_rate
        self.hop = hop

    def call(self, audio: Tensor) -> Tensor:
        # Each output block is one matrix product with its input block and the preceding `overlap` samples.
        rate_ratio = self.from_rate / self.to_rate
        divisors = [size for size in range(2 * DELAY_SAMPLES, self.hop + 1) if not self.hop % size]
        output_sizes = [size for size in divisors if not size * self.from_rate % self.to_rate]
        input_size, overlap = round(output_sizes[0] * rate_ratio), math.ceil(2 * DELAY_SAMPLES * rate_ratio)
        blocks = ops.reshape(audio, (ops.shape(audio)[0], -1, input_size))
        frames = ops.concatenate([prepend_history(blocks[:, :, -overlap:], 1)[:, :-1], blocks], axis=-1)
        positions = np.arange(-overlap, input_size)[:, None] / rate_ratio, np.arange(output_sizes[0]) - DELAY_SAMPLES
        kernel = derive_constant(_build_low_pass_kernel, *positions)
        return ops.reshape(ops.matmul(frames, kernel), (ops.shape(audio)[0], -1))


def _build_low_pass_kernel(xp: Any, input_times: Tensor, output_times: Tensor) -> Tensor:
    distance = xp.maximum(xp.abs(input_times - output_times), 1e-4)
    window = xp.square(xp.square(xp.cos(np.pi / 2 * xp.minimum(distance / DELAY_SAMPLES, 1.0))))
    taps = xp.sin(0.97 * np.pi * distance) / distance * window
    return taps / xp.sum(taps, axis=0)
