"""Random sampling and signal-processing helpers for synthesis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from keras_notes.core.constants import SAMPLE_RATE


def sample_log_uniform(rng: Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def sample_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_weighted_item[Item](rng: Generator, items: Sequence[Item], weights: np.ndarray) -> Item:
    return items[rng.choice(len(items), p=weights / weights.sum())]


def sample_gain(rng: Generator, min_db: float, max_db: float) -> float:
    return float(db_to_amplitude(rng.uniform(min_db, max_db)))


def db_to_amplitude(decibels: Any) -> Any:
    return np.exp(decibels * (2.302585092994046 / 20))


def compute_rms(signal: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(signal)))) + 1e-12


def interpolate_linear(points: np.ndarray, length: int) -> np.ndarray:
    """Linearly interpolate the evenly spaced `points` to `length` values."""
    segment_length = -(-length // (len(points) - 1))
    points = points.astype(np.float32)
    ramp = np.arange(segment_length, dtype=np.float32) / segment_length
    return (points[:-1, None] + np.diff(points)[:, None] * ramp).ravel()[:length]


def sum_damped_sinusoids(
    frequencies: np.ndarray, decay_rates: np.ndarray, amplitudes: np.ndarray, length: int
) -> np.ndarray:
    """Sum exponentially decaying sinusoids. Complex `amplitudes` set the phases; `decay_rates` are in 1/s."""
    is_below_nyquist = frequencies < SAMPLE_RATE / 2
    poles = (2j * np.pi * frequencies[is_below_nyquist] - decay_rates[is_below_nyquist]) / SAMPLE_RATE

    def compute_powers(base: np.ndarray, count: int) -> np.ndarray:
        powers = np.cumprod(np.broadcast_to(base, (count, len(base))), axis=0) / base
        return np.where(abs(powers) > 1e-12, powers, 0)  # subnormal numbers are slow

    # Sample 256 * row + column is a row's factor times a column's, so one matrix product sums all the modes.
    row_factors = (compute_powers(np.exp(256 * poles), -(-length // 256)) * amplitudes[is_below_nyquist]).astype(
        np.complex64
    )
    column_factors = compute_powers(np.exp(poles), 256).astype(np.complex64)
    return (
        np.hstack([row_factors.real, row_factors.imag]) @ np.hstack([column_factors.imag, column_factors.real]).T
    ).ravel()[:length]


def sample_phases(rng: Generator, count: int) -> np.ndarray:
    return np.exp(2j * np.pi * rng.random(count))


def sample_vowel(rng: Generator, frequencies: np.ndarray) -> np.ndarray:
    """Return a random vowel's magnitude at `frequencies`: a source with spectral tilt, filtered by four formants."""
    formants = rng.uniform([280, 850, 2300, 3300], [900, 2500, 3100, 4400])[:, None]
    bandwidths = rng.uniform(0.7, 2) * np.array([80, 110, 170, 250])[:, None]
    resonances = formants**2 / np.hypot(formants**2 - frequencies**2, bandwidths * frequencies)
    return resonances.prod(axis=0) / frequencies ** rng.uniform(0.5, 1.5)


def mix_into(audio: np.ndarray, segment: np.ndarray, start: int) -> None:
    """Add `segment` to `audio` in place at index `start`, discarding samples that are out of bounds."""
    overlap = segment[max(-start, 0) : max(len(audio) - start, 0)]
    audio[max(start, 0) :][: len(overlap)] += overlap


def interpolate_cubic(signal: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Evaluate `signal` at fractional `positions`. Linear interpolation would add audible aliasing."""
    indices = positions.astype(np.int32)
    fractions = positions - indices.astype(np.float32)
    a, b, c, d = (signal.take(indices + index_offset, mode="clip") for index_offset in (-1, 0, 1, 2))
    return b + 0.5 * fractions * (c - a + fractions * (2 * a - 5 * b + 4 * c - d + fractions * (3 * (b - c) + d - a)))
