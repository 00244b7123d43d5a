"""A trunk's nodes for one tile of `TILE_FRAMES` frames, as convolutions that accumulate into one tensor.

Features are `(1, channels, keys, frames)`. Each convolution reads its input as an image with one channel, which ONNX
Runtime doesn't reorder. Its taps are evenly spaced lags, key offsets or harmonics, so no tensor holds a whole context.
The shapes are static, so ONNX Runtime fuses each sum into its convolution and accumulates in place, in the CPU cache.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import combinations, count, takewhile

import numpy as np

from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT
from keras_notes.export.builder import GraphBuilder
from keras_notes.export.trunk_weights import Block, Trunk
from keras_notes.layers.base import Shape
from keras_notes.layers.harmonic import RELATED_KEY_OFFSETS

TILE_FRAMES = 48  # the features of 48 channels then fit a cache of 1 MB


class TileWriter:
    """Adds the nodes of one tile to `builder`. A block's state is a matrix of `(channels * keys, lags)`."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder

    def add_trunk(self, trunk: Trunk, inputs: list[str], shapes: Sequence[Shape], states: list[str]) -> list[str]:
        """Return the new states, then the `(frames, keys, units)` output. Each of `inputs` has a row per frame."""
        builder = self._builder
        features_by_depth, new_states = [self._add_stem(trunk, inputs, shapes)], []
        for block, state in zip(trunk.blocks, states, strict=True):
            features, new_state = self._add_block(block, features_by_depth[-1], state)
            features_by_depth.append(features)
            new_states.append(new_state)
        matrices = [builder.add_reshape(features, len(trunk.kernel), -1) for features in features_by_depth]
        # A second `Transpose` would be fused with that of the heads into a much slower one.
        row_indices = builder.add_node("Add", np.arange(TILE_FRAMES)[:, None], TILE_FRAMES * np.arange(KEY_COUNT))
        return [*new_states, builder.add_node("Gather", trunk.add_heads(builder, matrices), row_indices)]

    def _add_stem(self, trunk: Trunk, inputs: list[str], shapes: Sequence[Shape]) -> str:
        builder, (_, _, bin_count, spectrum_count) = self._builder, shapes[0]
        spectrogram, *features = (builder.add_node("Transpose", rows, perm=[1, 0]) for rows in inputs)
        key_size = BINS_PER_KEY * spectrum_count
        row_count = math.ceil(bin_count / BINS_PER_KEY) - 1  # `stack_harmonics` starts no harmonic in the last key
        padded = builder.add_node("Pad", spectrogram, [0, 0, -bin_count % BINS_PER_KEY * spectrum_count, 0])
        gather_indices = trunk.compute_gather_indices(shapes[0])

        # A harmonic reads `key_size` consecutive values. They start at a key offset, plus a `phase` within that key.
        kernel_columns: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for column in range(0, len(gather_indices), key_size):
            for key in np.flatnonzero(gather_indices[column])[:1]:
                key_offset, phase = divmod(int(gather_indices[column, key] - 1 - key * key_size), key_size)
                kernel_columns[phase].append((key_offset, column))
        terms = []
        for phase, offsets_and_columns in kernel_columns.items():
            values = builder.add_slice(padded, phase, phase + row_count * key_size, 0)
            terms += self._add_key_convolutions(values, row_count, key_size, trunk.kernel, offsets_and_columns)
        for values in features:
            columns = [(0, len(gather_indices))]
            terms += self._add_key_convolutions(values, KEY_COUNT, shapes[1][-1], trunk.kernel, columns)

        # Only a convolution's result is added in place. In a padded row of ones, each key reads a different tap.
        zeros = builder.add_node("Mul", builder.add_slice(spectrogram, 0, 1, 0), 0.0)  # a constant would be folded
        ones = builder.add_reshape(builder.add_node("Add", zeros, 1.0), 1, 1, 1, TILE_FRAMES)
        kernel = self._add_kernel(trunk.key_embedding, np.arange(KEY_COUNT)[::-1, None])
        x = self._add_sum([*terms, builder.add_node("Conv", ones, kernel, pads=[KEY_COUNT - 1, 0] * 2)])
        return x if features else builder.add_node("Relu", x)

    def _add_block(self, block: Block, x: str, state: str) -> tuple[str, str]:
        builder, (max_lag, channels, _) = self._builder, block.state_shape
        history = builder.add_reshape(state, 1, channels, KEY_COUNT, max_lag)
        input_with_history = builder.add_concat([history, x], axis=3)
        residual = self._add_lag_range(input_with_history, max_lag, [block.centre_lag]) if block.centre_lag else x
        terms = [*self._add_lags(block, input_with_history), *self._add_related_keys(block, residual)]
        hidden = builder.add_node("Relu", self._add_sum(terms))
        terms = [
            builder.add_node("Conv", hidden, builder.add_reshape(builder.add_weight(block.out), channels, -1, 1, 1)),
            residual,
        ]
        return self._add_sum(terms), self._add_new_state(block, input_with_history)

    def _add_lags(self, block: Block, input_with_history: str) -> list[str]:
        builder, (max_lag, channels, _) = self._builder, block.state_shape
        image, terms = builder.add_reshape(input_with_history, 1, 1, channels * KEY_COUNT, -1), list[str]()
        # One zero tap is faster than a copy of the frames for a second convolution.
        dense_lags = range(0, max_lag + 1, math.gcd(*block.lags))
        for lags in [dense_lags] if len(dense_lags) <= len(block.lags) + 1 else find_progressions(block.lags):
            columns = [
                block.lags.index(lag) * channels + np.arange(channels) if lag in block.lags else np.full(channels, -1)
                for lag in reversed(lags)
            ]
            kernel = self._add_kernel(block.kernel, np.stack(columns, axis=1))
            frames, bias = self._add_lag_range(image, max_lag, lags), [] if terms else [block.bias]
            terms.append(builder.add_node("Conv", frames, kernel, *bias, dilations=[KEY_COUNT, lags.step]))
        return terms

    def _add_lag_range(self, input_with_history: str, max_lag: int, lags: Sequence[int]) -> str:
        """Return the frames of `input_with_history` that the ascending `lags` read."""
        if (lags[0], lags[-1]) == (0, max_lag):
            return input_with_history
        return self._builder.add_slice(input_with_history, max_lag - lags[-1], max_lag + TILE_FRAMES - lags[0], 3)

    def _add_new_state(self, block: Block, input_with_history: str) -> str:
        """Return the last frames of `input_with_history`. A `Slice` of such short rows takes twice as long."""
        builder, (max_lag, channels, _) = self._builder, block.state_shape
        row_size = max_lag + TILE_FRAMES
        row_starts = builder.add_node("Range", *np.array([0, channels * KEY_COUNT * row_size, row_size], np.int32))
        columns = np.arange(TILE_FRAMES, row_size, dtype=np.int32)
        indices = builder.add_reshape(builder.add_node("Add", builder.add_reshape(row_starts, -1, 1), columns), -1)
        values = builder.add_node("GatherElements", builder.add_reshape(input_with_history, -1), indices)
        return builder.add_reshape(values, -1, max_lag)

    def _add_related_keys(self, block: Block, x: str) -> list[str]:
        builder, (shared_channels, channels) = self._builder, block.share.shape
        product = builder.add_node("MatMul", builder.add_weight(block.share), builder.add_reshape(x, channels, -1))
        by_channel = builder.add_reshape(product, shared_channels, KEY_COUNT, TILE_FRAMES)
        shared_features = builder.add_node("Transpose", by_channel, perm=[1, 0, 2])
        key_max = builder.add_reshape(builder.add_node("ReduceMax", by_channel, axes=[1]), 1, -1)
        key_max = builder.add_node("Tile", key_max, [KEY_COUNT, 1])
        *columns, key_max_column = range(len(block.lags) * channels, block.kernel.shape[1], shared_channels)
        offsets_and_columns = list(zip(RELATED_KEY_OFFSETS, columns, strict=True))
        return [
            *self._add_key_convolutions(shared_features, KEY_COUNT, shared_channels, block.kernel, offsets_and_columns),
            *self._add_key_convolutions(key_max, KEY_COUNT, shared_channels, block.kernel, [(0, key_max_column)]),
        ]

    def _add_key_convolutions(
        self, values: str, row_count: int, key_size: int, kernel: np.ndarray, taps: list[tuple[int, int]]
    ) -> list[str]:
        """Return the terms of a convolution along the keys of `values`, which is `(row_count, key_size, frames)`.

        Each of `taps` is a key offset, and the first of its `key_size` columns in `kernel`.
        """
        builder, terms, remaining_taps = self._builder, [], list(taps)
        image = builder.add_reshape(values, 1, 1, row_count, key_size * TILE_FRAMES)
        while remaining_taps:  # two harmonics may have the same offset
            column_by_offset = dict(remaining_taps)
            remaining_taps = [tap for tap in remaining_taps if tap not in column_by_offset.items()]
            for offsets in find_progressions(column_by_offset):
                first_row, end_row = offsets[0], offsets[-1] + KEY_COUNT
                is_cropped = first_row > 0 or end_row < row_count
                rows = builder.add_slice(image, max(first_row, 0), end_row, 2) if is_cropped else image
                columns = np.add.outer([column_by_offset[offset] for offset in offsets], np.arange(key_size))
                pads = [max(-first_row, 0), 0, max(end_row - row_count, 0), 0]
                tap_kernel = self._add_kernel(kernel, columns)
                terms.append(
                    builder.add_node("Conv", rows, tap_kernel, dilations=[offsets.step, TILE_FRAMES], pads=pads)
                )
        return terms

    def _add_kernel(self, matrix: np.ndarray, columns: np.ndarray) -> str:
        """Return a convolution kernel of the 2D `columns` of `matrix`, with zeros for -1. It is built at load time."""
        padded = self._builder.add_node("Pad", self._builder.add_weight(matrix), [0, 0, 0, 1])
        return self._builder.add_node("Gather", padded, columns[None].astype(np.int32), axis=1)

    def _add_sum(self, terms: list[str]) -> str:
        return reduce(lambda total, term: self._builder.add_node("Add", term, total), terms)


def find_progressions(values: Collection[int]) -> list[range]:
    """Partition `values` into arithmetic progressions, taking the longest first, and of those the widest."""
    remaining_values, progressions = set(values), []
    while remaining_values:
        candidates = [range(min(remaining_values), min(remaining_values) + 1)]
        for first, second in combinations(sorted(remaining_values), 2):
            *_, last = takewhile(remaining_values.__contains__, count(first, second - first))
            candidates.append(range(first, last + 1, second - first))
        progressions.append(max(candidates, key=lambda candidate: (len(candidate), candidate.step)))
        remaining_values.difference_update(progressions[-1])
    return progressions
