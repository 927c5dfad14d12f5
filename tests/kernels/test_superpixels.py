import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure
from skimage.segmentation import find_boundaries

from maskrt.kernels import connected_regions, slic, superpixel_means
from maskrt.kernels.device import CPU
from maskrt.kernels.superpixels import get_slic_capacity
from maskrt.media.datasets.label_maps import find_pairs
from maskrt.media.images import sample_photos
from support import references
from support.shared import get_shared_path

SIDES = st.integers(1, 60)


def compute_boundary_recall(labels, true_boundary):
    """The fraction of `true_boundary` within two pixels of a superpixel boundary."""
    return (ndimage.distance_transform_edt(~find_boundaries(labels))[true_boundary] <= 2).mean()


def score_superpixels(segment, samples):
    """Mean boundary recall and superpixel count. Recall varies by 0.05 between images."""
    rows = []
    for image, true_boundary in samples:
        labels = segment(image)
        rows.append([compute_boundary_recall(labels, true_boundary), labels.max() + 1])
    return np.mean(rows, axis=0)


@pytest.mark.slow
def test_boundary_recall_on_each_device_is_within_one_point_of_scikit_image(request, monkeypatch):
    """One test covers both devices, so that the reference is computed once."""
    samples = [
        (
            references.read_resized_image(pair.image),
            find_boundaries(references.read_resized_image(pair.mask)[..., 0] > 127),
        )
        for pair in find_pairs(
            get_shared_path("data/ecssd/images"), get_shared_path("data/ecssd/masks")
        )
    ]
    expected_recall, expected_count = score_superpixels(references.run_slic, samples)

    def check_device(device):
        recall, count = score_superpixels(
            lambda image: device.download(slic(device.upload(image))), samples
        )
        assert recall == pytest.approx(expected_recall, abs=0.01), device.name
        assert count == pytest.approx(expected_count, rel=0.05), device.name

    check_device(CPU)
    # The other tests here run the same kernels under the sanitizers.
    monkeypatch.setattr("support.fake_cupy.kernels.USE_SANITIZERS", False)
    check_device(request.getfixturevalue("gpu"))


@settings(max_examples=25)
@given(height=SIDES, width=SIDES, segments=st.integers(1, 80), levels=st.sampled_from([1, 20, 256]))
def test_superpixels_are_connected_and_numbered_without_gaps(
    device, height, width, segments, levels
):
    image = np.random.default_rng(0).integers(0, levels, (height, width, 3), np.uint8)
    labels = device.download(slic(device.upload(image), segments, iterations=2))
    assert labels.max() < get_slic_capacity(segments)
    np.testing.assert_array_equal(measure.label(labels + 1, connectivity=1), labels + 1)


def test_cpu_and_gpu_boundaries_match(device):
    image = references.read_resized_image(sample_photos()[1], 150)[:101]
    actual = device.download(slic(device.upload(image), 40))
    assert (find_boundaries(actual) == find_boundaries(slic(image, 40))).mean() > 0.99


@given(height=SIDES, width=SIDES, seed=st.integers(0, 99))
def test_connected_regions_match_scikit_image(device, height, width, seed):
    labels = (np.random.default_rng(seed).random((height, width)) < 0.58).astype(np.int32)
    expected = measure.label(labels + 1, connectivity=1)
    first_pixels = np.unique(expected, return_index=True)[1]
    np.testing.assert_array_equal(
        device.download(connected_regions(device.upload(labels))), first_pixels[expected - 1]
    )


@pytest.mark.parametrize("channels", [1, 11, 300])
def test_means_match_scipy(device, channels):
    rng = np.random.default_rng(0)
    features = rng.normal(5, 3, (channels, 41, 57))
    labels = rng.choice([-1, 0, 1, 3, 9], (41, 3)).repeat(19, axis=1)
    outputs = superpixel_means(device.upload(features), device.upload(labels), 5)
    for actual, expected in zip(
        map(device.download, outputs),
        references.compute_means(features, np.where(labels < 5, labels, -1)),
        strict=True,
    ):
        np.testing.assert_allclose(actual[[0, 1, 3]], expected, rtol=1e-5)
        assert not actual[[2, 4]].any()
