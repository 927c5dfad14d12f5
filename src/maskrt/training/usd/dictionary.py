"""The shape dictionary: atoms whose linear combinations approximate masks."""

import math
import warnings

import numpy as np
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from maskrt.core.errors import MaskrtError
from maskrt.export.presets.dct import compute_dct_basis

SPARSITY = 0.1  # the paper's λ


def learn_dictionary(
    shapes: np.ndarray, atom_count: int = 32, method: str = "sparse", seed: int = 0
) -> np.ndarray:
    """Return orthonormal (atom_count, h, w) float32 atoms for (N, h, w) boolean `shapes`.

    `method` is `sparse` for the paper's dictionary learning, `svd` for the leading singular
    vectors, or `dct` for the lowest cosine frequencies, which do not depend on `shapes`.
    """
    _, height, width = shapes.shape
    if method not in ("sparse", "svd", "dct"):
        raise MaskrtError(f"expected sparse, svd or dct as the dictionary's method, got {method!r}")
    if not 1 <= atom_count <= height * width:
        raise MaskrtError(f"expected 1 to {height * width} atoms, got {atom_count}")
    if method == "dct":
        return _make_dct_atoms(atom_count, height, width)
    if len(shapes) < atom_count:
        raise MaskrtError(
            f"{atom_count} atoms need at least as many masks, got {len(shapes)}; "
            "annotate more, or pass --dictionary dct"
        )
    signed = _flatten_signed(shapes)
    components = randomized_svd(signed, atom_count, random_state=seed)[2]
    if method == "sparse":
        learner = MiniBatchDictionaryLearning(
            atom_count,
            alpha=SPARSITY,
            fit_algorithm="cd",
            dict_init=components,
            max_iter=3,
            random_state=seed,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            components = learner.fit(signed).components_
    # The nearest orthonormal basis spans the same space, and makes the cosine between two
    # coefficient vectors equal to the cosine between their masks.
    left, _, right = np.linalg.svd(components.astype(np.float64), full_matrices=False)
    return (left @ right).reshape(atom_count, height, width).astype(np.float32)


def encode_shapes(shapes: np.ndarray, dictionary: np.ndarray) -> np.ndarray:
    """Return the least-squares coefficients of (N, h, w) boolean `shapes`."""
    pseudoinverse = np.linalg.pinv(dictionary.reshape(len(dictionary), -1))
    return np.concatenate(
        [_flatten_signed(chunk) @ pseudoinverse for chunk in _split_chunks(shapes)]
    )


def compute_shape_ious(
    coefficients: np.ndarray, dictionary: np.ndarray, shapes: np.ndarray
) -> np.ndarray:
    """Return the IoU of each shape decoded from `coefficients` with its target in `shapes`."""
    ious = []
    for weights, target in zip(_split_chunks(coefficients), _split_chunks(shapes), strict=True):
        decoded = np.tensordot(weights, dictionary, 1) > 0
        ious.append((decoded & target).sum((1, 2)) / np.maximum((decoded | target).sum((1, 2)), 1))
    return np.concatenate(ious)


def compute_reconstruction_error(shapes: np.ndarray, dictionary: np.ndarray) -> float:
    """Return the paper's metric: 1 − mean IoU of `shapes` with their best approximations."""
    return float(
        1 - compute_shape_ious(encode_shapes(shapes, dictionary), dictionary, shapes).mean()
    )


def _flatten_signed(shapes: np.ndarray) -> np.ndarray:
    return np.where(shapes.reshape(len(shapes), -1), np.float32(1), np.float32(-1))


def _split_chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // 2048 + 1)


def _make_dct_atoms(atom_count: int, height: int, width: int) -> np.ndarray:
    """Order frequencies by max(i, j), so that a square `atom_count` gives the paper's DCT basis."""
    vertical, horizontal = (compute_dct_basis(side, side) for side in (height, width))
    order = sorted(np.ndindex(height, width), key=lambda f: (max(f), math.hypot(*f)))[:atom_count]
    return np.array([np.outer(vertical[i], horizontal[j]) for i, j in order], np.float32)
