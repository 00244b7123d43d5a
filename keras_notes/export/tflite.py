"""Export to a LiteRT file that takes one frame per run, with the ONNX graph's inputs, outputs and metadata."""

from pathlib import Path
from typing import Any

import flatbuffers
import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_notes.core.errors import OptionError
from keras_notes.core.files import StrPath, write_atomically
from keras_notes.export import verification
from keras_notes.export.kernel_compression import BLOCK_SAMPLES, factorise_kernel
from keras_notes.export.tracing import GraphTracer, StreamingModel
from keras_notes.layers.base import Tensor
from keras_notes.runtime.litert_graph import LiteGraph

MAX_INT8_WINDOW = 511  # in samples; rounding would fill the gaps between the narrow peaks of longer windows


class _LiteTracer(GraphTracer):
    """Keeps the trunks in the trace, and stores derived constants, whose formulas LiteRT would evaluate in each run."""

    trunk_types = ()

    def __init__(self, is_compressed: bool) -> None:
        super().__init__(is_single_frame=True)
        self.is_compressed = is_compressed
        self.int8_names: set[str] = set()  # of constants; the others of a compressed file are float16

    def derive_constant(self, formula: Any, *operands: np.ndarray) -> Tensor:
        return self._add_constant(formula(np, *operands))

    def apply_analysis_kernel(self, frames: Tensor, formula: Any, *operands: np.ndarray) -> Tensor:
        def multiply_by_constant(rows: Tensor, matrix: np.ndarray, is_int8: bool = False) -> Tensor:
            weights = self._add_constant(matrix.T)
            if is_int8:
                self.int8_names.add(weights.op.name)
            # With a transposed operand, this is one FULLY_CONNECTED, whose weights the runtime packs once.
            return tf.matmul(tf.reshape(rows, (-1, len(matrix))), weights, transpose_b=True)

        kernel = formula(np, *operands)
        if self.is_compressed:
            padded_frames = tf.pad(frames, [(0, 0), (0, 0), (-len(kernel) % BLOCK_SAMPLES, 0)])
            factors = factorise_kernel(kernel)
            bands = [
                multiply_by_constant(
                    multiply_by_constant(padded_frames, basis), reduced_kernel, len(kernel) <= MAX_INT8_WINDOW
                )
                for basis, reduced_kernel in factors
            ]
        else:
            bands = [multiply_by_constant(frames, kernel)]
        return tf.reshape(tf.concat(bands, axis=1), (*frames.shape[:2], -1))


def export_litert(
    model: keras.Model, path: StrPath, sample_rate: int | None = None, *, precision: str = "float32"
) -> float:
    """Export a model of `(batch, samples)` as a LiteRT file that processes one stream, one hop per run.

    Args:
        model, sample_rate: As for `export_onnx`.
        path: The output file, which ends in .tflite.
        precision: "int8" quantises the weights, and stores the front end's kernels compressed.

    Returns:
        The agreement between the file and Keras on a test melody, from 0 to 1.

    Example:
        >>> model = keras.Sequential([keras.Input((None,)), kn.layers.PowerSpectrum(64), keras.layers.Dense(2)])
        >>> kn.export_litert(model, "own.tflite")
        1.0
    """
    if Path(path).suffix.lower() not in (".tflite", ""):
        raise OptionError(f"{path}: the name of a LiteRT file must end in .tflite")
    verification.check_precision(precision)
    streaming_model = StreamingModel.from_model(model, sample_rate)
    tracer = _LiteTracer(is_compressed=precision == "int8")
    streaming_model.trace(tracer)
    with tf.compat.v1.Session(graph=tracer.graph) as session:
        inputs, outputs = list(tracer.inputs.values()), list(tracer.outputs.values())
        converter = tf.compat.v1.lite.TFLiteConverter.from_session(session, inputs, outputs)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if precision == "int8" else []
        lite_model = schema.ModelT.InitFromPackedBuf(converter.convert(), 0)
    _finalise_model(lite_model, tracer, streaming_model.spec.to_metadata())
    builder = flatbuffers.Builder()
    builder.Finish(lite_model.Pack(builder), b"TFL3")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(builder.Output())
        return verification.measure_agreement(streaming_model, LiteGraph(temporary_path), is_exact=precision != "int8")


def _finalise_model(model: Any, tracer: _LiteTracer, metadata: dict[str, str]) -> None:
    """Convert the kernel inputs of `model` back to constants, and add the signature and `metadata`."""
    (graph,) = model.subgraphs
    inputs = dict(zip(tracer.inputs, graph.inputs, strict=True))
    for name, value in tracer.constants.items():
        if tracer.is_compressed:
            _store_compressed(model, inputs[name], value, name in tracer.int8_names)
        else:
            graph.tensors[inputs[name]].buffer = _add_buffer(model, value.tobytes())
    public_indices = {*graph.inputs, *graph.outputs}
    for index, tensor in enumerate(graph.tensors):  # TensorFlow's names would be a third of a small file
        tensor.name = tensor.name if index in public_indices else f"t{index}"
    graph.inputs = [inputs[name] for name in tracer.public_inputs]
    input_maps = [schema.TensorMapT(name=name, tensorIndex=inputs[name]) for name in tracer.public_inputs]
    outputs = zip(tracer.outputs, graph.outputs, strict=True)
    output_maps = [schema.TensorMapT(name=name, tensorIndex=index) for name, index in outputs]
    model.signatureDefs = [schema.SignatureDefT(inputs=input_maps, outputs=output_maps, signatureKey="serving_default")]
    for key, text in metadata.items():
        model.metadata.append(schema.MetadataT(name=key, buffer=_add_buffer(model, text.encode())))


def _store_compressed(model: Any, tensor_index: int, value: np.ndarray, is_int8: bool) -> None:
    """Store `value` as int8 if `is_int8`, else float16, and add a DEQUANTIZE that writes it to `tensor_index`."""
    (graph,) = model.subgraphs
    tensor = schema.TensorT(shape=list(value.shape), type=schema.TensorType.FLOAT16)
    if is_int8:
        scales = np.abs(value).max(axis=1) / 127
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=np.zeros(len(scales), np.int64))
        stored_value = np.round(value / scales[:, None]).astype(np.int8)
    else:
        stored_value = value.astype(np.float16)
    tensor.buffer = _add_buffer(model, stored_value.tobytes())
    graph.tensors.append(tensor)
    opcode = schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=opcode, builtinCode=opcode, version=5))
    tensors = {"inputs": [len(graph.tensors) - 1], "outputs": [tensor_index]}
    graph.operators.insert(0, schema.OperatorT(opcodeIndex=len(model.operatorCodes) - 1, **tensors))


def _add_buffer(model: Any, content: bytes) -> int:
    model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
    return len(model.buffers) - 1
