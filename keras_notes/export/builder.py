"""A builder that constructs ONNX nodes directly, without tracing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnx.numpy_helper import from_array

from keras_notes.layers.base import Shape

END = np.iinfo(np.int64).max  # the stop of a slice that runs to the end of its axis

Operand = str | ArrayLike  # a tensor's name, or the value of a constant


class GraphBuilder:
    """Collects deduplicated ONNX nodes and constants, under names that begin with `prefix`.

    The builder of a subgraph has the builder of the main graph as its `root`.
    """

    def __init__(self, prefix: str, root: GraphBuilder | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix
        self._root = root or self
        self._names: dict[tuple, list[str]] = {}

    def add_constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        cache_key = array.dtype, array.shape, array.tobytes()
        if cache_key not in self._names:
            self._names[cache_key] = [f"{self._prefix}_{len(self._names)}"]
            self.constants.append(from_array(array, self._names[cache_key][0]))
        return self._names[cache_key][0]

    def add_weight(self, value: np.ndarray) -> str:
        """Add a constant to the main graph, so that the file stores it once for all subgraphs."""
        return self._root.add_constant(value)

    def add_multi_output_node(self, operation: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        input_names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in inputs]
        cache_key = operation, count, *input_names, repr(attributes)
        if cache_key not in self._names:
            self._names[cache_key] = [f"{self._prefix}_{len(self._names)}_{index}" for index in range(count)]
            self.nodes.append(make_node(operation, input_names, self._names[cache_key], **attributes))
        return self._names[cache_key]

    def add_node(self, operation: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_multi_output_node(operation, 1, *inputs, **attributes)[0]

    def add_reshape(self, tensor: str, *shape: int) -> str:
        return self.add_node("Reshape", tensor, np.array(shape, np.int64))

    def add_slice(self, tensor: str, start: int, stop: int, axis: int) -> str:
        return self.add_node("Slice", tensor, [start], [stop], [axis])

    def add_concat(self, tensors: list[str], axis: int) -> str:
        return self.add_node("Concat", *tensors, axis=axis) if len(tensors) > 1 else tensors[0]

    def add_loop(
        self,
        iteration_count: str,
        states: list[str],
        output_shapes: Sequence[Shape],
        add_body: Callable[[GraphBuilder, str, list[str]], list[str]],
    ) -> list[str]:
        """Add a `Loop`, and return its final states, then its other outputs, stacked by iteration.

        `add_body(builder, iteration, states)` returns the new states, then the other outputs, of `output_shapes`.
        """
        name = f"{self._prefix}_{len(self._names)}_loop"
        body, body_states = GraphBuilder(name, self._root), [f"{name}_state_{index}" for index in range(len(states))]
        iteration = make_tensor_value_info(f"{name}_iteration", onnx.TensorProto.INT64, ())
        condition = make_tensor_value_info(f"{name}_condition", onnx.TensorProto.BOOL, ())
        new_condition = make_tensor_value_info(body.add_node("Identity", condition.name), onnx.TensorProto.BOOL, ())
        inputs, outputs = (
            [
                make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape)
                for x, shape in zip(names, output_shapes, strict=False)
            ]
            for names in (body_states, add_body(body, iteration.name, body_states))
        )
        graph = make_graph(
            body.nodes, "loop", [iteration, condition, *inputs], [new_condition, *outputs], body.constants
        )
        return self.add_multi_output_node("Loop", len(outputs), iteration_count, "", *states, body=graph)

    def name_tensor(self, tensor: str, name: str) -> None:
        self.nodes.append(make_node("Identity", [tensor], [name]))


def iter_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Yield the subgraphs of `nodes`, at any depth."""
    for attribute in (attribute for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        yield attribute.g
        yield from iter_subgraphs(attribute.g.node)


def list_read_names(node: onnx.NodeProto) -> list[str]:
    """Return the names of the tensors that `node` and the nodes of its subgraphs read."""
    return [*node.input, *(name for graph in iter_subgraphs([node]) for inner in graph.node for name in inner.input)]
