"""Bidirectional LSTMP layers that predict each performed note's notation, such as its value, voice and key."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_notes.analysis import features
from keras_notes.analysis.features import OUTPUT_SIZES
from keras_notes.analysis.periodicity import PERIODICITY_SHAPE
from keras_notes.core.config import ModelConfig
from keras_notes.core.files import StrPath
from keras_notes.core.metre import METRE_CLASSES
from keras_notes.layers.base import Tensor, register
from keras_notes.models.components import build_multiscale_lstmp

LOSS_WEIGHTS = {"step": 1.5, "value": 0.8, "staff": 2.5, "voice": 0.3, "key": 0.5}  # the default is 1
MIN_GATE_BIAS = -4.0  # at initialisation; gives a cell a time constant of about 50 notes


@register
class NotationModel(keras.Model):
    """Maps a batch of passages to each note's log probabilities for each of `OUTPUT_SIZES`.

    The inputs are "features" and "context" from `analysis.features`, and "periodicity" from `analysis.periodicity`.
    A model without `periodicity_units` uses only "features".
    Labels are class indices under the same keys, with -1 for a missing label.
    """

    def __init__(self, config: ModelConfig, **kwargs: Any) -> None:
        super().__init__(**{"name": config.name, **kwargs})
        self.config = config
        self.network = _build_network(**config.architecture)
        self.accuracies = [keras.metrics.Mean(name=name) for name in OUTPUT_SIZES]
        self.built = True

    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.network({name: inputs[name] for name in self.network.input})

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        def compute_cross_entropy(name: str) -> Tensor:
            log_probabilities = ops.take_along_axis(y_pred[name], ops.maximum(y[name], 0)[:, :, None], axis=-1)[:, :, 0]
            return -ops.mean(ops.where(y[name] >= 0, log_probabilities, 0.0))

        return sum(LOSS_WEIGHTS.get(name, 1) * compute_cross_entropy(name) for name in OUTPUT_SIZES)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        for name, accuracy in zip(OUTPUT_SIZES, self.accuracies, strict=True):
            accuracy.update_state(ops.equal(ops.argmax(y_pred[name], -1), y[name]), ops.cast(y[name] >= 0, "float32"))
        return self.get_metrics_result()

    def export(self, filepath: StrPath, *args: Any, **kwargs: Any) -> None:
        from keras_notes.export.onnx_graph import export_notation

        export_notation(self, filepath)


def _build_network(
    channels: int, units: int, projection_units: int, depth: int, periodicity_units: int = 0
) -> keras.Model:
    inputs = {"features": keras.Input((None, features.FEATURE_COUNT), name="features")}
    x = layers.Dense(channels, name="input")(inputs["features"])
    if periodicity_units:
        inputs["context"] = keras.Input((None, features.CONTEXT_FEATURE_COUNT), name="context")
        inputs["periodicity"] = keras.Input(PERIODICITY_SHAPE, name="periodicity")
        x += layers.Dense(channels, use_bias=False, kernel_initializer="zeros", name="context_input")(inputs["context"])
    x = ops.relu(x)
    for index in range(depth):
        forward_layer = build_multiscale_lstmp(units, projection_units, channels, MIN_GATE_BIAS, f"on_{index}")
        backward_layer = build_multiscale_lstmp(units, projection_units, channels, MIN_GATE_BIAS, f"back_{index}")
        x_norm = layers.LayerNormalization(name=f"norm_{index}")(x)
        lstm_output = ops.concatenate(
            [forward_layer(x_norm), ops.flip(backward_layer(ops.flip(x_norm, 1)), 1)], axis=-1
        )
        global_context = layers.Dense(channels, name=f"whole_{index}")(ops.mean(lstm_output, axis=1, keepdims=True))
        hidden = layers.Dense(channels, name=f"hidden_{index}")(ops.concatenate([lstm_output, x_norm], axis=-1))
        x += layers.Dense(channels, name=f"out_{index}")(ops.relu(hidden + global_context))
    logits = layers.Dense(sum(OUTPUT_SIZES.values()), name="head")(x)
    head_logits = ops.split(logits, np.cumsum(list(OUTPUT_SIZES.values()))[:-1].tolist(), axis=-1)
    if periodicity_units:
        head_logits[0] += _compute_reading_logits(inputs["periodicity"], x, periodicity_units)
    return keras.Model(inputs, dict(zip(OUTPUT_SIZES, map(ops.log_softmax, head_logits), strict=True)), name="network")


def _compute_reading_logits(periodicity: Tensor, note_states: Tensor, units: int) -> Tensor:
    """Return (batch, 1, reading) logits from an MLP that all beat periods share, given the mean of `note_states`."""
    passage_state = layers.LayerNormalization(name="passage_norm")(ops.mean(note_states, axis=1, keepdims=True))
    x = layers.Dense(units, name="periodicity_input")(periodicity)
    x += layers.Dense(units, use_bias=False, kernel_initializer="zeros", name="passage_input")(passage_state)
    x = layers.Dense(units, "relu", name="periodicity_hidden")(ops.relu(x))
    logits = layers.Dense(len(METRE_CLASSES), name="periodicity_head")(x)
    return ops.reshape(ops.swapaxes(logits, 1, 2), (-1, 1, OUTPUT_SIZES["reading"]))
