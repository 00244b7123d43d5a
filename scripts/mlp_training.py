"""Adam on the MLPs of `keras_notes.analysis.mlp`, in numpy, so that a fit takes seconds."""

from itertools import chain, pairwise

import numpy as np

from keras_notes.analysis.mlp import WEIGHTS_DIRECTORY, compute_activations
from keras_notes.core.checksums import record_checksum

LEARNING_RATE = 0.004


def fit_layers(rng, layer_sizes, step_count, sample_batch, weight_decay):
    """Train an MLP of `layer_sizes` with Adam for `step_count` steps, and return its (kernel, bias) pairs.

    `sample_batch()` returns features, and a function from their logits to the gradient of the loss.
    """
    layers = [
        (rng.normal(0, input_size**-0.5, (input_size, size)).astype(np.float32), np.zeros(size, np.float32))
        for input_size, size in pairwise(layer_sizes)
    ]
    weights = list(chain.from_iterable(layers))
    means, variances = ([np.zeros_like(array) for array in weights] for _ in range(2))
    for step in range(step_count):
        features, compute_gradient = sample_batch()
        *inputs, logits = compute_activations(layers, features)
        gradient, gradients = compute_gradient(logits).astype(np.float32), []
        for index in reversed(range(len(layers))):
            gradients[:0] = inputs[index].T @ gradient, gradient.sum(axis=0)
            if index:
                gradient = gradient @ layers[index][0].T * (inputs[index] > 0)
        learning_rate = LEARNING_RATE * min((step + 1) / 100, 1 - step / step_count)
        for array, array_gradient, mean, variance in zip(weights, gradients, means, variances, strict=True):
            mean += 0.1 * (array_gradient - mean)
            variance += 0.01 * (array_gradient**2 + 1e-16 - variance)
            array -= learning_rate * (mean / np.sqrt(variance) + weight_decay * (array.ndim > 1) * array)
    return layers


def save_layers(name, layers):
    path = WEIGHTS_DIRECTORY / f"{name}.npz"
    np.savez(path, *(array.astype(np.float16) for array in chain.from_iterable(layers)))
    record_checksum(path)
