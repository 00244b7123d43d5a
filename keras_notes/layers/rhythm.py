"""The layers of the rhythm model: features of onsets and of harmonic change, and dilated blocks along time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_notes.core.beats import DRUM_CLASSES
from keras_notes.core.families import RHYTHM_OUTPUTS
from keras_notes.layers.base import Float32Layer, Layer, Outputs, Shape, Tensor, register
from keras_notes.layers.streaming import compute_moving_mean, delay_by_lags, delay_sequence

PITCH_BINS = slice(7, 79)  # six octaves from E1, of a spectrum with one bin for each key
OCTAVE_COUNT = 6


@register
class RhythmFeatures(Float32Layer):
    """Maps a Mel spectrogram and a spectrogram with one bin per key, both from `Decibels`, to one feature vector.

    The features are the log spectrograms, their spectral flux, and the harmonic change: the difference between the
    mean spectra of two consecutive windows.

    Args:
        change_frames: The length of those windows, for each time scale.

    Example:
        >>> tuple(kn.layers.RhythmFeatures()([np.ones((1, 10, n), "float32") for n in (64, 98)]).shape)
        (1, 10, 330)
    """

    def __init__(self, change_frames: Sequence[int] = (6, 16, 40), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.change_frames = tuple(change_frames)

    def call(self, spectrograms: list[Tensor]) -> Tensor:
        mel_spectrogram, key_spectrogram = spectrograms[0], spectrograms[1][:, :, PITCH_BINS]
        previous_mel, *older_mels = delay_by_lags(mel_spectrogram, [1, 2, 3])
        features = [
            4 * mel_spectrogram - 2,
            ops.tanh(8 * (mel_spectrogram - previous_mel)),
            ops.tanh(8 * ops.relu(mel_spectrogram - ops.maximum(*older_mels))),
        ]
        features += [
            4 * key_spectrogram - 2,
            _pool_keys(10 * ops.relu(key_spectrogram - ops.maximum(*delay_by_lags(key_spectrogram, [3, 5]))), 3),
        ]
        amplitudes = ops.exp(4.6 * (key_spectrogram - 1))  # the fourth root of the power
        for frame_count in self.change_frames:
            moving_mean = compute_moving_mean(amplitudes, frame_count)
            previous_mean = delay_sequence(moving_mean, frame_count)
            features.append(
                _pool_keys(6 * ops.relu(moving_mean - previous_mean) / (moving_mean + previous_mean + 0.1), 6)
            )
            chroma_change = ops.abs(_compute_chroma(moving_mean) - _compute_chroma(previous_mean))
            features.append(ops.matmul(chroma_change, np.eye(2, dtype="float32").repeat(12, 0)))
        return ops.concatenate(features, axis=-1)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        key_count = 12 * OCTAVE_COUNT
        feature_count = 3 * input_shape[0][-1] + key_count + key_count // 3
        return *input_shape[0][:-1], feature_count + len(self.change_frames) * (key_count // 6 + 2)


def _pool_keys(x: Tensor, size: int) -> Tensor:
    return ops.matmul(x, np.eye(12 * OCTAVE_COUNT // size, dtype="float32").repeat(size, 0) / size)


def _compute_chroma(amplitudes: Tensor) -> Tensor:
    """Return two L1-normalised chroma vectors from `amplitudes`: of the two lowest octaves, and of the others."""
    keys = np.arange(12 * OCTAVE_COUNT)
    chroma = ops.matmul(ops.square(amplitudes), np.eye(24, dtype="float32")[keys % 12 + 12 * (keys >= 24)])
    return chroma / (ops.matmul(chroma, np.kron(np.eye(2), np.ones((12, 12))).astype("float32")) + 0.01)


@register
class DilatedBlocks(Layer):
    """Residual blocks of dilated convolutions along time, with a kernel size of 3, on `(batch, frames, channels)`.

    Args:
        dilations: The dilation rate of each block, in frames.
        look_ahead: Whether the kernels are centred, which delays the output by `sum(dilations)` frames, or causal.

    Example:
        >>> tuple(kn.layers.DilatedBlocks([1, 2])(np.ones((1, 10, 8), "float32")).shape)
        (1, 10, 8)
    """

    def __init__(self, dilations: Sequence[int], look_ahead: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dilations = tuple(dilations)
        self.look_ahead = look_ahead

    def build(self, input_shape: Shape) -> None:
        channels, initializer = input_shape[-1], keras.initializers.VarianceScaling(0.1)
        create_dense = partial(keras.layers.Dense, channels, dtype=self.dtype_policy)
        self.hidden_layers, self.output_layers = [], []
        for index in range(len(self.dilations)):
            self.hidden_layers.append(create_dense("relu", name=f"hidden_{index}"))
            self.output_layers.append(create_dense(kernel_initializer=initializer, name=f"output_{index}"))
            self.hidden_layers[-1].build((None, 3 * channels))
            self.output_layers[-1].build((None, channels))

    def call(self, x: Tensor) -> Tensor:
        channels = x.shape[-1]
        shape = (x.shape[0] or ops.shape(x)[0], -1, channels)
        for dilation, hidden, output in zip(self.dilations, self.hidden_layers, self.output_layers, strict=True):
            normalised = x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-3)
            taps = ops.concatenate(delay_by_lags(normalised, [0, dilation, 2 * dilation]), axis=-1)
            # On a matrix, ONNX Runtime fuses each product with its bias and activation.
            update = ops.reshape(output(hidden(ops.reshape(taps, (-1, 3 * channels)))), shape)
            x = (delay_sequence(x, dilation) if self.look_ahead else x) + update
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
class RhythmDecision(Float32Layer):
    """Converts the rhythm model's logits to the activations of its graph. A drum's is 0.5 at that drum's threshold.

    Args:
        kick_threshold, snare_threshold, hi_hat_threshold, tom_threshold, cymbal_threshold: The minimum probability of
            a peak that counts as a hit.

    Example:
        >>> sizes = {"beat": 1, "downbeat": 1, "live_beat": 1, "live_downbeat": 1, "drums": 5, "drum_velocity": 5}
        >>> logits = {name: np.zeros((1, 10, size), "float32") for name, size in sizes.items()}
        >>> round(float(kn.layers.RhythmDecision(kick_threshold=0.25)(logits)["drums"][0, 0, 0]), 2)
        0.75
    """

    def __init__(
        self,
        kick_threshold: float = 0.3,
        snare_threshold: float = 0.3,
        hi_hat_threshold: float = 0.3,
        tom_threshold: float = 0.3,
        cymbal_threshold: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kick_threshold = kick_threshold
        self.snare_threshold = snare_threshold
        self.hi_hat_threshold = hi_hat_threshold
        self.tom_threshold = tom_threshold
        self.cymbal_threshold = cymbal_threshold

    def call(self, outputs: Outputs) -> Outputs:
        thresholds = np.array([getattr(self, f"{name}_threshold") for name in DRUM_CLASSES], "float32")
        logits = {**outputs, "drums": outputs["drums"] - np.log(thresholds / (1 - thresholds))}
        activations = {name: ops.sigmoid(logits[name]) for name in RHYTHM_OUTPUTS if name != "drum_velocity"}
        return {**activations, "drum_velocity": ops.clip(127 * outputs["drum_velocity"], 1, 127)}
