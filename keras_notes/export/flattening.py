"""Rewrites a single-frame graph with fewer nodes, as its time is mostly the overhead of nodes that move data.

Slices, reshapes and concatenations are run on the indices of the values, which gives each value's source. A
tensor that a computation reads is then assembled directly from those sources, as a flat vector: each source is split
once, long runs are concatenated, and scattered values are gathered. Elementwise nodes accept any shape, so a tensor is
reshaped only where a node needs that.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator

from keras_notes.export.builder import GraphBuilder
from keras_notes.export.optimization import rename_tensors, replace_nodes, run_on_zeros
from keras_notes.layers.base import Shape

RESHAPING_OPERATIONS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
MOVEMENT_OPERATIONS = {"Concat", "Expand", "Gather", "Pad", "Slice", "Split", "Tile", "Transpose"}
ELEMENTWISE_OPERATIONS = {
    *("Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual", "Less"),
    *("LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Relu", "Sigmoid", "Sin", "Sqrt", "Sub", "Tanh"),
    "Where",
}
REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}
MIN_SCATTERED_RUNS, MAX_SCATTERED_RUN_LENGTH = 8, 256  # the thresholds for gathering a source
MAX_WHOLE_SOURCE_SIZE = 4096  # a gather reads all of a smaller source, and only the needed range of a larger one
ZEROS = ""  # the source of zero padding


class _Range(NamedTuple):
    source: str
    start: int
    stop: int


class _Segment(NamedTuple):
    """The concatenation of `ranges`, gathered by `table` if there is one."""

    ranges: list[_Range]
    table: np.ndarray | None = None


def flatten_graph(model: onnx.ModelProto) -> None:
    """Rewrite `model`, whose shapes must be static, in place."""
    graph = model.graph
    values = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    values |= run_on_zeros(model, [name for node in graph.node for name in node.output if name])
    for tensor in graph.input:
        values[tensor.name] = np.zeros([size.dim_value for size in tensor.type.tensor_type.shape.dim], np.float32)
    tracker, dynamic_names = _SourceTracker(values), {tensor.name for tensor in graph.input}
    constant_nodes, compute_nodes = [], []
    for node in graph.node:
        if dynamic_names.isdisjoint(node.input):
            constant_nodes.append(node)
            continue
        if not tracker.trace_node(node, dynamic_names):
            compute_nodes.append(node)
        dynamic_names.update(node.output)
    output_names = [tensor.name for tensor in graph.output]
    read_names = {*output_names, *(name for node in compute_nodes for name in node.input)}
    segments = {name: tracker.find_segments(name) for name in tracker.indices if name in read_names}

    writer = _FlatGraphWriter(values, segments, dynamic_names)
    for node in compute_nodes:
        writer.add_compute_node(node)
    new_names: dict[str, str] = {}
    for name in output_names:
        tensor = writer.read_tensor(name, values[name].shape)
        if tensor in values or tensor in new_names:
            writer.builder.name_tensor(tensor, name)
        else:
            new_names[tensor] = name
    rename_tensors(writer.builder.nodes, new_names)
    replace_nodes(graph, [*constant_nodes, *writer.builder.nodes], writer.builder.constants)


class _SourceTracker:
    """Maps each result of data movement to indices into the concatenation of all its sources. Index 0 is a zero."""

    def __init__(self, values: dict[str, np.ndarray]) -> None:
        self.indices: dict[str, np.ndarray] = {}
        self._values = values
        self._offsets = {ZEROS: 0}  # the first index of each source
        self._next_offset = 1

    def trace_node(self, node: onnx.NodeProto, dynamic_names: set[str]) -> bool:
        """Record the indices of the outputs of `node` if it only moves data, and return whether it does."""
        data_names = list(node.input if node.op_type == "Concat" else node.input[:1])
        parameters = {name: self._values[name] for name in node.input if name and name not in data_names}
        if node.op_type in RESHAPING_OPERATIONS:
            results: Iterable = [self._get_indices(node.input[0]).reshape(self._values[node.output[0]].shape)]
        else:
            is_movement = node.op_type in MOVEMENT_OPERATIONS and self._values[data_names[0]].dtype == np.float32
            has_fill_value = node.op_type == "Pad" and any(parameters[name].any() for name in node.input[2:3] if name)
            if not is_movement or has_fill_value or dynamic_names.intersection(parameters):
                return False
            inputs = parameters | {name: self._get_indices(name).astype(np.float64) for name in data_names}
            results = ReferenceEvaluator(node, opsets={"": 17}).run(None, inputs)
        self.indices |= {name: np.asarray(x, np.int64) for name, x in zip(node.output, results, strict=True)}
        return True

    def find_segments(self, name: str) -> list[_Segment]:
        """Return the segments whose concatenation is the flattened tensor `name`."""
        sources, offsets = list(self._offsets), np.array(list(self._offsets.values()))
        source_ids = np.searchsorted(offsets, self.indices[name].ravel(), "right") - 1
        positions = self.indices[name].ravel() - offsets[source_ids]
        is_break = (np.diff(positions) != (source_ids[1:] > 0)) | (np.diff(source_ids) != 0)
        run_boundaries = np.flatnonzero(np.r_[True, is_break, True])
        run_ids, is_short = source_ids[run_boundaries[:-1]], np.diff(run_boundaries) <= MAX_SCATTERED_RUN_LENGTH
        run_counts, short_counts = (np.bincount(ids, minlength=len(sources)) for ids in (run_ids, run_ids[is_short]))
        is_scattered = (short_counts >= MIN_SCATTERED_RUNS) & (short_counts >= 0.9 * run_counts)
        scattered_runs = np.flatnonzero(is_scattered[run_ids])

        def join_runs(run_edges: np.ndarray) -> _Segment:
            runs = (
                (source_ids[start], int(positions[start]), int(stop - start)) for start, stop in pairwise(run_edges)
            )
            return _Segment([_Range(sources[source_id], start, start + size) for source_id, start, size in runs])

        if not len(scattered_runs):
            return [join_runs(run_boundaries)]
        first_run, end_run = scattered_runs[0], scattered_runs[-1] + 1
        span = slice(run_boundaries[first_run], run_boundaries[end_run])
        gather_segment = self._build_gather(sources, source_ids[span], positions[span])
        return [join_runs(run_boundaries[: first_run + 1]), gather_segment, join_runs(run_boundaries[end_run:])]

    def _build_gather(self, sources: list[str], source_ids: np.ndarray, positions: np.ndarray) -> _Segment:
        ranges, table, offset = [], np.zeros(len(positions), np.int32), 0
        for source_id in np.unique(source_ids):
            source, mask = sources[source_id], source_ids == source_id
            start, stop = int(positions[mask].min()), int(positions[mask].max()) + 1
            if source != ZEROS and self._values[source].size <= MAX_WHOLE_SOURCE_SIZE:
                start, stop = 0, self._values[source].size
            ranges.append(_Range(source, start, stop))
            table[mask], offset = positions[mask] - start + offset, offset + stop - start
        return _Segment(ranges, table)

    def _get_indices(self, name: str) -> np.ndarray:
        if name in self.indices:
            return self.indices[name]
        value = self._values[name]
        if name not in self._offsets:
            self._offsets[name], self._next_offset = self._next_offset, self._next_offset + value.size
        return (self._offsets[name] + np.arange(value.size)).reshape(value.shape)


class _FlatGraphWriter:
    """Writes the flattened graph, whose tensors keep their original element order but may differ in shape."""

    def __init__(
        self, values: dict[str, np.ndarray], segments: dict[str, list[_Segment]], dynamic_names: set[str]
    ) -> None:
        self.builder = GraphBuilder("flat")
        self._values = values
        self._segments = segments
        self._dynamic_names = dynamic_names
        self._tensors: dict[str, tuple[str, Shape]] = {}  # the new name and shape, by old name
        self._split_points: dict[str, set[int]] = defaultdict(set)
        for segment in (segment for tensor_segments in segments.values() for segment in tensor_segments):
            for source, start, stop in segment.ranges:
                self._split_points[source] |= {start, stop}

    def add_compute_node(self, node: onnx.NodeProto) -> None:
        output_shapes = [self._values[name].shape if name else () for name in node.output]
        shapes = {name: self._values[name].shape for name in node.input if name}
        input_names, output_size = list(node.input), math.prod(output_shapes[0])
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type in ELEMENTWISE_OPERATIONS:
            non_scalar_names = [name for name, shape in shapes.items() if math.prod(shape) > 1]
            if non_scalar_names and all(self._values[name].size == output_size for name in non_scalar_names):
                reference_name = max(non_scalar_names, key=self._dynamic_names.__contains__)
                shapes |= dict.fromkeys(non_scalar_names, self._get_tensor(reference_name)[1])
            shapes = {name: self._choose_shape(name, shape) for name, shape in shapes.items()}
            output_shapes = [np.broadcast_shapes(*shapes.values())]
        elif node.op_type == "MatMul" and len(shapes[node.input[1]]) == 2 and self._values[node.input[0]].size > 1:
            shapes[node.input[0]] = self._choose_shape(node.input[0], shapes[node.input[0]])
            if shapes[node.input[0]][-1] != shapes[node.input[1]][0]:
                shapes[node.input[0]] = self._values[node.input[0]].shape
            output_shapes = [(*shapes[node.input[0]][:-1], output_shapes[0][-1])]
        elif node.op_type in REDUCTIONS and output_size == 1:
            input_names, attributes = input_names[:1], {}
            shapes[node.input[0]] = self._get_tensor(node.input[0])[1]
            output_shapes = [(1,) * len(shapes[node.input[0]])]
        inputs = [name and self.read_tensor(name, shapes[name]) for name in input_names]
        outputs = self.builder.add_multi_output_node(node.op_type, len(node.output), *inputs, **attributes)
        self._tensors |= dict(zip(node.output, zip(outputs, output_shapes, strict=True), strict=True))

    def read_tensor(self, name: str, shape: Shape) -> str:
        """Return the new name of the old graph's tensor `name`, in `shape`."""
        tensor, current_shape = self._get_tensor(name)
        return tensor if current_shape == shape else self.builder.add_reshape(tensor, *shape)

    def _choose_shape(self, name: str, shape: Shape) -> Shape:
        """Return the current shape of tensor `name` if it broadcasts like `shape`, and otherwise `shape`."""
        current_shape = self._get_tensor(name)[1]
        rank = max(len(shape), len(current_shape))
        is_equivalent = (1,) * (rank - len(shape)) + shape == (1,) * (rank - len(current_shape)) + current_shape
        return current_shape if is_equivalent else shape

    def _get_tensor(self, name: str) -> tuple[str, Shape]:
        if name in self._segments and name not in self._tensors:
            self._tensors[name] = self._assemble_tensor(self._segments[name], self._values[name].size)
        return self._tensors.get(name, (name, self._values[name].shape))

    def _assemble_tensor(self, segments: list[_Segment], size: int) -> tuple[str, Shape]:
        if len(segments) == 1 and len(segments[0].ranges) == 1:
            source = segments[0].ranges[0].source
            if source != ZEROS and self._values[source].size == size:
                return self._get_tensor(source)
        all_slices = []
        for ranges, table in segments:
            segment_slices = [range_slice for source_range in ranges for range_slice in self._read_range(*source_range)]
            if table is not None:
                operand = self.builder.add_concat(segment_slices, axis=2)
                segment_slices = [self.builder.add_node("GatherElements", operand, table[None, None], axis=2)]
            all_slices += segment_slices
        return self.builder.add_concat(all_slices, axis=2), (1, 1, size)

    def _read_range(self, source: str, start: int, stop: int) -> list[str]:
        """Return the consecutive flat slices of `source` from `start` to `stop`."""
        if source == ZEROS:
            return [self.builder.add_constant(np.zeros((1, 1, stop - start), np.float32))]
        size = self._values[source].size
        split_points, slices = sorted(self._split_points[source] | {0, size}), [self.read_tensor(source, (1, 1, size))]
        if len(split_points) > 2:
            slices = self.builder.add_multi_output_node(
                "Split", len(split_points) - 1, slices[0], np.diff(split_points), axis=2
            )
        return slices[split_points.index(start) : split_points.index(stop)]
