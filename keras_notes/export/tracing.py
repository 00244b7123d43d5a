"""Traces a model, with its states, trunks, recurrences and derived constants exposed as graph inputs and outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_notes.core.constants import KEY_COUNT, SAMPLE_RATE
from keras_notes.core.errors import ModelError
from keras_notes.export.builder import GraphBuilder
from keras_notes.export.keras_graph import run_with_decision
from keras_notes.export.precision import use_float32
from keras_notes.export.recurrence import Recurrence
from keras_notes.export.trunk import add_trunk
from keras_notes.export.trunk_weights import Trunk
from keras_notes.layers import HarmonicTrunk, LogSpectrum, LookAheadTrunk, PowerSpectrum, resampling
from keras_notes.layers.base import Shape, Tensor
from keras_notes.layers.streaming import StreamingState, delay_sequence, prepend_history
from keras_notes.runtime.graph import GraphSpec


@dataclass(frozen=True)
class StreamingModel:
    """An audio model as its graph runs it: optional resampling, then the network, then its decision layer."""

    model: keras.Model
    spec: GraphSpec
    resample: Callable[[Tensor], Tensor] = ops.convert_to_tensor

    @classmethod
    def from_model(cls, model: keras.Model, sample_rate: int | None) -> StreamingModel:
        if keras.backend.backend() != "tensorflow":
            raise ModelError(f"export needs TensorFlow, not {keras.backend.backend()}; set KERAS_BACKEND=tensorflow")
        spec = _get_graph_spec(model)
        if sample_rate is None or sample_rate == spec.sample_rate:
            return cls(model, spec)
        resample = resampling.Resample(int(sample_rate), spec.sample_rate, spec.hop)
        hop = spec.hop * resample.from_rate // spec.sample_rate
        latency = round(spec.latency + resampling.DELAY_SAMPLES / spec.sample_rate, 6)
        return cls(model, replace(spec, sample_rate=resample.from_rate, hop=hop, latency=latency), resample)

    def __call__(self, audio: Tensor) -> dict[str, Tensor]:
        return run_with_decision(self.model, self.resample(audio))

    def trace(self, tracer: GraphTracer) -> None:
        with _patch_keras_layers(self.model), use_float32(self.model):
            shapes = {"audio": (1, self.spec.hop if tracer.is_single_frame else None)}
            tracer.trace(self.model, lambda inputs: self(inputs["audio"]), shapes)


class GraphTracer(StreamingState):
    """A streaming state that supplies placeholders to the layers, and records what each placeholder represents.

    Args:
        is_single_frame: Whether recurrences stay in the trace, as one step.
        is_stateless: Whether each run starts from a zero state.
    """

    trunk_types: tuple[type, ...] = (HarmonicTrunk, LookAheadTrunk)  # replaced by hand-written nodes, unless subclassed

    def __init__(self, is_single_frame: bool = False, is_stateless: bool = False) -> None:
        super().__init__()
        self.is_single_frame = is_single_frame
        self.is_stateless = is_stateless
        self.graph = tf.Graph()
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.public_inputs: list[str] = []
        self.public_outputs: list[str] = []
        self.state_shapes: dict[str, Shape] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.has_trunk = False
        self._pending_writes: list[Callable[[GraphBuilder], None]] = []  # for the subgraphs excluded from the trace
        self._recurrence_by_id: dict[int, Recurrence] = {}

    def trace(self, model: keras.Layer, forward: Callable[[dict[str, Tensor]], Any], shapes: dict[str, Shape]) -> None:
        layers = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN))
        self._recurrence_by_id = {id(layer): Recurrence.from_layer(layer) for layer in layers if _is_streamable(layer)}
        weights = [(variable, variable.numpy()) for variable in model.variables]
        trunks = [layer for layer in model._flatten_layers() if type(layer) in self.trunk_types]
        call_overrides = [
            (layer, partial(self._run_trunk, layer, Trunk.from_layer(layer), layer.call)) for layer in trunks
        ]
        with _replace_attribute("call", call_overrides), self.graph.as_default(), self, keras.StatelessScope(weights):
            if "audio" in shapes:
                self.sensitivity = self._add_input("sensitivity", ())
            inputs = {name: self._add_input(name, shape) for name, shape in shapes.items()}
            for name, result in forward(inputs).items():
                self._add_output(name, result)
                self.public_outputs.append(name)
        self.public_inputs = [*shapes, *self.state_shapes, *(["sensitivity"] if "audio" in shapes else [])]

    def write_nodes(self, builder: GraphBuilder) -> None:
        """Add the ONNX nodes that compute the placeholders of the trunks and the recurrences."""
        for write_callback in self._pending_writes:
            write_callback(builder)

    def read_state(self, shape: Shape) -> Tensor:
        return self._add_input(self._add_state(shape), shape)

    def write_state(self, state: Tensor) -> None:
        self._add_output(f"new_{next(reversed(self.state_shapes))}", state)

    def run_recurrence(self, layer: Any, sequences: Tensor) -> Tensor:
        recurrence, batch = self._recurrence_by_id[id(layer)], sequences.shape[0]
        shape = recurrence.state_rows, batch, recurrence.units
        if self.is_single_frame:
            output, new_state = recurrence.run_step(sequences[:, 0], self.read_state(shape))
            self.write_state(new_state)
            return output[:, None]
        name = f"recurrence_{len(self._pending_writes)}"
        self._add_output(f"{name}_in", tf.transpose(sequences, (1, 0, 2)))
        state = None if self.is_stateless else self._add_state(shape)
        self._pending_writes.append(partial(recurrence.write_nodes, name=name, state=state, batch=batch))
        return tf.transpose(self._add_input(f"{name}_out", (None, batch, recurrence.projection.shape[1])), (1, 0, 2))

    def derive_constant(self, formula: Any, *operands: np.ndarray) -> Tensor:
        return formula(ops, *map(self._add_constant, operands))

    def _run_trunk(self, layer: Any, trunk: Trunk, original_call: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        spectrogram, *features = keras.tree.flatten(inputs)
        if spectrogram.shape[0] != 1 or not all(block.state_shape[0] for block in trunk.blocks):
            return original_call(inputs)
        name, frame_count = f"trunk_{len(self._pending_writes)}", 1 if self.is_single_frame else None
        tensors = [delay_sequence(spectrogram, layer.level_lag), *features] if features else [spectrogram]
        input_names = [f"{name}_in_{index}" for index in range(len(tensors))]
        for input_name, tensor in zip(input_names, tensors, strict=True):
            self._add_output(input_name, tensor)
        states = [self._add_state(block.state_shape) for block in trunk.blocks]

        def write_trunk(builder: GraphBuilder) -> None:
            shapes = [(1, frame_count, *tensor.shape[2:]) for tensor in tensors]
            *new_states, output = add_trunk(builder, trunk, input_names, shapes, states)
            for state, new_state in zip(states, new_states, strict=True):
                builder.name_tensor(new_state, f"new_{state}")
            builder.name_tensor(output, f"{name}_out")

        self._pending_writes.append(write_trunk)
        self.has_trunk = True
        return self._add_input(f"{name}_out", (1, frame_count, KEY_COUNT, trunk.units))

    def _add_constant(self, value: np.ndarray) -> Tensor:
        """Return a placeholder for `value`, so that the converter neither folds nor quantises it."""
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value.astype(np.float32)
        return self._add_input(name, value.shape)

    def _add_input(self, name: str, shape: Shape) -> Tensor:
        with self.graph.name_scope(None):
            self.inputs[name] = tf.compat.v1.placeholder(tf.float32, shape, name)
        return self.inputs[name]

    def _add_output(self, name: str, tensor: Tensor) -> None:
        with self.graph.name_scope(None):
            self.outputs[name] = tf.identity(tensor, name)

    def _add_state(self, shape: Shape) -> str:
        name = f"state_{len(self.state_shapes)}"
        self.state_shapes[name] = shape
        return name


def _get_graph_spec(model: keras.Model) -> GraphSpec:
    """Return the `graph_spec` of a zoo model, or a spec derived from the front end of any other model."""
    if hasattr(model, "graph_spec"):
        return model.graph_spec
    for layer in model._flatten_layers():
        if isinstance(layer, LogSpectrum | PowerSpectrum):
            return GraphSpec(layer.sample_rate, layer.hop, latency=0.0)
    raise ModelError(f"{model.name} has no LogSpectrum layer; expected a model of samples at {SAMPLE_RATE} Hz")


def _is_streamable(layer: keras.layers.RNN) -> bool:
    is_causal = layer.return_sequences and not (layer.go_backwards or layer.return_state)
    return is_causal and type(layer).__name__ in ("LSTMP", "LSTM", "GRU")


def _patch_keras_layers(model: keras.Model) -> AbstractContextManager[None]:
    """Temporarily patch Keras's causal `Conv1D`, `LSTM` and `GRU` layers in `model` to use the streaming state."""

    def run_convolution(layer: keras.layers.Conv1D, inputs: Tensor) -> Tensor:
        inputs_with_history = prepend_history(inputs, layer.dilation_rate[0] * (layer.kernel_size[0] - 1))
        outputs = ops.conv(inputs_with_history, layer.kernel, layer.strides, "valid", dilation_rate=layer.dilation_rate)
        return layer.activation(outputs + layer.bias if layer.use_bias else outputs)

    def run_recurrence(layer: keras.layers.RNN, sequences: Tensor, **options: Any) -> Tensor:
        return (StreamingState.get_current() or StreamingState()).run_recurrence(layer, sequences)

    call_overrides = []
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Conv1D) and layer.padding == "causal" and layer.kernel_size[0] > 1:
            call_overrides.append((layer, partial(run_convolution, layer)))
        elif isinstance(layer, keras.layers.LSTM | keras.layers.GRU) and _is_streamable(layer):
            call_overrides.append((layer, partial(run_recurrence, layer)))
    return _replace_attribute("call", call_overrides)


@contextmanager
def _replace_attribute(name: str, layer_values: Sequence[tuple[keras.Layer, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, value in layer_values:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)
        yield
