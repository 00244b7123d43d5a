"""The LSTM with a projection of Jia, Wu, Xu, Ke and Su (2017), equation 13."""

import inspect
from typing import Any

import keras
from keras import constraints, ops, regularizers
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

from keras_notes.core.errors import ModelError
from keras_notes.layers.base import Layer, Shape, Tensor, get_constructor_arguments, register
from keras_notes.layers.streaming import StreamingState


@register
class LSTMPCell(Layer, DropoutRNNCell):
    """One step of an LSTM whose forget gate is one minus its input gate, and whose cell output is linear.

    The states are `[r, c]`: the output and the cell state. The kernels hold the input gate, output gate and candidate.

    Args:
        units: The number of memory cells.
        projection_units: The size of the output. With None nothing is projected, which is the paper's LSTM.
        coupled: If False, the forget gate has separate weights, which come last in the kernels.
        kernel_initializer, recurrent_initializer, bias_initializer: As for `keras.layers.LSTMCell`.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: As for `keras.layers.LSTMCell`.
        kernel_constraint, recurrent_constraint, bias_constraint: As for `keras.layers.LSTMCell`.
        projection_initializer, projection_regularizer, projection_constraint: As above, for the projection matrix.
        dropout, recurrent_dropout: The fractions of the inputs and of `r` to drop in training, the same at each step.
        seed: The random seed for dropout.

    Example:
        >>> tuple(keras.layers.RNN(kn.layers.LSTMPCell(8, 3))(np.ones((1, 5, 4), "float32")).shape)
        (1, 3)
    """

    def __init__(
        self,
        units: int,
        projection_units: int | None = None,
        coupled: bool = True,
        *,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        projection_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        projection_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        projection_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if units <= 0 or (projection_units is not None and projection_units <= 0):
            raise ModelError(f"Expected positive sizes. Received: units={units}, projection_units={projection_units}")
        if not (0 <= dropout < 1 and 0 <= recurrent_dropout < 1):
            raise ModelError(f"Expected dropout rates in [0, 1). Received: {dropout=}, {recurrent_dropout=}")
        super().__init__(**kwargs)
        self.units = units
        self.projection_units = projection_units
        self.coupled = coupled
        self.kernel_initializer = _deserialize_initializer(kernel_initializer)
        self.recurrent_initializer = _deserialize_initializer(recurrent_initializer)
        self.bias_initializer = _deserialize_initializer(bias_initializer)
        self.projection_initializer = _deserialize_initializer(projection_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.projection_regularizer = regularizers.get(projection_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.recurrent_constraint = constraints.get(recurrent_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.projection_constraint = constraints.get(projection_constraint)
        self.dropout = dropout
        self.recurrent_dropout = recurrent_dropout
        self.seed = seed
        if dropout or recurrent_dropout:  # a generator is a variable, and consumes a value of the global seed sequence
            self.seed_generator = keras.random.SeedGenerator(seed)
        self.output_size = projection_units or units
        self.state_size = [self.output_size, units]

    def build(self, input_shape: Shape) -> None:
        def add_weight(name: str, shape: Shape, prefix: str) -> keras.Variable:
            options = {key: getattr(self, f"{prefix}_{key}") for key in ("initializer", "regularizer", "constraint")}
            return self.add_weight(shape=shape, name=name, **options)

        gate_dim = (3 if self.coupled else 4) * self.units
        self.kernel = add_weight("kernel", (input_shape[-1], gate_dim), "kernel")
        self.recurrent_kernel = add_weight("recurrent_kernel", (self.output_size, gate_dim), "recurrent")
        self.bias = add_weight("bias", (gate_dim,), "bias")
        if self.projection_units:
            self.projection = add_weight("projection", (self.units, self.output_size), "projection")

    def call(self, inputs: Tensor, states: list[Tensor], training: bool = False) -> tuple[Tensor, list[Tensor]]:
        if training and self.dropout:
            inputs = inputs * self.get_dropout_mask(inputs)
        return self.run_step(self.project_inputs(inputs), states, training)

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(super().get_config())

    def project_inputs(self, x: Tensor) -> Tensor:
        """Return the term of the gate pre-activations that depends only on the input `x`."""
        return ops.matmul(x, self.kernel) + self.bias

    def run_step(self, gate_inputs: Tensor, states: list[Tensor], training: bool) -> tuple[Tensor, list[Tensor]]:
        r, c = states
        if training and self.recurrent_dropout:
            r = r * self.get_recurrent_dropout_mask(r)
        gates = gate_inputs + ops.matmul(r, self.recurrent_kernel)
        i, o, candidate, *f = ops.split(gates, 3 if self.coupled else 4, axis=-1)
        if self.coupled:
            c = c + ops.sigmoid(i) * (ops.tanh(candidate) - c)  # the forget gate is 1 - sigmoid(i)
        else:
            c = ops.sigmoid(f[0]) * c + ops.sigmoid(i) * ops.tanh(candidate)
        m = ops.sigmoid(o) * c
        r = ops.matmul(m, self.projection) if self.projection_units else m
        return r, [r, c]


def _deserialize_initializer(identifier: Any) -> Any:
    """Deserialise `identifier` unless it is a string, which `add_weight` resolves so that seeds follow weight order."""
    return identifier if isinstance(identifier, str) else keras.initializers.get(identifier)


class _PreprojectedCell(LSTMPCell):
    """The cell of `LSTMP`, whose inputs have already been through `project_inputs`."""

    def call(self, inputs: Tensor, states: list[Tensor], training: bool = False) -> tuple[Tensor, list[Tensor]]:
        return self.run_step(inputs, states, training)


@register
class LSTMP(keras.layers.RNN):
    """Runs `LSTMPCell` over a sequence, faster than `keras.layers.RNN(cell)`.

    Args:
        units, projection_units, coupled: As for `LSTMPCell`.
        **kwargs: The dropout rates, `seed`, initializers, regularizers and constraints of `LSTMPCell`, and the options
            of `keras.layers.RNN`.

    Example:
        >>> tuple(kn.layers.LSTMP(8, 3, return_sequences=True)(np.ones((1, 5, 4), "float32")).shape)
        (1, 5, 3)
    """

    def __init__(self, units: int, projection_units: int | None = None, coupled: bool = True, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in inspect.signature(LSTMPCell).parameters.keys() & kwargs}
        options |= {"dtype": kwargs.get("dtype"), "trainable": kwargs.get("trainable", True)}
        cell = _PreprojectedCell(units, projection_units, coupled, name="lstmp_cell", **options)
        super().__init__(cell, **kwargs)
        self.supports_masking = True
        self.input_spec = keras.InputSpec(ndim=3)

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Tensor = None, training: bool = False) -> Any:
        streaming_state = StreamingState.get_current()
        if streaming_state is None:
            return super().call(sequences, initial_state, mask, training)
        if self.go_backwards or self.return_state or not self.return_sequences:
            raise ModelError(f"Streaming {self.name} needs return_sequences=True, and no go_backwards or return_state")
        return streaming_state.run_recurrence(self, sequences)

    def inner_loop(self, sequences: Tensor, initial_state: Any, mask: Tensor, training: bool = False) -> Any:
        if training and self.cell.dropout:
            sequences = sequences * self.cell.get_dropout_mask(sequences[:, 0])[:, None]
        # One large matrix product before the loop replaces a small one in each step.
        gate_inputs = self.cell.project_inputs(sequences)
        return super().inner_loop(gate_inputs, initial_state, keras.tree.flatten(mask)[0], training)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["cell"]
        return config | keras.saving.serialize_keras_object(get_constructor_arguments(self.cell))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LSTMP:
        return cls(**config)


@register
class KeyLSTMP(Layer):
    """Runs an `LSTMP` on each key of `(batch, frames, keys, channels)`, with shared weights.

    Args:
        units, projection_units: As for `LSTMPCell`.

    Example:
        >>> tuple(kn.layers.KeyLSTMP(8, 3)(np.ones((1, 5, 88, 4), "float32")).shape)
        (1, 5, 88, 3)
    """

    def __init__(self, units: int, projection_units: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.projection_units = projection_units
        self.lstmp = LSTMP(units, projection_units, return_sequences=True, name="shared")
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.lstmp.build((None, None, input_shape[-1]))

    def call(self, x: Tensor, mask: Tensor = None) -> Tensor:
        batch, _, keys, channels = ops.shape(x)
        # Reshape in time-major order, which the recurrence uses, so that the transposes cancel.
        sequences = ops.swapaxes(ops.reshape(ops.swapaxes(x, 0, 1), (-1, batch * keys, channels)), 0, 1)
        if mask is not None:  # by frame, or by frame and key
            mask = ops.broadcast_to(mask if len(mask.shape) == 3 else mask[:, :, None], ops.shape(x)[:3])
            mask = ops.reshape(ops.swapaxes(mask, 1, 2), (batch * keys, -1))
        outputs = ops.swapaxes(self.lstmp(sequences, mask=mask), 0, 1)
        return ops.swapaxes(ops.reshape(outputs, (-1, batch, keys, self.lstmp.cell.output_size)), 0, 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], self.lstmp.cell.output_size
