"""The state of causal layers, so that one model serves for training, streaming and export.

By default a layer's history is zeros. Inside `with StreamingState(states):` the layers continue from `states`, and
append their updated states to `new_states`.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
from keras import ops

from keras_notes.core.constants import DEFAULT_SENSITIVITY
from keras_notes.layers.base import Shape, Tensor

MAX_POOL_FRAMES = 32

_current_state: ContextVar[StreamingState | None] = ContextVar("streaming_state", default=None)


class StreamingState:
    """Supplies `states` to the layers in call order, or zeros if `states` is None. The batch size must be 1."""

    def __init__(self, states: Sequence[Tensor] | None = None, sensitivity: Tensor = DEFAULT_SENSITIVITY) -> None:
        self.states = states
        self.sensitivity = sensitivity  # for the decision layers
        self.new_states: list[Tensor] = []
        self.histories: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # a reference keeps each id unique

    def __enter__(self) -> Self:
        self._token = _current_state.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current_state.reset(self._token)

    @staticmethod
    def get_current() -> StreamingState | None:
        return _current_state.get()

    def read_state(self, shape: Shape) -> Tensor:
        """Return the next state. The layer must call `write_state` before it reads another."""
        return ops.zeros(shape) if self.states is None else self.states[len(self.new_states)]

    def write_state(self, state: Tensor) -> None:
        self.new_states.append(state)

    def run_recurrence(self, layer: Any, sequences: Tensor) -> Tensor:
        """Run an `LSTMP` layer from its stored state: the cell's output concatenated with the cell state."""
        output_size, units = layer.cell.state_size
        state = self.read_state((sequences.shape[0], output_size + units))
        _, outputs, states = layer.inner_loop(sequences, [state[:, :output_size], state[:, output_size:]], None)
        self.write_state(ops.concatenate(states, axis=1))
        return outputs

    def derive_constant(self, formula: Any, *operands: np.ndarray) -> Tensor:
        return formula(np, *operands)

    def apply_analysis_kernel(self, frames: Tensor, formula: Any, *operands: np.ndarray) -> Tensor:
        return ops.matmul(frames, self.derive_constant(formula, *operands))


def derive_constant(formula: Any, *operands: np.ndarray) -> Tensor:
    """Return `formula(array_library, *operands)` in float32: a large constant that export stores as its operands."""
    state = _current_state.get() or StreamingState()
    return state.derive_constant(formula, *(operand.astype(np.float32) for operand in operands))


def apply_analysis_kernel(frames: Tensor, formula: Any, *operands: np.ndarray) -> Tensor:
    """Multiply `frames` of samples by a derived constant whose columns are narrowband, which export can compress."""
    state = _current_state.get() or StreamingState()
    return state.apply_analysis_kernel(frames, formula, *(operand.astype(np.float32) for operand in operands))


def prepend_history(x: Tensor, steps: int) -> Tensor:
    """Prepend the previous `steps` time steps to `x` on axis 1 (zeros if there is no streaming state)."""
    state = StreamingState.get_current()
    if state is None:
        return ops.pad(x, [(0, 0), (steps, 0)] + [(0, 0)] * (len(x.shape) - 2))
    if (id(x), steps) not in state.histories:  # layers with the same history can share later operations
        input_with_history = ops.concatenate([state.read_state((x.shape[0], steps, *x.shape[2:])), x], axis=1)
        state.write_state(input_with_history[:, -steps:])
        state.histories[id(x), steps] = x, input_with_history
    return state.histories[id(x), steps][1]


def compute_moving_max(x: Tensor, frames: int) -> Tensor:
    """Return the maximum of `x` over a causal window of `frames` on axis 1."""
    padded = prepend_history(x, frames - 1)
    return ops.max(padded, axis=1, keepdims=True) if x.shape[1] == 1 else _pool_max(padded, frames)


def compute_moving_min(x: Tensor, frames: int) -> Tensor:
    padded = prepend_history(x, frames - 1)
    return ops.min(padded, axis=1, keepdims=True) if x.shape[1] == 1 else -_pool_max(-padded, frames)


def _pool_max(x: Tensor, frames: int) -> Tensor:
    """Return the maximum of each window of `frames` along axis 1, without padding."""
    if StreamingState.get_current() is None or x.shape[2] == 1:
        return ops.max_pool(x, frames, strides=1)
    # As one channel of an image, `x` needs no transpose in ONNX Runtime, which also vectorises small 2D windows.
    image = x[..., None]
    for start in range(1, frames, MAX_POOL_FRAMES - 1):
        image = ops.max_pool(image, (min(frames - start + 1, MAX_POOL_FRAMES), 1), strides=1)
    return ops.squeeze(image, -1)


def compute_moving_mean(x: Tensor, frames: int) -> Tensor:
    padded = prepend_history(x, frames - 1)
    return ops.mean(padded, axis=1, keepdims=True) if x.shape[1] == 1 else ops.average_pool(padded, frames, strides=1)


def count_frames_since(events: Tensor, limit: int, invert: bool = False) -> Tensor:
    """Return the number of frames since `events` was last 1 (or 0, if `invert`), up to `limit`."""
    # The state is one frame, and is 0 after an empty history: the count if `invert`, and otherwise `limit` minus it.
    state = StreamingState.get_current()
    previous_counter = state.read_state((1, 1, events.shape[2])) if state else 0 * events[:, :1]
    if events.shape[1] == 1:
        counter = (
            events * ops.minimum(previous_counter + 1, limit)
            if invert
            else ops.maximum(limit * events, previous_counter - 1)
        )
    else:
        frame_numbers = ops.cumsum(0 * events[:, :, :1] + 1, axis=1)
        previous_counter, events = (limit - previous_counter, 1 - events) if invert else (previous_counter, events)
        expiry_frames = ops.concatenate([previous_counter, events * (frame_numbers + limit)], axis=1)
        padded = ops.pad(expiry_frames, [(0, 0), (max(limit - 2, 0), 0), (0, 0)])
        remaining_frames = ops.relu(_pool_max(padded, max(limit, 2)) - frame_numbers)
        counter = limit - remaining_frames if invert else remaining_frames
    if state:
        state.write_state(counter if events.shape[1] == 1 else counter[:, -1:])
    return counter if invert else limit - counter


def move_channels_first(x: Tensor) -> Tensor:
    """Move the last axis of `x` to the front, by a 2D transpose, which is fast in ONNX Runtime."""
    matrix = ops.transpose(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(matrix, (x.shape[-1], *ops.shape(x)[:-1]))


def delay_sequence(x: Tensor, steps: int) -> Tensor:
    return delay_by_lags(x, [steps])[0]


def delay_by_lags(x: Tensor, lags: Sequence[int]) -> list[Tensor]:
    """Return `x` delayed along axis 1 by each of `lags`."""
    max_lag = max(lags)
    input_with_history = prepend_history(x, max_lag)
    return [input_with_history[:, max_lag - lag : -lag] if lag else x for lag in lags]
