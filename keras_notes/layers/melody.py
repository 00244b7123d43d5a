"""Selection of the melody from polyphonic features."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_notes.core.constants import BINS_PER_KEY, KEY_COUNT
from keras_notes.layers.base import Layer, Shape, Tensor, register
from keras_notes.layers.lstmp import LSTMP
from keras_notes.layers.streaming import delay_by_lags

OVERLAP_LAGS = (1, 2, 4, 7)
REGISTER_ENCODING = np.linspace(-2, 2, KEY_COUNT, dtype="float32")[:, None] ** np.array([1, 2], "float32")


@register
class LeadFollower(Layer):
    """Maps `(batch, frames, 88, features)` to pitch logits at three bins per key, and `scores` outputs per frame.

    A key's first three features are its bins' initial logits. An LSTMP attends to the strongest keys to track the
    melody's timbre and register, and raises the logits of similar keys. Output 0, voicing, rises with the top logit.

    Args:
        scores: The number of outputs per frame.
        units, projection_units: As for `LSTMP`.

    Example:
        >>> pitch, outputs = kn.layers.LeadFollower(2)(np.ones((1, 10, 88, 6), "float32"))
        >>> tuple(pitch.shape), tuple(outputs.shape)
        ((1, 10, 264), (1, 10, 2))
    """

    def __init__(self, scores: int, units: int = 48, projection_units: int = 24, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores = scores
        self.units = units
        self.projection_units = projection_units
        self.lstmp = LSTMP(units, projection_units, return_sequences=True, name="lstmp")
        self.hidden = keras.layers.Dense(units, "relu", name="hidden")

    def build(self, input_shape: Shape) -> None:
        feature_dim = input_shape[-1] + REGISTER_ENCODING.shape[1]
        summary_dim = 2 * feature_dim + len(OVERLAP_LAGS)
        self.lstmp.build((None, None, summary_dim))
        self.hidden.build((None, None, summary_dim + self.projection_units))
        initializer = keras.initializers.VarianceScaling(0.02)
        self.head = self.add_weight((self.units, self.scores + feature_dim), initializer, name="head")
        self.head_bias = self.add_weight((self.scores + feature_dim,), "zeros", name="head_bias")

    def call(self, features: Tensor) -> tuple[Tensor, Tensor]:
        bin_logits = features[:, :, :, :BINS_PER_KEY]
        register_features = 0 * bin_logits[:, :, :, :2] + ops.cast(REGISTER_ENCODING, bin_logits.dtype)
        key_features = ops.concatenate([ops.tanh(features / 4), register_features], axis=-1)
        attention = ops.softmax(ops.max(bin_logits, axis=-1))
        overlaps = [ops.sum(attention * x, -1, keepdims=True) for x in delay_by_lags(attention, OVERLAP_LAGS)]
        attention_pool = ops.matmul(attention[:, :, None, :], key_features)[:, :, 0]
        summary = ops.concatenate([2 * attention_pool, 2 * ops.max(key_features, axis=2), *overlaps], axis=-1)
        hidden = self.hidden(ops.concatenate([summary, self.lstmp(summary)], -1))
        head_outputs = ops.matmul(hidden, self.head) + self.head_bias
        logits = bin_logits + ops.matmul(key_features, head_outputs[:, :, self.scores :, None])
        logits = ops.reshape(logits, (ops.shape(logits)[0], -1, KEY_COUNT * BINS_PER_KEY))
        voicing = head_outputs[:, :, :1] + 0.5 * ops.max(logits, axis=-1, keepdims=True)
        return logits, ops.concatenate([voicing, head_outputs[:, :, 1 : self.scores]], axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        return (*input_shape[:2], KEY_COUNT * BINS_PER_KEY), (*input_shape[:2], self.scores)
