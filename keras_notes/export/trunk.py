"""The harmonic trunks as hand-written ONNX nodes, which copy far less data than a trace of their layers.

An ordinary graph runs whole tiles of frames in a loop over the nodes of `trunk_tiles`. The remaining frames, and the
frame of a portable graph, take one matrix product per block, on features of `(channels, frames * keys)`.
"""

import math
from collections.abc import Sequence

import numpy as np

from keras_notes.core.constants import KEY_COUNT
from keras_notes.export.builder import END, GraphBuilder
from keras_notes.export.trunk_tiles import TILE_FRAMES, TileWriter
from keras_notes.export.trunk_weights import Block, Trunk
from keras_notes.layers.base import Shape
from keras_notes.layers.harmonic import RELATED_KEY_OFFSETS


def add_trunk(
    builder: GraphBuilder, trunk: Trunk, inputs: list[str], shapes: Sequence[Shape], states: list[str]
) -> list[str]:
    """Return the new `states`, then the `(1, frames, keys, units)` output.

    `inputs` are a spectrogram and a second stage's features, of `shapes`. Each state is `(lags, channels, keys)`.
    """
    inputs = [builder.add_reshape(x, -1, math.prod(shape[2:])) for x, shape in zip(inputs, shapes, strict=True)]
    if shapes[0][1] == 1:
        return _MatrixWriter(builder).add_trunk(trunk, inputs, shapes, states)
    frame_count = builder.add_node("Gather", builder.add_node("Shape", inputs[0]), 0)
    tile_count = builder.add_node("Div", frame_count, TILE_FRAMES)
    remainder = builder.add_node("Mod", frame_count, TILE_FRAMES)
    output_shape = None, None, KEY_COUNT, trunk.units

    def add_tile(body: GraphBuilder, tile_index: str, states: list[str]) -> list[str]:
        frame_indices = body.add_node("Add", body.add_node("Mul", tile_index, TILE_FRAMES), np.arange(TILE_FRAMES))
        tile_inputs = [body.add_node("Gather", x, frame_indices) for x in inputs]
        return TileWriter(body).add_trunk(trunk, tile_inputs, shapes, states)

    def add_tiles(body: GraphBuilder, _: str, states: list[str]) -> list[str]:
        matrices = [body.add_node("Transpose", body.add_reshape(state, 0, -1), perm=[1, 0]) for state in states]
        matrix_shapes = [(math.prod(shape[1:]), shape[0]) for shape in state_shapes]
        *matrices, output = body.add_loop(
            tile_count, matrices, [*matrix_shapes, (TILE_FRAMES, *output_shape[2:])], add_tile
        )
        states = [
            body.add_reshape(body.add_node("Transpose", matrix, perm=[1, 0]), *shape)
            for matrix, shape in zip(matrices, state_shapes, strict=True)
        ]
        return [*states, output]

    def add_remainder(body: GraphBuilder, _: str, states: list[str]) -> list[str]:
        start = body.add_reshape(body.add_node("Neg", remainder), 1)
        last_inputs = [body.add_node("Slice", x, start, [END], [0]) for x in inputs]
        return _MatrixWriter(body).add_trunk(trunk, last_inputs, shapes, states)

    state_shapes, outputs = [block.state_shape for block in trunk.blocks], []
    for count, add_body in ((tile_count, add_tiles), (remainder, add_remainder)):
        # A loop of at most one iteration is a branch that otherwise passes the states on.
        iteration_count = builder.add_node("Min", count, 1)
        *states, output = builder.add_loop(iteration_count, states, [*state_shapes, output_shape], add_body)
        outputs.append(builder.add_reshape(output, 1, -1, *output_shape[2:]))
    return [*states, builder.add_concat(outputs, axis=1)]


