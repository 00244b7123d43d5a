"""The weights of a harmonic trunk, in the layout of its ONNX nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_notes.core.constants import KEY_COUNT
from keras_notes.export.builder import GraphBuilder
from keras_notes.layers.base import Shape
from keras_notes.layers.harmonic import HARMONICS, HarmonicTrunk, LookAheadTrunk, stack_harmonics


@dataclass(frozen=True)
class Block:
    """The weights of a residual block. Each kernel is `(outputs, inputs)`."""

    lags: list[int]  # without duplicates
    kernel: np.ndarray  # the columns for each of `lags`, for each related key, and for the maximum over the keys
    bias: np.ndarray
    share: np.ndarray
    out: np.ndarray
    centre_lag: int  # of the frame that the residual and the related keys read

    @property
    def state_shape(self) -> Shape:
        return max(self.lags), len(self.out), KEY_COUNT

    @classmethod
    def from_layer(cls, layer: Any) -> Block:
        share, kernel, bias, out = (weight.T for weight in layer.get_weights())
        lags = (0, *layer.lags)
        *kernels, related_kernel = np.split(kernel, len(out) * np.arange(1, len(lags) + 1), axis=1)
        lag_kernels: dict[int, np.ndarray] = {}
        for lag, lag_kernel in zip(lags, kernels, strict=True):
            lag_kernels[lag] = lag_kernels.get(lag, 0) + lag_kernel
        kernel = np.concatenate([*lag_kernels.values(), related_kernel], axis=1)
        return cls(list(lag_kernels), kernel, bias, share, out, lags[layer.centred])


@dataclass(frozen=True)
class Trunk:
    """The weights of a `HarmonicTrunk` or a `LookAheadTrunk`."""

    harmonics: tuple[float, ...]
    kernel: np.ndarray  # (channels, stacked bins), then the columns for a second stage's features
    key_embedding: np.ndarray
    blocks: list[Block]
    heads: list[tuple[int, np.ndarray, np.ndarray]]  # the number of blocks before each head, its kernel and its bias

    @property
    def units(self) -> int:
        return sum(len(bias) for *_, bias in self.heads)

    @classmethod
    def from_layer(cls, layer: HarmonicTrunk | LookAheadTrunk) -> Trunk:
        blocks = [Block.from_layer(block) for block in layer.blocks]
        heads = [(len(getattr(layer, "lags", blocks)), layer.head, layer.head_bias)]
        if getattr(layer, "late_units", 0):
            heads.append((len(blocks), layer.late_head, layer.late_head_bias))
        heads = [(depth, kernel.numpy().T, bias.numpy()) for depth, kernel, bias in heads]
        harmonics = getattr(layer, "harmonics", HARMONICS)
        return cls(harmonics, layer.kernel.numpy().T, layer.key_embedding.numpy(), blocks, heads)

    def compute_gather_indices(self, spectrogram_shape: Shape) -> np.ndarray:
        """Return the `(stacked bins, keys)` indices into a frame's values, counted from 1. Index 0 is zero padding."""
        *_, bin_count, spectrum_count = spectrogram_shape
        indices = np.arange(1, bin_count * spectrum_count + 1, dtype=np.float32).reshape(1, 1, bin_count, -1)
        stacked_indices = stack_harmonics(ops.convert_to_tensor(indices), self.harmonics)
        return ops.convert_to_numpy(stacked_indices)[:, 0, 0].astype(np.int32)

    def add_heads(self, builder: GraphBuilder, features_by_depth: list[str]) -> str:
        """Return the `(positions, units)` output for features of `(channels, positions)`."""
        outputs = [
            builder.add_node("Gemm", builder.add_weight(kernel), features_by_depth[depth], bias[:, None])
            for depth, kernel, bias in self.heads
        ]
        return builder.add_node("Transpose", builder.add_concat(outputs, axis=0), perm=[1, 0])
