"""Converts recurrent layers to ONNX's built-in LSTM and GRU, which run several times as fast as a loop.

For an LSTMP the conversion is exact. As 1 - sigmoid(x) is sigmoid(-x), the forget gate takes the input gate's weights,
negated. As r is m times the projection, the projection moves into the recurrent weights, and the state holds m and c.
"""

from dataclasses import dataclass

import keras
import numpy as np
import onnx
from keras import ops
from onnx.helper import make_graph, make_tensor_value_info

from keras_notes.core.errors import ModelError
from keras_notes.export.builder import GraphBuilder
from keras_notes.layers import LSTMP
from keras_notes.layers.base import Tensor

MIN_SCAN_BATCH = 32  # ONNX Runtime's LSTM applies its activations row by row, so a `Scan` is faster on many rows


@dataclass(frozen=True)
class Recurrence:
    """RNN weights in ONNX's gate order: input, output, forget, candidate (LSTM); update, reset, candidate (GRU)."""

    operation: str  # "LSTM" or "GRU"
    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    biases: np.ndarray  # a row for each of the two kernels
    projection: np.ndarray
    is_linear: bool = False  # whether an LSTM omits the tanh on its cell state
    is_coupled: bool = False  # whether its forget gate is one minus its input gate

    @property
    def units(self) -> int:
        return len(self.projection)

    @property
    def state_rows(self) -> int:
        return 2 if self.operation == "LSTM" else 1

    @classmethod
    def from_layer(cls, layer: keras.layers.RNN) -> Recurrence:
        cell = layer.cell
        kernel, recurrent_kernel, *extra_weights = cell.get_weights()
        bias = extra_weights[0] if extra_weights else np.zeros(kernel.shape[1], np.float32)
        biases = bias if bias.ndim == 2 else np.stack([bias, 0 * bias])
        projection = extra_weights[1] if len(extra_weights) > 1 else np.eye(cell.units, dtype=np.float32)
        is_lstmp = isinstance(layer, LSTMP)
        activations = keras.activations.tanh, keras.activations.sigmoid
        is_standard = is_lstmp or (cell.activation, cell.recurrent_activation) == activations
        if not (is_standard and getattr(cell, "reset_after", True)):
            raise ModelError(f"Layer {layer.name} can't be exported: expected default activations and reset_after=True")
        if isinstance(layer, keras.layers.GRU):
            return cls("GRU", kernel, recurrent_kernel, biases, projection)

        def reorder_gates(weights: np.ndarray) -> np.ndarray:
            gate_weights = np.split(weights, weights.shape[-1] // cell.units, -1)
            gates = dict(zip("iocf" if is_lstmp else "ifco", gate_weights, strict=False))
            return np.concatenate([gates["i"], gates["o"], gates.get("f", -gates["i"]), gates["c"]], axis=-1)

        kernel, recurrent_kernel, biases = map(reorder_gates, (kernel, projection @ recurrent_kernel, biases))
        return cls("LSTM", kernel, recurrent_kernel, biases, projection, is_lstmp, is_lstmp and cell.coupled)

    def run_step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and new state for one frame, in basic operations. `state` has ONNX's layout."""
        units = self.units
        if self.operation == "GRU":
            x_term = ops.matmul(x, self.kernel) + self.biases[0]
            h_term = ops.matmul(state[0], self.recurrent_kernel) + self.biases[1]
            update, reset = ops.split(ops.sigmoid((x_term + h_term)[:, : 2 * units]), 2, axis=-1)
            h = update * state[0] + (1 - update) * ops.tanh(x_term[:, 2 * units :] + reset * h_term[:, 2 * units :])
            return h, h[None]
        inputs = ops.concatenate([x, state[0]], -1)
        i, o, f, candidate = (ops.matmul(inputs, kernel) + bias for kernel, bias in self._split_gates())
        if self.is_coupled:
            c = state[1] + ops.sigmoid(i) * (ops.tanh(candidate) - state[1])
        else:
            c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(candidate)
        m = ops.sigmoid(o) * (c if self.is_linear else ops.tanh(c))
        return ops.matmul(m, self.projection), ops.stack([m, c])

    def write_nodes(self, builder: GraphBuilder, name: str, state: str | None, batch: int | None) -> None:
        """Add the nodes that map `{name}_in` to `{name}_out`, both `(frames, batch, features)`."""
        old_state = builder.add_multi_output_node("Split", self.state_rows, state, axis=0) if state else []
        if state and self.is_coupled and batch and batch >= MIN_SCAN_BATCH:
            sequence, new_state = self._add_scan(builder, name, old_state, batch)
        else:
            # Without explicit alpha and beta, the Affine activation silently outputs zero.
            affine_attributes = {
                "activations": ["Sigmoid", "Tanh", "Affine"],
                "activation_alpha": [1.0],
                "activation_beta": [0.0],
            }
            node_attributes: dict = (
                {"linear_before_reset": 1} if self.operation == "GRU" else affine_attributes if self.is_linear else {}
            )
            weights = self.kernel.T[None], self.recurrent_kernel.T[None], self.biases.reshape(1, -1)
            sequence, *new_state = builder.add_multi_output_node(
                self.operation,
                1 + len(old_state),
                f"{name}_in",
                *weights,
                "",
                *old_state,
                hidden_size=self.units,
                **node_attributes,
            )
            sequence = builder.add_node("Squeeze", sequence, [1])
        builder.name_tensor(builder.add_node("MatMul", sequence, self.projection), f"{name}_out")
        if state:
            builder.name_tensor(builder.add_concat(new_state, axis=0), f"new_{state}")

    def _add_scan(self, builder: GraphBuilder, name: str, old_state: list[str], batch: int) -> tuple[str, list[str]]:
        """Add a coupled LSTMP as a `Scan`, and return its sequence of m, and its last m and c."""
        step_builder = GraphBuilder(f"{name}_step")
        old_m, old_c, x = input_names = [f"{name}_{suffix}" for suffix in ("old_m", "old_c", "x")]
        inputs, gates = step_builder.add_concat([x, old_m], axis=1), self._split_gates()

        def add_gate(activation: str, kernel: np.ndarray, bias: np.ndarray) -> str:
            biases = step_builder.add_node("Expand", bias, [batch, 1])  # at load time; `Gemm` broadcasts row by row
            return step_builder.add_node(activation, step_builder.add_node("Gemm", inputs, kernel, biases))

        i, o, candidate = add_gate("Sigmoid", *gates[0]), add_gate("Sigmoid", *gates[1]), add_gate("Tanh", *gates[3])
        c = step_builder.add_node(
            "Add", old_c, step_builder.add_node("Mul", i, step_builder.add_node("Sub", candidate, old_c))
        )
        m = step_builder.add_node("Mul", o, c)
        output_names = [m, c, step_builder.add_node("Identity", m)]

        def declare_tensor(tensor: str) -> onnx.ValueInfoProto:
            width = len(self.kernel) if tensor == x else self.units
            return make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, (batch, width))

        body_inputs, body_outputs = (list(map(declare_tensor, names)) for names in (input_names, output_names))
        body = make_graph(step_builder.nodes, f"{name}_step", body_inputs, body_outputs, step_builder.constants)
        state_rows = [builder.add_reshape(row, batch, self.units) for row in old_state]
        *state_rows, sequence = builder.add_multi_output_node(
            "Scan", 3, *state_rows, f"{name}_in", body=body, num_scan_inputs=1
        )
        return sequence, [builder.add_reshape(row, 1, batch, self.units) for row in state_rows]

    def _split_gates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each LSTM gate's kernel over `[x, m]`, and its bias. Splitting a joint product would be slower."""
        kernels, biases = np.split(np.r_[self.kernel, self.recurrent_kernel], 4, -1), np.split(self.biases.sum(0), 4)
        return list(zip(kernels, biases, strict=True))
