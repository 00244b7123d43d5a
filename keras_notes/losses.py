"""The CTC loss for custom models, and its decoding."""

from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.backend.common import get_keras_mask

from keras_notes.core.errors import OptionError
from keras_notes.layers.base import Tensor, register

__all__ = ["CTC"]

MASKED_LOGIT = -1e4  # gives a probability of 0, and is finite in float16


@register
class CTC(keras.losses.Loss):
    """Connectionist temporal classification with per-clip frame counts. Class 0 is the blank.

    `y_pred` holds logits, `(batch, frames, classes)`. `y_true` is `(batch, labels)`, padded with zeros at the end.
    If clips differ in length, build `y_true` with `CTC.targets`. Masked frames of `y_pred` are skipped.
    On TensorFlow it can't run under XLA, so on a GPU compile with `jit_compile=False`.

    Example:
        >>> logits = 20 * np.eye(3, dtype="float32")[None, [1, 0, 2]]
        >>> float(kn.losses.CTC()(np.array([[1, 2]]), logits)) < 0.01
        True
    """

    def __init__(self, name: str = "ctc", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)

    @staticmethod
    def targets(labels: Tensor, frame_counts: Tensor) -> Tensor:
        """Return `labels` with the negated `frame_counts` as a last column, as Keras passes `y_true` as one tensor."""
        return ops.concatenate([ops.cast(labels, "int32"), -ops.cast(frame_counts, "int32")[:, None]], axis=1)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        if (mask := get_keras_mask(y_pred)) is not None:  # Keras would multiply the per-clip losses by this mask
            y_pred = skip_masked_frames(y_pred, mask, unpack_targets(y_true, y_pred)[1])
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return compute_ctc_loss(y_true, y_pred)


def decode_ctc(logits: Tensor, frame_counts: Tensor = None) -> list[list[int]]:
    """Return each clip's labels by greedy CTC decoding: the most probable classes, without repeats and blanks.

    Args:
        logits: `(batch, frames, classes)`, with class 0 as the blank. Frames that its Keras mask excludes are skipped.
        frame_counts: The number of frames in each clip, without padding. By default all frames count.

    Example:
        >>> logits = np.eye(3)[[[1, 1, 0, 1, 2], [2, 0, 0, 1, 1]]]
        >>> kn.decode_ctc(logits, frame_counts=[5, 3])
        [[1, 1, 2], [2]]
    """
    mask, logits = get_keras_mask(logits), ops.convert_to_tensor(logits)
    if len(shape := tuple(logits.shape)) != 3:
        raise OptionError(f"Expected logits of shape (batch, frames, classes). Received: {shape=}")
    counts = np.full(shape[0], shape[1]) if frame_counts is None else ops.convert_to_numpy(frame_counts)
    if counts.shape != shape[:1] or not np.isin(counts, range(shape[1] + 1)).all():
        raise OptionError(f"Expected {shape[0]} integers from 0 to {shape[1]}. Received: frame_counts={counts}")
    classes = ops.convert_to_numpy(collapse_best_path(logits, mask, ops.cast(counts, "int32")))
    return [row[row > 0].tolist() for row in classes]


def collapse_best_path(logits: Tensor, mask: Tensor, frame_counts: Tensor) -> Tensor:
    """Return the most probable classes as `(batch, frames)`, with 0 for repeats, padding and masked frames."""
    logits = logits if mask is None else skip_masked_frames(logits, mask, frame_counts)
    classes = ops.cast(ops.argmax(logits, axis=-1), "int32")
    is_change = ops.not_equal(classes, ops.pad(classes, [(0, 0), (1, 0)])[:, :-1])
    return ops.where(is_change & (ops.arange(ops.shape(classes)[1]) < frame_counts[:, None]), classes, 0)


def skip_masked_frames(logits: Tensor, mask: Tensor, frame_counts: Tensor) -> Tensor:
    """Move the frames within `mask` and `frame_counts` to the front, and set the others' `logits` to blank."""
    frame_indices = ops.arange(ops.shape(logits)[1], dtype="int32")
    is_valid = ops.logical_and(mask, frame_indices < frame_counts[:, None])
    blank_logits = ops.cast(MASKED_LOGIT * (np.arange(logits.shape[-1]) > 0), logits.dtype)
    order = ops.argsort(ops.where(is_valid, frame_indices, frame_indices + ops.shape(logits)[1]), axis=1)
    return ops.take_along_axis(ops.where(is_valid[:, :, None], logits, blank_logits), order[:, :, None], axis=1)


def unpack_targets(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels and the frame counts that `CTC.targets` packed into `targets`."""
    targets = ops.cast(targets, "int32")
    return ops.maximum(targets, 0), ops.where(targets[:, -1] < 0, -targets[:, -1], ops.shape(logits)[1])


def compute_ctc_loss(targets: Tensor, logits: Tensor, use_xla: bool = False) -> Tensor:
    """Compute each clip's negative log likelihood of `targets` under `logits`."""
    labels, frame_counts = unpack_targets(targets, logits)
    label_counts = ops.count_nonzero(labels, axis=1)
    if use_xla or keras.backend.backend() != "tensorflow":
        return ops.ctc_loss(labels, logits, label_counts, frame_counts, mask_index=0)
    import tensorflow as tf

    # Sparse labels select TensorFlow's native kernel, which is several times as fast as the one Keras calls.
    # It rejects a clip without labels, so such a clip gets a dummy label, and its loss is replaced by `blank_loss`.
    sparse_labels = tf.sparse.from_dense(ops.concatenate([ops.maximum(labels[:, :1], 1), labels[:, 1:]], axis=1))
    losses = tf.nn.ctc_loss(sparse_labels, logits, None, frame_counts, logits_time_major=False, blank_index=0)
    frame_mask = tf.sequence_mask(frame_counts, tf.shape(logits)[1], logits.dtype)
    blank_loss = -ops.sum(frame_mask * tf.nn.log_softmax(logits)[:, :, 0], axis=1)
    return ops.where(label_counts > 0, losses, blank_loss)
