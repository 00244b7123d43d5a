"""The small multilayer perceptrons that score chords and parts, stored as .npz files in the zoo."""

from functools import cache

import numpy as np

from keras_notes.core import checksums, registry

WEIGHTS_DIRECTORY = registry.ZOO_DIRECTORY / "_songs"

type Layers = list[tuple[np.ndarray, np.ndarray]]  # each layer's kernel and bias


@cache
def load_layers(name: str) -> Layers:
    checksums.verify_checksum(path := WEIGHTS_DIRECTORY / f"{name}.npz")
    with np.load(path) as arrays:
        weights = [array.astype(np.float32) for array in arrays.values()]
    return list(zip(weights[::2], weights[1::2], strict=True))


def compute_activations(layers: Layers, features: np.ndarray) -> list[np.ndarray]:
    """Return `features`, of shape (row, feature), then the ReLU output of each of the hidden `layers`, then logits."""
    activations = [features.astype(np.float32, copy=False)]
    for index, (kernel, bias) in enumerate(layers, 1):
        outputs = activations[-1] @ kernel + bias
        activations.append(outputs if index == len(layers) else np.maximum(outputs, 0, out=outputs))
    return activations


def compute_logits(name: str, features: np.ndarray) -> np.ndarray:
    return compute_activations(load_layers(name), features)[-1]


def compute_probabilities(name: str, features: np.ndarray) -> np.ndarray:
    return sigmoid(compute_logits(name, features).astype(float))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted_logits = logits - logits.max(axis=-1, keepdims=True)
    return shifted_logits - np.log(np.exp(shifted_logits).sum(axis=-1, keepdims=True))


def average_ranges(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the mean of `values[start:end]` for each pair of `starts` and `ends`, clipped; 0 for an empty range."""
    cumulative_sums = np.cumulative_sum(values, axis=0, dtype=float, include_initial=True)
    starts, ends = starts.clip(0, len(values)), ends.clip(0, len(values))
    return ((cumulative_sums[ends] - cumulative_sums[starts]).T / (ends - starts).clip(1)).T.astype(np.float32)
