"""Small rewrites of an ONNX graph that remove nodes, inputs and outputs, each of which costs time in every run."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node, make_tensor_value_info

from keras_notes.export.builder import GraphBuilder, iter_subgraphs, list_read_names

DYNAMIC_AXIS_VALUES = {"Reshape": -1, "Expand": 1}  # what denotes the time axis in the shape input
MIN_SPLIT_POOL_SIZE = 200


def fold_shapes(model: onnx.ModelProto, hop: int) -> None:
    """Replace each shape input in `model` that has at most one dynamic axis by a constant."""
    graph = model.graph
    constant_names = {tensor.name for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in DYNAMIC_AXIS_VALUES and node.input[1] not in constant_names]
    if not nodes:
        return
    names = list(dict.fromkeys(name for node in nodes for name in node.input))
    short_input_values, long_input_values = (run_on_zeros(model, names, frames * hop) for frames in (2, 3))
    builder = GraphBuilder("shape")
    for node in nodes:
        tensor, shape = node.input
        dynamic_value = DYNAMIC_AXIS_VALUES[node.op_type]
        static_shape = np.where(
            short_input_values[shape] == long_input_values[shape], short_input_values[shape], dynamic_value
        )
        if (
            np.count_nonzero(static_shape == -1) <= 1
            and short_input_values[tensor].shape != long_input_values[tensor].shape
        ):
            node.input[1] = builder.add_constant(static_shape)
    replace_nodes(graph, graph.node, builder.constants)


def split_long_pools(model: onnx.ModelProto, sample_count: int | None = None) -> None:
    """Replace each moving maximum or mean over `a * b` frames by one of `a` taps, dilated by `b`, then one over `b`.

    `sample_count` is any valid length of the input `audio`, if that is dynamic.
    """
    sizes = {node.output[0]: size for node in model.graph.node if (size := _get_pool_size(node)) >= MIN_SPLIT_POOL_SIZE}
    if not sizes:
        return
    values, builder, nodes = run_on_zeros(model, list(sizes), sample_count), GraphBuilder("pool"), []
    for node in model.graph.node:
        if size := sizes.get(node.output[0], 0):
            dilation = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
            tap_count, channels = size // dilation, values[node.output[0]].shape[1]
            inputs = [node.input[0]]
            attributes: dict = {"kernel_shape": [1, tap_count], "dilations": [1, dilation]}
            if node.op_type == "AveragePool":  # it has no dilations before opset 19
                inputs.append(builder.add_constant(np.full((channels, 1, 1, tap_count), 1 / tap_count)))
                attributes["group"] = channels
            dilated_name = f"{node.output[0]}_dilated"
            nodes.append(make_node("Conv" if inputs[1:] else "MaxPool", inputs, [dilated_name], **attributes))
            node = make_node(node.op_type, [dilated_name], node.output, kernel_shape=[1, dilation])
        nodes.append(node)
    replace_nodes(model.graph, nodes, builder.constants)


def _get_pool_size(node: onnx.NodeProto) -> int:
    """Return the window size of `node` if it is a pool along its last axis, without strides or padding, or else 0."""
    if node.op_type not in ("AveragePool", "MaxPool"):
        return 0
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    *other_sizes, size = attributes.pop("kernel_shape")
    return size if other_sizes == [1] and attributes == {"strides": [1, 1]} else 0


def fuse_clips(graph: onnx.GraphProto) -> None:
    """Replace each `Max(Min(x, high), low)` with scalar constants by a `Clip`."""
    constants = (tensor for tensor in graph.initializer if not tensor.dims)
    scalars = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in constants}
    reader_counts = Counter(name for node in graph.node for name in node.input)
    upper_bounds = {node.output[0]: node.input for node in graph.node if node.op_type == "Min"}
    for node in graph.node:
        if node.op_type == "Max" and node.input[0] in upper_bounds and reader_counts[node.input[0]] == 1:
            (x, upper_bound), lower_bound = upper_bounds[node.input[0]], node.input[1]
            if lower_bound in scalars and upper_bound in scalars and scalars[lower_bound] <= scalars[upper_bound]:
                node.CopyFrom(make_node("Clip", [x, lower_bound, upper_bound], node.output))
    replace_nodes(graph, graph.node)


def restore_selections(graph: onnx.GraphProto) -> None:
    """Turn tf2onnx's `cast(mask) * a + b * cast(~mask)` back into one `Where`, which is faster on small tensors."""
    producers = {node.output[0]: node for node in graph.node}

    def get_inputs(name: str, operation: str) -> list[str]:
        return list(producers[name].input) if name in producers and producers[name].op_type == operation else []

    for node in graph.node:
        products = [get_inputs(name, "Mul") for name in node.input] if node.op_type == "Add" else [[]]
        if all(products):
            (true_weight, true_value), (false_value, false_weight) = products
            mask, inverse_mask = get_inputs(true_weight, "Cast"), get_inputs(false_weight, "Cast")
            if mask and inverse_mask and get_inputs(inverse_mask[0], "Not") == mask:
                node.CopyFrom(make_node("Where", [*mask, true_value, false_value], node.output))
    replace_nodes(graph, graph.node)


