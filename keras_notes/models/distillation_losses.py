"""Divergences between a model's current outputs and its outputs before fine-tuning. Each is 0 for equal outputs."""

from keras import ops

from keras_notes.layers.base import Tensor


def compute_sigmoid_kl(original_logits: Tensor, logits: Tensor) -> Tensor:
    """Compute the KL divergence between the sigmoids of `original_logits` and `logits`, summed over the last axis."""
    target_probability = ops.sigmoid(original_logits)
    return ops.sum(
        ops.softplus(logits) - ops.softplus(original_logits) - target_probability * (logits - original_logits), axis=-1
    )


def compute_softmax_kl(original_logits: Tensor, logits: Tensor) -> Tensor:
    """Compute the KL divergence between the softmaxes of `original_logits` and `logits`."""
    return ops.sum(ops.softmax(original_logits) * (ops.log_softmax(original_logits) - ops.log_softmax(logits)), axis=-1)


def compute_smooth_l1(original_value: Tensor, value: Tensor, weights: Tensor) -> Tensor:
    """Compute the smooth L1 distance of `value` from `original_value`, times `weights`, summed over the last axis."""
    return ops.sum(weights * (ops.sqrt(ops.square(value - original_value) + 0.01) - 0.1), axis=-1)
