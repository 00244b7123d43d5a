"""Export to ONNX: tf2onnx converts a trace, then the trunks, recurrences and constants are inserted as ONNX nodes."""

import logging
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from keras_notes.core import checksums, registry
from keras_notes.core.errors import OptionError
from keras_notes.core.files import StrPath, write_atomically
from keras_notes.export import optimization, sensitivity, verification
from keras_notes.export.builder import GraphBuilder, list_read_names
from keras_notes.export.flattening import flatten_graph
from keras_notes.export.tracing import GraphTracer, StreamingModel
from keras_notes.export.trunk_tiles import TILE_FRAMES
from keras_notes.runtime.graph import OnnxGraph

OPSET, IR_VERSION = 17, 8
TILES_PER_RUN = 5  # shorter runs have more overhead per frame, and the tensors of longer ones exceed the CPU cache


class _TransposeOptimizer(optimizer.TransposeOptimizer):
    """Doesn't move a transpose past a reduction with `keepdims=0`, for which tf2onnx infers wrong shapes."""

    def _reduce_base_handler(self, transpose: Any, node: Any) -> bool:
        return bool(node.get_attr_value("keepdims", 1)) and super()._reduce_base_handler(transpose, node)


# Each pass copies the graph, so only those that simplify these graphs are run.
TF2ONNX_OPTIMIZERS = {
    "optimize_transpose": _TransposeOptimizer,
    "fold_constants": optimizer.ConstFoldOptimizer,
    "merge_duplication": optimizer.MergeDuplicatedNodesOptimizer,
    "reshape_optimizer": optimizer.ReshapeOptimizer,
    "einsum_optimizer": optimizer.EinsumOptimizer,
    "remove_identity": optimizer.IdentityOptimizer,
    "remove_back_to_back": optimizer.BackToBackOptimizer,
}


def export_onnx(
    model: keras.Model,
    path: StrPath,
    sample_rate: int | None = None,
    *,
    portable: bool = False,
    precision: str = "float32",
) -> float:
    """Export a model of `(batch, samples)` as an ONNX graph that processes one stream, in multiples of its hop.

    Only `keras_notes.layers` and Keras's causal `Conv1D`, `GRU` and `LSTM` may operate along the time axis, as no other
    layer exposes its state.

    Args:
        model: A model from `zoo.load`, or a custom one.
        path: The output file, which ends in .onnx.
        sample_rate: An input rate above the model's, which the graph then resamples.
        portable: Whether to use one frame per run, static shapes and basic operators, for OpenVINO, TensorRT and CUDA.
        precision: "int8" quantises the weights of the operators that ONNX Runtime supports in int8.

    Returns:
        The agreement between the graph and Keras on a test melody, from 0 to 1.

    Example:
        >>> spectrum = kn.layers.LogSpectrum()
        >>> model = keras.Sequential([keras.Input((None,)), spectrum, keras.layers.GRU(8, return_sequences=True)])
        >>> kn.export_onnx(model, "own.onnx")
        1.0
    """
    path = Path(path)
    if path.suffix.lower() not in (".onnx", ""):
        raise OptionError(f"{path}: the name of an ONNX file must end in .onnx")
    verification.check_precision(precision)
    if portable and precision == "int8":
        raise OptionError('a portable graph is float32, but got precision="int8"; quantise it with the target runtime')
    streaming_model = StreamingModel.from_model(model, sample_rate)
    onnx_model = _build_streaming_graph(streaming_model, portable)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())
        if precision == "int8":
            quantise_file(temporary_path)
        agreement = verification.measure_agreement(
            streaming_model, OnnxGraph(temporary_path), is_exact=precision != "int8"
        )
    is_in_model_directory = path.with_name(registry.WEIGHTS_FILE).is_file()
    if is_in_model_directory and path.name in (registry.GRAPH_FILE, registry.FRAME_GRAPH_FILE):
        checksums.record_checksum(path)
        if path.name == registry.GRAPH_FILE:  # the portable graph may have other weights or another sample rate
            path.with_name(registry.FRAME_GRAPH_FILE).unlink(missing_ok=True)
    return agreement