def fuse_biases(graph: onnx.GraphProto) -> None:
    """Move the bias of each `Add(Reshape(MatMul(matrix, kernel)), bias)` into a `Gemm`, which broadcasts it faster."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    reshape_targets = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if len(x.dims) == 1}
    reader_counts = Counter([*(name for node in graph.node for name in node.input), *(x.name for x in graph.output)])
    producers = {node.output[0]: node for node in graph.node}

    def find_producer(node: onnx.NodeProto | None, operation: str) -> onnx.NodeProto | None:
        producer = producers.get(node.input[0]) if node else None
        return producer if producer and producer.op_type == operation else None

    for node in graph.node:
        reshape_node = find_producer(node, "Reshape") if node.op_type == "Add" else None
        matmul_node = find_producer(reshape_node, "MatMul")
        flatten_node = find_producer(matmul_node, "Reshape")
        if not (
            reshape_node
            and matmul_node
            and flatten_node
            and reader_counts[node.input[0]] == reader_counts[reshape_node.input[0]] == 1
        ):
            continue
        kernel_shape, bias_shape = shapes.get(matmul_node.input[1], ()), shapes.get(node.input[1])
        flat_shape, output_shape = (tuple(reshape_targets.get(x.input[1], ())) for x in (flatten_node, reshape_node))
        if len(kernel_shape) == len(flat_shape) == 2 and bias_shape == kernel_shape[1:] == output_shape[-1:]:
            matmul_node.CopyFrom(make_node("Gemm", [*matmul_node.input, node.input[1]], matmul_node.output))
            node.CopyFrom(make_node("Identity", node.input[:1], node.output))


def pack_states(graph: onnx.GraphProto) -> None:
    """Concatenate all states, flattened, into the one input `state_0` and the one output `new_state_0`."""
    states = [tensor for tensor in graph.input if tensor.name.startswith("state_")]
    if not states:
        return
    shapes = {tensor.name: [size.dim_value for size in tensor.type.tensor_type.shape.dim] for tensor in states}
    names = [*shapes, *(f"new_{name}" for name in shapes)]
    rename_tensors(graph.node, {name: f"unpacked_{name}" for name in names})
    sizes = list(map(math.prod, shapes.values()))
    unpack_builder, pack_builder = GraphBuilder("unpack"), GraphBuilder("pack")
    state_slices = unpack_builder.add_multi_output_node("Split", len(sizes), "state_0", sizes, axis=2)
    pairs = zip(shapes.items(), state_slices, strict=True)
    rename_tensors(
        graph.node, {f"unpacked_{name}": unpack_builder.add_reshape(x, *shape) for (name, shape), x in pairs}
    )
    new_state_slices = [pack_builder.add_reshape(f"unpacked_new_{name}", 1, 1, -1) for name in shapes]
    pack_builder.nodes.append(make_node("Concat", new_state_slices, ["new_state_0"], axis=2))
    for tensors, name in ((graph.input, "state_0"), (graph.output, "new_state_0")):
        other_tensors = [tensor for tensor in tensors if tensor.name not in names]
        del tensors[:]
        tensors.extend([*other_tensors, make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 1, sum(sizes)))])
    replace_nodes(
        graph,
        [*unpack_builder.nodes, *graph.node, *pack_builder.nodes],
        unpack_builder.constants + pack_builder.constants,
    )


def shorten_names(graph: onnx.GraphProto) -> None:
    """Rename the internal tensors and nodes, as TensorFlow's names take up half of a small model's file."""
    short_names = {"": "", **{tensor.name: tensor.name for tensor in (*graph.input, *graph.output)}}
    graphs = [graph, *iter_subgraphs(graph.node)]
    for tensor in (tensor for scope in graphs for tensor in (*scope.initializer, *scope.input, *scope.output)):
        tensor.name = short_names.setdefault(tensor.name, f"t{len(short_names)}")
    for index, node in enumerate(node for scope in graphs for node in scope.node):
        node.name = f"n{index}"
        for tensors in (node.input, node.output):
            tensors[:] = [short_names.setdefault(name, f"t{len(short_names)}") for name in tensors]


def rename_tensors(nodes: Iterable[onnx.NodeProto], new_names: dict[str, str]) -> None:
    for node in nodes:
        for tensors in (node.input, node.output):
            tensors[:] = [new_names.get(name, name) for name in tensors]


def replace_nodes(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], new_constants: Iterable[onnx.TensorProto] = ()
) -> None:
    """Replace the nodes of `graph` by the topologically sorted `nodes`, eliminating dead nodes and constants."""
    live_names, live_nodes = {tensor.name for tensor in (*graph.output, *graph.input)}, []
    for node in reversed(list(nodes)):
        if live_names.intersection(node.output):
            live_nodes.append(node)
            live_names.update(list_read_names(node))
    constants = [tensor for tensor in (*graph.initializer, *new_constants) if tensor.name in live_names]
    graph.CopyFrom(onnx.helper.make_graph(live_nodes[::-1], graph.name, graph.input, graph.output, constants))


def run_on_zeros(model: onnx.ModelProto, names: list[str], sample_count: int | None = None) -> dict[str, np.ndarray]:
    """Run `model` on all-zero inputs, and return the tensors in `names`."""
    model_copy = onnx.ModelProto()
    model_copy.CopyFrom(model)
    output_names = {tensor.name for tensor in model.graph.output}
    model_copy.graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(name) for name in names if name not in output_names
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_copy.SerializeToString(), options, ["CPUExecutionProvider"])
    shapes = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    shapes |= {"audio": (1, sample_count)} if sample_count else {}
    results = session.run(names, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    return dict(zip(names, results, strict=True))
