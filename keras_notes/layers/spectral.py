"""Causal log-frequency spectra, and their conversion to gain-invariant log spectrograms."""

import math
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT, LOWEST_PITCH, SAMPLE_RATE
from keras_notes.core.contour import compute_bin_pitches, midi_to_hz
from keras_notes.layers import streaming
from keras_notes.layers.base import Float32Layer, Shape, Tensor, register
from keras_notes.layers.streaming import delay_by_lags, derive_constant, prepend_history

DECIMATION = 4
LOW_PASS_TAPS = (np.sinc((np.arange(32) - 15.5) / DECIMATION) * np.kaiser(32, 7) / DECIMATION).astype("float32")


@register
class LogSpectrum(Float32Layer):
    """A causal constant-Q power spectrum: `(batch, samples)` to `(batch, samples // hop, bins)`.

    It has three bins per semitone. Bin 1 is A0 and the last lies just below the Nyquist frequency. A sine of amplitude
    1 has power 1. Every window ends at its frame's last sample, so there is no look-ahead.

    Args:
        periods: The length of each bin's window, in periods of its frequency.
        max_window: The longest window, in samples.
        fall: The fraction of the window after its peak. 0.5 is a Hann window; less reduces the onset latency.
        hop: Samples per frame; a multiple of 4.
        sample_rate: The sample rate of the audio, in Hz.
        bins_per_key: Bins per semitone. With 1, and `periods=17`, this is the standard CQT from A0.

    Example:
        >>> tuple(kn.layers.LogSpectrum()(np.ones((1, 3200), "float32")).shape)
        (1, 10, 295)
    """

    def __init__(
        self,
        periods: float = 34,
        max_window: int = 2048,
        fall: float = 0.5,
        hop: int = 320,
        sample_rate: int = SAMPLE_RATE,
        bins_per_key: int = BINS_PER_KEY,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if hop % DECIMATION:
            raise ValueError(f"Expected a hop that is a multiple of {DECIMATION}. Received: hop={hop}")
        self.periods = periods
        self.max_window = max_window
        self.fall = fall
        self.hop = hop
        self.sample_rate = sample_rate
        self.bins_per_key = bins_per_key
        frequencies_hz = midi_to_hz(compute_bin_pitches(128 * bins_per_key, LOWEST_PITCH, bins_per_key))
        self.frequencies = frequencies_hz[frequencies_hz < 0.49 * sample_rate]

    def call(self, audio: Tensor) -> Tensor:
        if streaming.StreamingState.get_current() is None:  # a streamed chunk is already a multiple of `hop`
            audio = audio[:, : ops.shape(audio)[1] // self.hop * self.hop]
        frequencies = self.frequencies / self.sample_rate  # in cycles per sample
        window_sizes = np.minimum(self.periods / frequencies, self.max_window)
        # The low bins, the majority, use decimated audio. The others are grouped by octave, for shorter kernels.
        band_edges = np.searchsorted(frequencies, [1 / 15, 2 / 15, 4 / 15])
        low_bins, *octave_bins = np.split(np.arange(len(frequencies)), band_edges)
        padded = prepend_history(audio, len(LOW_PASS_TAPS) - DECIMATION)
        low_audio = ops.conv(padded[:, :, None], LOW_PASS_TAPS[:, None, None], strides=DECIMATION)[:, :, 0]
        low_window_sizes = window_sizes[low_bins] / DECIMATION
        low_frames = frame_audio(low_audio, self.hop // DECIMATION, low_window_sizes[0])
        frames = frame_audio(audio, self.hop, window_sizes[octave_bins[0][0]])
        bands = [self._correlate_band(low_frames, frequencies[low_bins] * DECIMATION, low_window_sizes)]
        bands += [self._correlate_band(frames, frequencies[bins], window_sizes[bins]) for bins in octave_bins]
        real, imaginary = (ops.concatenate(parts, axis=-1) for parts in zip(*bands, strict=True))
        return ops.square(real) + ops.square(imaginary)

    def _correlate_band(self, frames: Tensor, frequencies: np.ndarray, window_sizes: np.ndarray) -> list[Tensor]:
        """Return the real and imaginary parts of the bins at `frequencies`."""
        length = int(np.ceil(window_sizes.max()))
        lags = np.arange(length, 0, -1)[:, None] - 0.5
        formula = partial(_build_analysis_kernel, fall=self.fall)
        products = streaming.apply_analysis_kernel(frames[:, :, -length:], formula, lags, frequencies, window_sizes)
        return ops.split(products, 2, axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, samples = input_shape
        return batch, samples and samples // self.hop, len(self.frequencies)


def frame_audio(audio: Tensor, hop: int, window: float) -> Tensor:
    """Split `audio` into one frame per hop, each made of the latest whole hops that cover `window` samples."""
    hops = ops.reshape(audio, (ops.shape(audio)[0], -1, hop))
    max_lag = math.ceil(window / hop) - 1
    return ops.concatenate(delay_by_lags(hops, range(max_lag, -1, -1)), axis=-1) if max_lag else hops


def _build_analysis_kernel(xp: Any, lags: Tensor, frequencies: Tensor, window_sizes: Tensor, *, fall: float) -> Tensor:
    """Return windowed cosines, then sines, as columns. `xp` is numpy or `keras.ops`."""
    position = xp.minimum(lags / window_sizes, 1.0)
    window = xp.square(xp.sin(np.pi / 2 * xp.minimum(position / fall, (1 - position) / (1 - fall))))
    window = window / xp.sum(window, axis=0)
    phase = 2 * np.pi * lags * frequencies
    sinusoids = [xp.cos(phase), xp.sin(phase)]
    # Subtracting each sinusoid's weighted mean makes the bins invariant to a DC offset.
    return xp.concatenate([2 * window * (x - xp.sum(window * x, axis=0)) for x in sinusoids], axis=1)


@register
class RelativeLevel(Float32Layer):
    """Maps a list of power spectra to a log spectrogram, `(batch, frames, bins, len(spectra) + 1)`, in [0, 1].

    Each spectrum gives a channel of scaled decibels, where 1 is the first spectrum's peak over `memory_frames`. The
    last channel is that spectrum's increase over `rise_frames`, which distinguishes onsets from decay and noise.

    Args:
        memory_frames: The window over which the peak power is tracked.
        range_db: The dynamic range: decibels below the peak at which the output is 0.
        floor_db: The lower bound of the peak, so that silence is not amplified.
        rise_frames: The lag over which the increase is measured.

    Example:
        >>> tuple(kn.layers.RelativeLevel()([np.ones((1, 10, 295), "float32")]).shape)
        (1, 10, 295, 2)
    """

    def __init__(
        self, memory_frames: int = 100, range_db: float = 80, floor_db: float = -80, rise_frames: int = 4, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.memory_frames = memory_frames
        self.range_db = range_db
        self.floor_db = floor_db
        self.rise_frames = rise_frames

    def call(self, spectra: list[Tensor]) -> Tensor:
        # The log scale is in units of `range_db`, and silence is 0, which equals the initial streaming state.
        scale, min_power = float(10 / np.log(10) / self.range_db), 10 ** ((self.floor_db - self.range_db) / 10)

        def to_log_scale(power: Tensor) -> Tensor:
            return ops.log(ops.maximum(power * (1 / min_power), 1.0)) * scale

        log_spectra = [to_log_scale(power) for power in spectra]
        log_spectra.append(ops.maximum(*delay_by_lags(log_spectra[0], [self.rise_frames, self.rise_frames + 1])))
        log_floor = to_log_scale(track_peak_power(spectra[0], self.memory_frames, self.floor_db)) - 1
        *channels, delayed_channel = (ops.clip(x - log_floor, 0.0, 1.0) for x in log_spectra)
        return ops.stack([*channels, ops.tanh(4 * ops.relu(channels[0] - delayed_channel))], axis=-1)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return *input_shape[0], len(input_shape) + 1


@register
class Delay(Float32Layer):
    """Delays its input along axis 1, with zeros at the start.

    Args:
        frames: The delay, at least 1.

    Example:
        >>> np.ravel(kn.layers.Delay(1)(np.array([[1.0, 2.0, 3.0]]))).tolist()
        [0.0, 1.0, 2.0]
    """

    def __init__(self, frames: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frames = frames

    def call(self, x: Tensor) -> Tensor:
        return streaming.delay_sequence(x, self.frames)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
class Dynamics(Float32Layer):
    """Maps a power spectrum to `(batch, frames, 88)`: a velocity factor, from the power at each key's partials.

    It restores the differences in loudness between passages that `RelativeLevel` removes, and is gain-invariant.

    Args:
        memory_frames: The window over which the loudest key's power is tracked.
        tenfold_db: The difference in level that makes a tenfold difference in velocity.
        loudest_factor: The factor of the loudest key.

    Example:
        >>> tuple(kn.layers.Dynamics()(np.ones((1, 10, 295), "float32")).shape)
        (1, 10, 88)
    """

    def __init__(
        self, memory_frames: int = 1500, loudest_factor: float = 1.5, tenfold_db: float = 55, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.memory_frames = memory_frames
        self.loudest_factor = loudest_factor
        self.tenfold_db = tenfold_db

    def call(self, power: Tensor) -> Tensor:
        semitones = (np.arange(power.shape[-1], dtype=np.float32)[:, None] - 1) / BINS_PER_KEY
        kernel = derive_constant(_build_partials_kernel, semitones, np.arange(KEY_COUNT))
        key_power = ops.matmul(power, kernel) + 1e-20
        log_ratio = ops.log(key_power / track_peak_power(key_power, self.memory_frames, -120))
        return self.loudest_factor * ops.exp(log_ratio * (10 / self.tenfold_db))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:2], KEY_COUNT


def _build_partials_kernel(xp: Any, semitones: Tensor, keys: Tensor) -> Tensor:
    """Return weights that sum the bins at each key's first five partials. Partial n has the weight 1 / n."""
    distances = [xp.abs(semitones - keys - 12 * math.log2(order)) for order in range(1, 6)]
    return sum(xp.maximum(1 - distance / 0.7, 0.0) / order for order, distance in enumerate(distances, 1))


def track_peak_power(power: Tensor, frames: int, floor_db: float) -> Tensor:
    """Return the maximum of `power` over all bins and the latest `frames`, with `floor_db` as its lower bound."""
    frame_peaks = ops.max(power, axis=-1, keepdims=True)
    return ops.maximum(streaming.compute_moving_max(frame_peaks, frames), 10 ** (floor_db / 10))
