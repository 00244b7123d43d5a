"""Keras metrics for custom models. Each skips the frames that the Keras mask of `y_pred` excludes."""

from typing import Any

import keras
from keras import ops
from keras.src.backend.common import get_keras_mask

from keras_notes.layers.base import Tensor, register
from keras_notes.losses import collapse_best_path, unpack_targets

__all__ = ["OnsetF1", "OverallAccuracy", "RecognitionRate"]

TOLERANCE_FRAMES = 2


@register
class RecognitionRate(keras.metrics.Metric):
    """One minus the edit distance from the greedy decoding to the labels, per label. Its inputs are those of `CTC`.

    Example:
        >>> float(kn.metrics.RecognitionRate()(np.array([[1, 1]]), np.eye(3)[None, [1, 0, 2]]))
        0.5
    """

    def __init__(self, name: str = "recognition_rate", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._direction = "up"  # for callbacks that monitor it
        self.errors = self.add_variable((), "zeros", name="errors")
        self.labels = self.add_variable((), "zeros", name="labels")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels, frame_counts = unpack_targets(y_true, y_pred)
        decoded_classes = collapse_best_path(y_pred, get_keras_mask(y_pred), frame_counts)
        label_counts = ops.count_nonzero(labels, axis=1)
        error_counts = ops.take_along_axis(
            _compute_edit_distances(labels, decoded_classes), label_counts[:, None], axis=1
        )[:, 0]
        weight = 1.0 if sample_weight is None else ops.cast(sample_weight, self.dtype)
        self.errors.assign_add(ops.sum(weight * ops.cast(error_counts, self.dtype)))
        self.labels.assign_add(ops.sum(weight * ops.cast(label_counts, self.dtype)))

    def result(self) -> Tensor:
        return 1 - self.errors / ops.maximum(self.labels, 1)


@register
class OnsetF1(keras.metrics.Metric):
    """Onset F1 between two binary piano rolls, `(batch, frames, keys)`, with a tolerance of two frames.

    Example:
        >>> roll = np.eye(4)[None]
        >>> float(kn.metrics.OnsetF1()(roll, roll))
        1.0
    """

    def __init__(self, name: str = "onset_f1", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._direction = "up"
        self.matches = self.add_variable((), "zeros", name="matches")
        self.onsets = self.add_variable((), "zeros", name="onsets")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        mask = get_keras_mask(y_pred)
        y_true, y_pred = ops.cast(y_true, self.dtype), ops.cast(y_pred, self.dtype)
        if mask is not None:
            y_true, y_pred = (_multiply_leading_axes(roll, mask) for roll in (y_true, y_pred))
        padding = [(0, 0), (TOLERANCE_FRAMES, TOLERANCE_FRAMES), (0, 0)]
        references, estimates = ops.pad(y_true, padding), ops.pad(y_pred, padding)
        for shift in sorted(range(-TOLERANCE_FRAMES, TOLERANCE_FRAMES + 1), key=abs):  # each onset is matched only once
            matched_onsets = references * ops.roll(estimates, shift, axis=1)
            references, estimates = references - matched_onsets, estimates - ops.roll(matched_onsets, -shift, axis=1)
        match_counts = ops.sum(y_true, axis=(1, 2)) - ops.sum(references, axis=(1, 2))
        weight = 1.0 if sample_weight is None else ops.cast(sample_weight, self.dtype)
        self.matches.assign_add(ops.sum(weight * match_counts))
        self.onsets.assign_add(ops.sum(weight * ops.sum(y_true + y_pred, axis=(1, 2))))

    def result(self) -> Tensor:
        return 2 * self.matches / ops.maximum(self.onsets, 1)


@register
class OverallAccuracy(keras.metrics.Mean):
    """The fraction of frames that are within 50 cents or correctly unvoiced. Takes MIDI numbers, with 0 for unvoiced.

    Example:
        >>> float(kn.metrics.OverallAccuracy()(np.array([60.0, 0.0]), np.array([60.3, 62.0])))
        0.5
    """

    def __init__(self, name: str = "overall_accuracy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self._direction = "up"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        if (mask := get_keras_mask(y_pred)) is not None:
            mask = ops.cast(mask, self.dtype)
            sample_weight = mask if sample_weight is None else _multiply_leading_axes(mask, sample_weight)
        super().update_state(ops.cast(ops.abs(y_true - y_pred) <= 0.5, self.dtype), sample_weight)


def _multiply_leading_axes(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply `x` by `weights`, whose shape is a prefix of the shape of `x`."""
    weights = ops.cast(weights, x.dtype)
    return x * weights[(..., *[None] * (len(x.shape) - len(weights.shape)))]


def _compute_edit_distances(labels: Tensor, decoded: Tensor) -> Tensor:
    """Return the edit distance from the nonzero classes in `decoded` to each prefix of `labels`."""
    prefix_lengths = ops.arange(ops.shape(labels)[1] + 1, dtype="int32")
    differences = prefix_lengths[:, None] - prefix_lengths
    deletion_costs = ops.where(differences >= 0, differences, 1 << 20)

    def update_row(frame: Tensor, row: Tensor) -> Tensor:
        symbol = decoded[:, frame][:, None]
        substitution_costs = row[:, :-1] + ops.cast(ops.not_equal(labels, symbol), "int32")
        costs = ops.concatenate([row[:, :1] + 1, ops.minimum(row[:, 1:] + 1, substitution_costs)], axis=1)
        next_row = ops.where(symbol > 0, ops.min(costs[:, None] + deletion_costs, axis=-1), row)
        return ops.reshape(next_row, ops.shape(first_row))

    first_row = prefix_lengths + ops.zeros_like(decoded[:, :1])
    return ops.fori_loop(0, ops.shape(decoded)[1], update_row, first_row)
