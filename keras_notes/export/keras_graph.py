"""A Keras model as a streaming graph, with its current weights."""

from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_notes.export.dynamic_shapes import trace_predict_function
from keras_notes.export.precision import use_float32
from keras_notes.layers.base import Tensor
from keras_notes.layers.streaming import StreamingState
from keras_notes.runtime.graph import Frames, GraphSpec


def run_with_decision(model: keras.Model, audio: Tensor) -> dict[str, Tensor]:
    """Return the float32 outputs of `model` by name, after its decision layer if it has one."""
    with use_float32(model):
        outputs = model(audio)
        if hasattr(model, "apply_decision"):
            return model.apply_decision(outputs)
    if isinstance(outputs, list | tuple):
        return {f"output_{index}": output for index, output in enumerate(outputs)}
    return outputs if isinstance(outputs, dict) else {"output": outputs}


class _StreamingStep(keras.Model):
    """One streaming step, wrapped as a model so that Keras compiles it for its backend."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="step", dtype="float32")  # a mixed global policy would cast the audio and states
        self.model = model
        self.built = True

    def call(self, inputs: tuple[Tensor, ...]) -> Any:
        audio, sensitivity, *states = inputs
        with StreamingState(states or None, sensitivity) as streaming_state:
            return run_with_decision(self.model, audio), tuple(streaming_state.new_states)


class KerasGraph:
    is_thread_safe = False

    def __init__(self, model: keras.Model, spec: GraphSpec) -> None:
        self.spec = spec
        self._model = model

    @cached_property
    def _step_model(self) -> _StreamingStep:
        return _StreamingStep(self._model)

    @cached_property
    def _initial_state(self) -> tuple[np.ndarray, ...]:
        _, states = self._step_model((np.zeros((1, self.spec.hop), np.float32), np.zeros(1, np.float32)))
        trace_predict_function(self._step_model, (1, None), (1,), *(state.shape for state in states))
        return tuple(np.zeros(state.shape, np.float32) for state in states)

    def run(self, samples: np.ndarray, state: Any, sensitivity: float) -> tuple[Frames, Any]:
        inputs = samples[None], np.array([sensitivity], np.float32), *(state or self._initial_state)
        frames, state = self._step_model.predict_on_batch(inputs)
        return {name: batch[0] for name, batch in frames.items()}, state
