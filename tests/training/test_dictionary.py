import numpy as np
import pytest
from scipy.fft import dctn, idctn

from maskrt import MaskrtError

pytest.importorskip("sklearn")
from maskrt.training.usd.dictionary import (
    compute_reconstruction_error,
    encode_shapes,
    learn_dictionary,
)


def make_half_planes(seed, count=300):
    a, b, c = np.random.default_rng(seed).normal(size=(3, count, 1, 1))
    y, x = np.indices((24, 24)) / 12 - 1
    return a * x + b * y + 0.3 * np.abs(c) > 0


@pytest.mark.parametrize("method", ["sparse", "svd", "dct"])
def test_more_atoms_reduce_reconstruction_error_on_unseen_shapes(method):
    small_dictionary, large_dictionary = (
        learn_dictionary(make_half_planes(0), atoms, method) for atoms in (4, 25)
    )
    np.testing.assert_allclose(
        np.tensordot(large_dictionary, large_dictionary, ([1, 2], [1, 2])), np.eye(25), atol=1e-5
    )
    assert compute_reconstruction_error(make_half_planes(1), large_dictionary) < min(
        0.04, compute_reconstruction_error(make_half_planes(1), small_dictionary)
    )


def test_dct_matches_truncated_scipy_transform():
    shapes = make_half_planes(0, 5)
    spectrum = dctn(shapes * 2.0 - 1, axes=(1, 2), norm="ortho")
    spectrum[:, 7:] = spectrum[:, :, 7:] = 0
    expected = idctn(spectrum, axes=(1, 2), norm="ortho")
    atoms = learn_dictionary(shapes, 49, "dct")
    np.testing.assert_allclose(
        np.tensordot(encode_shapes(shapes, atoms), atoms, 1), expected, atol=1e-4
    )
    ious = ((expected > 0) & shapes).sum((1, 2)) / ((expected > 0) | shapes).sum((1, 2))
    assert compute_reconstruction_error(shapes, atoms) == pytest.approx(1 - ious.mean())


def test_fewer_shapes_than_atoms_raises_error():
    with pytest.raises(MaskrtError, match="32 atoms need"):
        learn_dictionary(make_half_planes(0, 5))
