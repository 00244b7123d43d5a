"""Factorises an analysis kernel, for a runtime that must store it because it can't evaluate a formula at load time.

Within a short block of samples, the columns of a narrow band of frequencies span few dimensions. Each block is
projected onto a basis of those, and a second, much smaller kernel combines the blocks' coefficients.
"""

import numpy as np

BLOCK_SAMPLES = 64
MAX_BAND_COLUMNS = 100
MAX_ERROR = 5e-4  # relative to the largest singular value


def factorise_kernel(kernel: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a basis and a reduced kernel for each consecutive band of the columns of `kernel`.

    With the samples zero-padded at the front to whole blocks, a band of `samples @ kernel` is approximately
    `(samples.reshape(-1, BLOCK_SAMPLES) @ basis).ravel() @ reduced_kernel`.
    """
    padded_kernel = np.pad(kernel, [(-len(kernel) % BLOCK_SAMPLES, 0), (0, 0)])
    factors = []
    for band in np.array_split(padded_kernel, -(-kernel.shape[1] // MAX_BAND_COLUMNS), axis=1):
        blocks = band.reshape(-1, BLOCK_SAMPLES, band.shape[1])
        singular_vectors, singular_values, _ = np.linalg.svd(np.concatenate(list(blocks), axis=1), full_matrices=False)
        rank = np.count_nonzero(singular_values > MAX_ERROR * singular_values[0])
        # With the scales in the basis, the rounding error of a quantised reduced kernel stays within the band.
        basis, scales = singular_vectors[:, :rank], singular_values[:rank] / singular_values[0]
        factors.append((basis * scales, ((basis / scales).T @ blocks).reshape(-1, band.shape[1])))
    return factors
