"""Conversion of sample arrays to mono float32, and resampling."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from keras_notes.core.errors import AudioError

MAX_CHANNELS = 64
SAMPLE_RATE_RANGE = (1000, 768000)
BLOCK_SAMPLES = 1 << 16
MIN_PHASE_CHECK_SAMPLES = 128  # with fewer samples, the channels can cancel by chance


def to_mono(samples: ArrayLike, channels: int | None = None) -> np.ndarray:
    """Convert float or integer `samples` with one or more channels to mono float32.

    The shorter of two axes is the channel axis, unless `channels` is given; a 1-D array is then interleaved.
    """
    array = np.asarray(samples)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise AudioError(f"expected a numeric 1-D or 2-D array, but got {array.dtype} of shape {array.shape}")
    if array.size == 0:
        return np.zeros(0, np.float32)
    if array.ndim == 1:
        if len(array) % (channels or 1):
            raise AudioError(f"{len(array)} interleaved samples don't divide into {channels} channels")
        array = array.reshape(-1, channels or 1)
    elif array.shape[1] != (channels or min(array.shape)):
        array = array.T
    if array.shape[1] != (channels or array.shape[1]) or array.shape[1] > MAX_CHANNELS:
        raise AudioError(f"expected {channels or f'at most {MAX_CHANNELS}'} channels, but the shape is {array.shape}")
    # A matrix product, since `mean` along a short axis is ten times slower.
    float_samples = array.astype(np.float32, copy=False)
    mono_samples = (
        float_samples[:, 0]
        if array.shape[1] == 1
        else float_samples @ np.full(array.shape[1], 1 / array.shape[1], np.float32)
    )
    can_cancel = array.shape[1] == 2 and len(mono_samples) >= MIN_PHASE_CHECK_SAMPLES
    if can_cancel and _compute_energy(mono_samples) < 0.003 * _compute_energy(float_samples[:, 0]):
        mono_samples = float_samples[:, 0]  # the channels are in opposite phase, as from a miswired cable
    if array.dtype.kind != "f":
        # No device outputs 64-bit samples: those are 16-bit audio in Python integers.
        full_scale = 2.0 ** (8 * array.itemsize - 1) if array.itemsize < 8 else 2.0**15
        mono_samples = mono_samples / full_scale - (array.dtype.kind == "u")
    if not np.isfinite(mono_samples).all():
        raise AudioError("expected finite samples, but got NaN or infinity")
    return np.ascontiguousarray(mono_samples)


def _compute_energy(samples: np.ndarray) -> float:
    return float(np.einsum("i,i", samples, samples))


def check_sample_rate(sample_rate: float) -> None:
    min_rate, max_rate = SAMPLE_RATE_RANGE
    if not min_rate <= sample_rate <= max_rate:
        raise AudioError(f"expected a sample rate of {min_rate} to {max_rate} Hz, but got {sample_rate}")


class Resampler:
    """Resamples a stream without shifting it in time. FFmpeg's filter buffers about 1 ms, and soxr's 20 ms."""

    def __init__(self, from_rate: float, to_rate: int) -> None:
        check_sample_rate(from_rate)
        self._from_rate = round(from_rate)
        self._filter = None
        self.delay = 0.0  # seconds
        if self._from_rate != to_rate:
            import av

            self._filter = av.AudioResampler("flt", "mono", to_rate)
            self._to_frame = partial(av.AudioFrame.from_ndarray, format="flt", layout="mono")
            self.delay = 16 / min(from_rate, to_rate)  # half of the filter

    def push(self, samples: np.ndarray) -> np.ndarray:
        if not self._filter or not len(samples):
            return samples
        frame = self._to_frame(samples[None])
        frame.sample_rate = self._from_rate
        return concatenate_blocks(block.to_ndarray()[0] for block in self._filter.resample(frame))

    def flush(self) -> np.ndarray:
        blocks = self._filter.resample(None) if self._filter else []
        return concatenate_blocks(block.to_ndarray()[0] for block in blocks)


def concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *blocks])