def _build_streaming_graph(streaming_model: StreamingModel, portable: bool) -> onnx.ModelProto:
    tracer = GraphTracer(is_single_frame=portable)
    streaming_model.trace(tracer)
    onnx_model, spec = convert_trace(tracer, streaming_model.model.name), streaming_model.spec
    if tracer.has_trunk:
        spec = replace(spec, frames_per_run=TILES_PER_RUN * TILE_FRAMES)
    onnx.helper.set_model_props(onnx_model, spec.to_metadata())
    optimization.fuse_clips(onnx_model.graph)
    optimization.pack_states(onnx_model.graph)
    if portable:
        optimization.restore_selections(onnx_model.graph)
        flatten_graph(onnx_model)
    else:
        optimization.fold_shapes(onnx_model, spec.hop)
        optimization.fuse_biases(onnx_model.graph)
        optimization.split_long_pools(onnx_model, spec.hop)
    optimization.shorten_names(onnx_model.graph)
    (sensitivity.move_sensitivity_to_state if portable else sensitivity.make_sensitivity_optional)(onnx_model)
    onnx.checker.check_model(onnx_model)
    return onnx_model


def export_notation(model: keras.Model, path: StrPath) -> None:
    """Export the notation model as a stateless ONNX graph that takes a batch of complete passages."""
    tracer = GraphTracer(is_stateless=True)
    tracer.trace(model, model, {name: tensor.shape for name, tensor in model.network.input.items()})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(convert_trace(tracer, model.name).SerializeToString())
    if Path(path).with_name(registry.WEIGHTS_FILE).is_file():
        checksums.record_checksum(Path(path))


def convert_trace(tracer: GraphTracer, name: str) -> onnx.ModelProto:
    inputs, outputs = ([f"{name}:0" for name in names] for names in (tracer.inputs, tracer.outputs))
    logger = tf.get_logger()
    previous_log_level = logger.level
    logger.setLevel("ERROR")  # tf2onnx triggers deprecation warnings that a user cannot fix
    try:
        with tf.device("CPU"), tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(tf_loader.tf_optimize(inputs, outputs, tracer.graph.as_graph_def()), name="")
            new_names = {tensor: tensor.removesuffix(":0") for tensor in inputs + outputs}
            converted_graph = tfonnx.process_tf_graph(
                tf_graph, opset=OPSET, input_names=inputs, output_names=outputs, tensors_to_rename=new_names
            )
        onnx_model = optimizer.optimize_graph(converted_graph, optimizers=TF2ONNX_OPTIMIZERS).make_model(
            name, graph_name=name
        )
    finally:
        logger.setLevel(previous_log_level)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    graph = _assemble_graph(onnx_model.graph, tracer)
    optimization.shorten_names(graph)
    return onnx.helper.make_model(graph, producer_name="keras-notes", ir_version=IR_VERSION, opset_imports=opsets)


def quantise_file(path: Path) -> None:
    """Quantise the ONNX file at `path` in place. The front end's kernels, computed at load time, stay in float32."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # the quantiser recommends a preprocessing step that fails on these graphs
    try:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, path, ["MatMul", "LSTM"], per_channel=True, reduce_range=True, extra_options=options)
    finally:
        logging.disable(logging.NOTSET)


def _assemble_graph(graph: onnx.GraphProto, tracer: GraphTracer) -> onnx.GraphProto:
    """Return `graph` with the tracer's nodes and constants inserted, and only the public inputs and outputs."""
    builder = GraphBuilder("inserted")
    tracer.write_nodes(builder)
    nodes = [*graph.node, *builder.nodes]
    graph.initializer.extend(builder.constants)
    graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in tracer.constants.items())
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    parents = {
        index: [producers[name] for name in list_read_names(node) if name in producers]
        for index, node in enumerate(nodes)
    }
    sorted_nodes = [nodes[index] for index in TopologicalSorter(parents).static_order()]

    def declare_tensor(name: str, time_axis_name: str) -> onnx.ValueInfoProto:
        state_shape = tracer.state_shapes.get(name.removeprefix("new_"))
        shape: list[Any] = list(state_shape or (tracer.inputs | tracer.outputs)[name].shape)
        if name in tracer.public_outputs and not tracer.is_stateless:
            shape[:2] = 1, 1 if tracer.is_single_frame else None
        dimensions = [time_axis_name if size is None and axis == 1 else size for axis, size in enumerate(shape)]
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dimensions)

    inputs = [declare_tensor(name, "samples" if name == "audio" else "frames") for name in tracer.public_inputs]
    output_names = tracer.public_outputs + [f"new_{name}" for name in tracer.state_shapes]
    outputs = [declare_tensor(name, "frames") for name in output_names]
    return onnx.helper.make_graph(sorted_nodes, graph.name, inputs, outputs, graph.initializer)