class _MatrixWriter:
    """Adds the nodes of a trunk for a few frames to `builder`."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder

    def add_trunk(self, trunk: Trunk, inputs: list[str], shapes: Sequence[Shape], states: list[str]) -> list[str]:
        """As the function `add_trunk`, but each of `inputs` has a row per frame."""
        features_by_depth, new_states = [self._add_stem(trunk, inputs, shapes[0])], []
        for block, state in zip(trunk.blocks, states, strict=True):
            features, new_state = self._add_block(block, features_by_depth[-1], state)
            features_by_depth.append(features)
            new_states.append(new_state)
        rows = trunk.add_heads(self._builder, features_by_depth)
        return [*new_states, self._builder.add_reshape(rows, 1, -1, KEY_COUNT, trunk.units)]

    def _add_stem(self, trunk: Trunk, inputs: list[str], spectrogram_shape: Shape) -> str:
        builder, channels = self._builder, len(trunk.kernel)
        spectrogram, *features = inputs
        gather_indices = trunk.compute_gather_indices(spectrogram_shape)
        columns = builder.add_node("Pad", builder.add_node("Transpose", spectrogram, perm=[1, 0]), [1, 0, 0, 0])
        harmonic_stack = builder.add_reshape(
            builder.add_node("Gather", columns, gather_indices), len(gather_indices), -1
        )
        kernel = builder.add_weight(trunk.kernel)  # its slices are evaluated at load time
        x = builder.add_node("MatMul", builder.add_slice(kernel, 0, len(gather_indices), 1), harmonic_stack)
        x = builder.add_node("Transpose", builder.add_reshape(x, channels, KEY_COUNT, -1), perm=[0, 2, 1])
        x = builder.add_node("Add", x, builder.add_reshape(builder.add_weight(trunk.key_embedding), channels, 1, -1))
        if not features:
            return builder.add_reshape(builder.add_node("Relu", x), channels, -1)
        feature_kernel = builder.add_slice(kernel, len(gather_indices), END, 1)
        feature_rows = builder.add_reshape(features[0], -1, trunk.kernel.shape[1] - len(gather_indices))
        return builder.add_node("Gemm", feature_kernel, feature_rows, builder.add_reshape(x, channels, -1), transB=1)

    def _add_block(self, block: Block, x: str, state: str) -> tuple[str, str]:
        builder, (max_lag, channels, _) = self._builder, block.state_shape
        # The state is time-major, so that each lag is contiguous in a single-frame graph.
        history = builder.add_reshape(builder.add_node("Transpose", state, perm=[1, 0, 2]), channels, -1)
        input_with_history = builder.add_concat([history, x], axis=1)
        new_history = builder.add_reshape(
            builder.add_slice(input_with_history, -max_lag * KEY_COUNT, END, 1), channels, -1, KEY_COUNT
        )

        def add_delay(lag: int) -> str:
            return builder.add_slice(input_with_history, (max_lag - lag) * KEY_COUNT, -lag * KEY_COUNT, 1) if lag else x

        residual = add_delay(block.centre_lag)
        delayed_rows = [builder.add_reshape(add_delay(lag), -1, KEY_COUNT) for lag in block.lags]
        context = builder.add_concat([*delayed_rows, *self._add_related_keys(block, residual)], axis=0)
        context = builder.add_reshape(context, block.kernel.shape[1], -1)
        hidden = builder.add_node("Gemm", builder.add_weight(block.kernel), context, block.bias[:, None])
        output = builder.add_node("Gemm", builder.add_weight(block.out), builder.add_node("Relu", hidden), residual)
        return output, builder.add_node("Transpose", new_history, perm=[1, 0, 2])

    def _add_related_keys(self, block: Block, x: str) -> list[str]:
        """Return the shared channels of each related key, then their maximum over all keys, as rows of keys."""
        builder, pad_low, pad_high = self._builder, -min(RELATED_KEY_OFFSETS), max(RELATED_KEY_OFFSETS)
        shared_features = builder.add_reshape(
            builder.add_node("MatMul", builder.add_weight(block.share), x), -1, KEY_COUNT
        )
        padded_features = builder.add_node("Pad", shared_features, [0, pad_low, 0, pad_high])
        shifted_features = [
            builder.add_slice(padded_features, pad_low + shift, pad_low + shift + KEY_COUNT, 1)
            for shift in RELATED_KEY_OFFSETS
        ]
        key_max = builder.add_node("Max", shared_features, builder.add_node("ReduceMax", shared_features, axes=[1]))
        return [*shifted_features, key_max]
