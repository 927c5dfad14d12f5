import numpy as np
import pytest

from maskrt import MaskrtError
from maskrt.kernels import dense_crf
from maskrt.media.images import sample_photos
from support import references
from support.shared import get_shared_path


def run_crf(device, image, probability, *settings):
    return device.download(dense_crf(device.upload(image), device.upload(probability), *settings))


def matches_reference(actual, expected, initial):
    is_equal = (actual > 0.5) == (expected > 0.5)
    is_changed = (expected > 0.5) != (initial > 0.5)
    assert is_changed.sum() > 100
    return is_equal.mean() >= 0.995 and is_equal[is_changed].mean() >= 0.9


@pytest.mark.parametrize("image_index", range(0, 200, 25))
def test_crf_matches_pydensecrf_on_real_images(device, image_index):
    image = references.read_resized_image(
        sorted(get_shared_path("data/ecssd/images").iterdir())[image_index]
    )
    initial = references.make_noisy_saliency(
        sorted(get_shared_path("data/ecssd/masks").iterdir())[image_index], image_index
    )
    expected = references.run_dense_crf(image, initial)
    assert matches_reference(run_crf(device, image, initial), expected, initial)
    assert not matches_reference(initial, expected, initial)


def test_crf_matches_pydensecrf_with_other_settings_and_shapes(device):
    image = references.read_resized_image(sample_photos()[2], 200)[:131]
    y, x = np.indices(image.shape[:2])
    initial = (1 / (1 + np.exp(np.hypot(x - 95, y - 70) / 15 - 3.5))).astype(np.float32)
    expected = references.run_dense_crf(image, initial, 3, weights=(4, 3), widths=(25, 6, 3))
    actual = run_crf(device, image, initial, 3, 4, 25, 6, 3, 3)
    assert matches_reference(actual, expected, initial) and np.abs(actual - expected).mean() < 0.002
    np.testing.assert_array_equal(actual, run_crf(device, image, initial, 3, 4, 25, 6, 3, 3))


def test_crf_matches_pydensecrf_on_noise_that_fills_the_lattice(device):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (80, 100, 3), np.uint8)
    initial = rng.random((80, 100), np.float32)
    expected = references.run_dense_crf(image, initial, 2, weights=(2, 0), widths=(10, 13, 1))
    # A pixel on the face between two simplices may be assigned to either, so a few differ.
    assert (
        np.quantile(np.abs(run_crf(device, image, initial, 2, 2, 10, 13, 0) - expected), 0.99)
        < 1e-4
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 1), (9, 7)])
@pytest.mark.parametrize("probability", [0.0, 1.0])
def test_saturated_probabilities_are_preserved_at_any_size(device, size, probability):
    refined = run_crf(device, np.zeros((*size, 3), np.uint8), np.full(size, probability))
    np.testing.assert_allclose(refined, probability, atol=1e-5)


@pytest.mark.parametrize("settings", [{"colour_width": 0.1}, {"position_width": 0}])
def test_widths_outside_the_lattice_range_are_rejected(settings):
    with pytest.raises(MaskrtError, match="widths"):
        dense_crf(np.zeros((5, 5, 3), np.uint8), np.zeros((5, 5)), **settings)
