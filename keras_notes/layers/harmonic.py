"""The harmonic trunk: the convolutional body of a model, whose weights all 88 keys share.

Its tensors are `(channels, frames, batch, keys)`, so every shift and concatenation copies long contiguous rows.
Training is then about twice as fast as with the channels last.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT
from keras_notes.layers.base import Layer, Shape, Tensor, register
from keras_notes.layers.streaming import delay_by_lags, delay_sequence, move_channels_first

HARMONICS = (1 / 3, 1 / 2, 1, 1.5, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
RELATED_KEY_OFFSETS = (-28, -24, -19, -12, -7, -2, -1, 1, 2, 7, 12, 19)  # in semitones: commonly confused keys
SHARED_CHANNELS = 4  # the number of channels that a key exposes to the other keys


@register
class HarmonicTrunk(Layer):
    """Computes per-key features, from the output of `RelativeLevel` to `(batch, frames, 88, units)`.

    It begins with harmonic stacking (Bittner et al., 2017): each key reads the three bins around each multiple of its
    frequency. Each residual block then combines a key's earlier frames, its related keys and the maximum over all keys.

    Args:
        units: The number of output features per key.
        channels: The number of hidden features per key.
        lags: For each block, the lags of its input frames.
        harmonics: The multiples of a key's frequency to stack.
        late_units: The number of extra output features, appended to `units` and computed by additional blocks.
        late_lags: As `lags`, for the additional blocks.

    Example:
        >>> tuple(kn.layers.HarmonicTrunk(4)(np.ones((1, 10, 295, 3), "float32")).shape)
        (1, 10, 88, 4)
    """

    def __init__(
        self,
        units: int,
        channels: int = 24,
        lags: Sequence[Sequence[int]] = ((1, 2), (1, 3), (2, 4), (4, 10)),
        harmonics: Sequence[float] = HARMONICS,
        late_units: int = 0,
        late_lags: Sequence[Sequence[int]] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.channels = channels
        self.lags = tuple(map(tuple, lags))
        self.harmonics = tuple(harmonics)
        self.late_units = late_units
        self.late_lags = tuple(map(tuple, late_lags))
        self.blocks = [_Block(block, name=f"block_{index}") for index, block in enumerate(self.lags + self.late_lags)]

    def build(self, input_shape: Shape) -> None:
        input_dim = len(self.harmonics) * BINS_PER_KEY * input_shape[-1]
        self.kernel = self.add_weight((input_dim, self.channels), "he_uniform", name="kernel")
        self.key_embedding = self.add_weight((self.channels, KEY_COUNT), "zeros", name="key_embedding")
        for block in self.blocks:
            block.build((self.channels, None, None, KEY_COUNT))
        initializer = keras.initializers.VarianceScaling(0.2)
        self.head = self.add_weight((self.channels, self.units), initializer, name="head")
        self.head_bias = self.add_weight((self.units,), "zeros", name="head_bias")
        if self.late_units:
            self.late_head = self.add_weight((self.channels, self.late_units), "zeros", name="late_head")
            self.late_head_bias = self.add_weight((self.late_units,), "zeros", name="late_head_bias")

    def call(self, spectrogram: Tensor) -> Tensor:
        x = _apply_dense(stack_harmonics(spectrogram, self.harmonics), self.kernel)
        x = ops.relu(x + self.key_embedding[:, None, None, :])  # the embedding encodes the register
        for block in self.blocks[: len(self.lags)]:
            x = block(x)
        features = _apply_kernel(self.head, x) + self.head_bias[:, None]
        if self.late_units:
            for block in self.blocks[len(self.lags) :]:
                x = block(x)
            late_features = _apply_kernel(self.late_head, x) + self.late_head_bias[:, None]
            features = ops.concatenate([features, late_features], axis=0)
        return _move_channels_last(features, x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:2], KEY_COUNT, self.units + self.late_units


@register
class LookAheadTrunk(Layer):
    """A non-causal second stage after a `HarmonicTrunk`, with equal past and future context.

    It takes `[spectrogram, features]`, the outputs of `RelativeLevel` and of the trunk. Its output,
    `(batch, frames, 88, units)`, is delayed by `sum(dilations)` frames, and is all zeros before training.

    Args:
        units: The number of output features per key.
        channels: The number of hidden features per key.
        dilations: For each block, its context in frames to either side.
        shared_channels: The number of channels that a key exposes to the other keys.
        level_lag: The delay of `spectrogram` in frames, which aligns it with `features`.

    Example:
        >>> spectrogram, features = np.ones((1, 10, 295, 3), "float32"), np.ones((1, 10, 88, 16), "float32")
        >>> tuple(kn.layers.LookAheadTrunk(4)([spectrogram, features]).shape)
        (1, 10, 88, 4)
    """

    def __init__(
        self,
        units: int,
        channels: int = 48,
        dilations: Sequence[int] = (1, 2, 4, 8, 1),
        shared_channels: int = 6,
        level_lag: int = 7,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.channels = channels
        self.dilations = tuple(dilations)
        self.shared_channels = shared_channels
        self.level_lag = level_lag
        self.blocks = [
            _Block((dilation, 2 * dilation), shared_channels, centred=True, name=f"block_{index}")
            for index, dilation in enumerate(self.dilations)
        ]

    def build(self, input_shape: list[Shape]) -> None:
        spectrogram_shape, feature_shape = input_shape
        input_dim = len(HARMONICS) * BINS_PER_KEY * spectrogram_shape[-1] + feature_shape[-1]
        self.kernel = self.add_weight((input_dim, self.channels), "glorot_uniform", name="kernel")
        self.key_embedding = self.add_weight((self.channels, KEY_COUNT), "zeros", name="key_embedding")
        for block in self.blocks:
            block.build((self.channels, None, None, KEY_COUNT))
        self.head = self.add_weight((self.channels, self.units), "zeros", name="head")
        self.head_bias = self.add_weight((self.units,), "zeros", name="head_bias")

    def call(self, inputs: list[Tensor]) -> Tensor:
        spectrogram, features = inputs
        harmonics = stack_harmonics(delay_sequence(spectrogram, self.level_lag), HARMONICS)
        context = ops.concatenate([harmonics, move_channels_first(ops.swapaxes(features, 0, 1))], axis=0)
        x = _apply_dense(context, self.kernel) + self.key_embedding[:, None, None, :]
        for block in self.blocks:
            x = block(x)
        return _move_channels_last(_apply_kernel(self.head, x) + self.head_bias[:, None], x)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return *input_shape[1][:-1], self.units


class _Block(Layer):
    """A residual block. If `centred`, its output is delayed by `lags[0]` frames, which gives it that look-ahead."""

    def __init__(
        self, lags: Sequence[int], shared_channels: int = SHARED_CHANNELS, centred: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.lags = tuple(lags)
        self.shared_channels = shared_channels
        self.centred = centred

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[0]
        input_dim = channels * (1 + len(self.lags)) + self.shared_channels * (1 + len(RELATED_KEY_OFFSETS))
        self.share = self.add_weight((channels, self.shared_channels), "glorot_uniform", name="share")
        self.kernel = self.add_weight((input_dim, channels), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((channels,), "zeros", name="bias")
        self.out = self.add_weight((channels, channels), keras.initializers.VarianceScaling(0.2), name="out")

    def call(self, x: Tensor) -> Tensor:
        delayed_inputs = delay_by_lags(x, (0, *self.lags))
        x = delayed_inputs[self.centred]
        shared_features = _apply_dense(x, self.share)
        # `maximum` broadcasts faster than `broadcast_to`.
        key_max = ops.maximum(shared_features, ops.max(shared_features, axis=3, keepdims=True))
        context = ops.concatenate(
            [*delayed_inputs, *_shift_keys(shared_features, RELATED_KEY_OFFSETS), key_max], axis=0
        )
        # With 2D operands, ONNX Runtime fuses the bias and the activation into the matrix product.
        hidden = ops.relu(_apply_kernel(self.kernel, context) + ops.reshape(self.bias, (-1, 1)))
        return _unflatten_keys(_apply_kernel(self.out, hidden) + ops.reshape(x, (x.shape[0], -1)), x)


def stack_harmonics(spectrogram: Tensor, harmonics: Sequence[float]) -> Tensor:
    batch, _, bins, channels = ops.shape(spectrogram)
    bin_shifts = np.round(12 * BINS_PER_KEY * np.log2(harmonics)).astype(int).tolist()
    padded_spectrogram = ops.transpose(
        ops.pad(spectrogram, [(0, 0), (0, 0), (0, -bins % BINS_PER_KEY), (0, 0)]), (1, 0, 2, 3)
    )
    x = move_channels_first(
        ops.reshape(padded_spectrogram, (-1, batch, -(-bins // BINS_PER_KEY), BINS_PER_KEY * channels))
    )
    # A shift is a whole number of keys plus `phase` bins. If `phase` > 0, a key's last bins are the next key's first.
    slices = []
    for phase in sorted({shift % BINS_PER_KEY for shift in bin_shifts}):
        current_key, next_key = x[phase * channels :, :, :, :-1], x[: phase * channels, :, :, 1:]
        key_shifts = [shift // BINS_PER_KEY for shift in bin_shifts if shift % BINS_PER_KEY == phase]
        slices += _shift_keys(ops.concatenate([current_key, next_key], axis=0) if phase else current_key, key_shifts)
    return ops.concatenate(slices, axis=0)


def _move_channels_last(matrix: Tensor, reference: Tensor) -> Tensor:
    rows = ops.transpose(matrix)  # a 2D transpose is faster
    return ops.swapaxes(ops.reshape(rows, (-1, ops.shape(reference)[2], KEY_COUNT, rows.shape[1])), 0, 1)


def _apply_dense(x: Tensor, kernel: Tensor) -> Tensor:
    return _unflatten_keys(_apply_kernel(kernel, x), x)


def _apply_kernel(kernel: Tensor, x: Tensor) -> Tensor:
    return ops.matmul(_transpose_kernel(kernel), ops.reshape(x, (x.shape[0], -1)) if len(x.shape) > 2 else x)


def _transpose_kernel(kernel: Tensor) -> Tensor:
    """Transpose `kernel`. In bfloat16 use a gather: XLA folds a transpose into the product, which halves its speed."""
    if kernel.dtype != "bfloat16":
        return ops.transpose(kernel)
    return ops.take(ops.ravel(kernel), np.arange(math.prod(kernel.shape)).reshape(kernel.shape).T)


def _unflatten_keys(matrix: Tensor, reference: Tensor) -> Tensor:
    return ops.reshape(matrix, (matrix.shape[0], -1, ops.shape(reference)[2], KEY_COUNT))


def _shift_keys(x: Tensor, key_shifts: Sequence[int]) -> list[Tensor]:
    """Return `x` shifted along the key axis by each of `key_shifts` semitones, padded with zeros."""
    pad_low, pad_high = max(-min(key_shifts), 0), max(max(key_shifts) + KEY_COUNT - x.shape[3], 0)
    padded = ops.pad(x, [(0, 0), (0, 0), (0, 0), (pad_low, pad_high)])
    return [padded[:, :, :, pad_low + shift : pad_low + shift + KEY_COUNT] for shift in key_shifts]
