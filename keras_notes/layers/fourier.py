"""The front ends of the reference papers: an STFT, a Mel spectrum, and decibel scaling."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import HOP, SAMPLE_RATE
from keras_notes.layers.base import Float32Layer, Shape, Tensor, register
from keras_notes.layers.spectral import frame_audio, track_peak_power
from keras_notes.layers.streaming import derive_constant

WINDOW_COEFFICIENTS = {"hann": 0.5, "hamming": 0.54}  # the constant term of each generalised cosine window


@register
class PowerSpectrum(Float32Layer):
    """STFT power, from `(batch, samples)` to `(batch, samples // hop, bins)`. Each window ends where its frame ends.

    Args:
        size: The window's length in samples.
        window: "hann" or "hamming".
        bins: The number of lowest bins to keep; by default all below the Nyquist frequency.
        hop: Samples per frame.

    Example:
        >>> tuple(kn.layers.PowerSpectrum(512)(np.ones((1, 3200), "float32")).shape)
        (1, 10, 256)
    """

    sample_rate = SAMPLE_RATE

    def __init__(
        self, size: int = 512, window: str = "hamming", bins: int | None = None, hop: int = HOP, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.size = size
        self.window = window
        self.bins = bins or size // 2
        self.hop = hop

    def call(self, audio: Tensor) -> Tensor:
        frames = frame_audio(audio[:, : ops.shape(audio)[1] // self.hop * self.hop], self.hop, self.size)
        kernel = derive_constant(self._build_kernel, np.arange(self.size)[:, None], np.arange(self.bins))
        real, imaginary = ops.split(ops.square(ops.matmul(frames[:, :, -self.size :], kernel)), 2, axis=-1)
        return real + imaginary

    def _build_kernel(self, xp: Any, samples: Tensor, bins: Tensor) -> Tensor:
        alpha, step = WINDOW_COEFFICIENTS[self.window], 2 * math.pi / self.size
        window = (alpha - (1 - alpha) * xp.cos(step * samples)) * (2 / alpha / self.size)  # a unit sine has power 1
        return xp.concatenate([window * xp.cos(step * samples * bins), window * xp.sin(step * samples * bins)], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, samples = input_shape
        return batch, samples and samples // self.hop, self.bins


@register
class MelBands(Float32Layer):
    """Maps all bins of a `PowerSpectrum` to triangular filters of height 1 on Slaney's Mel scale, as in librosa.

    Args:
        bands: The number of Mel bands.

    Example:
        >>> tuple(kn.layers.MelBands(40)(np.ones((1, 10, 256), "float32")).shape)
        (1, 10, 40)
    """

    def __init__(self, bands: int = 256, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bands = bands

    def call(self, power: Tensor) -> Tensor:
        log_step_per_mel = math.log(6.4) / 27  # above 1 kHz, which is 15 mels
        mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2000) / log_step_per_mel, self.bands + 2)
        edges_hz = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(log_step_per_mel * (mels - 15)))
        frequencies_hz = np.arange(power.shape[-1])[:, None] * SAMPLE_RATE / 2 / power.shape[-1]
        return ops.matmul(power, build_triangular_filterbank(frequencies_hz, edges_hz))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], self.bands


@register
class Decibels(Float32Layer):
    """Converts power to decibels scaled to [0, 1], where 1 is the peak power over `memory_frames`.

    Args:
        memory_frames: The window over which the peak power is tracked.
        range_db: The dynamic range: decibels below the peak at which the output is 0.
        size: If given, the bins are interpolated to this count, so that two spectra can be stacked.

    Example:
        >>> tuple(kn.layers.Decibels(size=64)(np.ones((1, 10, 40), "float32")).shape)
        (1, 10, 64)
    """

    def __init__(self, memory_frames: int = 50, range_db: float = 80, size: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory_frames = memory_frames
        self.range_db = range_db
        self.size = size

    def call(self, power: Tensor) -> Tensor:
        min_power = track_peak_power(power, self.memory_frames, -80) * 10 ** (-self.range_db / 10)
        log_spectrogram = ops.log(ops.maximum(power / min_power, 1.0)) * (10 / math.log(10) / self.range_db)
        if not self.size:
            return log_spectrogram
        bins = power.shape[-1]
        kernel = build_triangular_filterbank(np.linspace(0, bins - 1, self.size)[:, None], np.arange(-1, bins + 1))
        return ops.matmul(log_spectrogram, ops.transpose(kernel))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], self.size or input_shape[-1]


def build_triangular_filterbank(positions: np.ndarray, edges: np.ndarray) -> Tensor:
    """Return the weight at each of `positions` (a column) of each triangle defined by three consecutive `edges`."""

    def compute_weights(xp: Any, x: Tensor, left: Tensor, peak: Tensor, right: Tensor) -> Tensor:
        return xp.maximum(xp.minimum((x - left) / (peak - left), (right - x) / (right - peak)), 0.0)

    return derive_constant(compute_weights, positions, edges[:-2], edges[1:-1], edges[2:])
