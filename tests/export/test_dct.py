import numpy as np
from scipy.fft import dctn

from maskrt.export.presets.dct import compute_dct_dictionary


def test_the_dct_dictionary_matches_scipy():
    shape = np.random.default_rng(0).normal(size=(64, 64))
    actual = np.tensordot(compute_dct_dictionary(5), shape, 2)
    np.testing.assert_allclose(actual, dctn(shape, norm="ortho")[:5, :5].ravel(), atol=1e-5)
