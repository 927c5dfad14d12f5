"""A shape dictionary of DCT basis functions. It is computed, so the package need not store it."""

import numpy as np

SHAPE_SIZE = 64


def compute_dct_basis(frequency_count: int, size: int = SHAPE_SIZE) -> np.ndarray:
    """The lowest rows of the orthonormal DCT-II, as (frequency_count, size)."""
    positions = (np.arange(size) + 0.5) / size
    basis = np.cos(np.pi * np.outer(np.arange(frequency_count), positions))
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def compute_dct_dictionary(frequency_count: int) -> np.ndarray:
    """`frequency_count` squared atoms, ordered by vertical and then by horizontal frequency."""
    basis = compute_dct_basis(frequency_count)
    return (basis[:, None, :, None] * basis[:, None, :]).reshape(-1, SHAPE_SIZE, SHAPE_SIZE)
