import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from maskrt.kernels import (
    affinity,
    cluster_region,
    dense_crf,
    fractile_kmeans,
    smallest_eigenvectors,
)
from maskrt.media.images import sample_photos
from support import fake_cupy, references


def run_on_device(device, function, *arguments):
    results = function(*(device.upload(a) if isinstance(a, np.ndarray) else a for a in arguments))
    return (
        tuple(map(device.download, results))
        if isinstance(results, tuple)
        else device.download(results)
    )


def make_blobs(seed, node_count, group_count, channels=16, spread=8):
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, spread, (group_count, channels))[
        rng.integers(group_count, size=node_count)
    ]
    return centres + rng.normal(size=centres.shape), rng.random((node_count, 2))


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    node_count=st.sampled_from([12, 100, 250, 400]),
    count=st.integers(1, 6),
)
def test_affinity_and_eigenvectors_match_float64_scipy(device, seed, node_count, count):
    means, positions = make_blobs(seed, node_count, 4)
    active = np.arange(node_count) % 5 > 0
    expected = references.compute_affinity(means[active], positions[active])
    weights = run_on_device(device, affinity, means, positions, active)
    np.testing.assert_allclose(weights[active][:, active], expected, rtol=2e-5)
    assert not weights[~active].any() and not weights[:, ~active].any()

    values, vectors = run_on_device(device, smallest_eigenvectors, weights, count, active)
    expected_values, expected_vectors = references.compute_eigenvectors(expected, count)
    np.testing.assert_allclose(values, expected_values, atol=1e-6)
    assert scipy.linalg.subspace_angles(vectors[active], expected_vectors).max() < 1e-4
    assert not vectors[~active].any() and (vectors.max(0) >= -vectors.min(0)).all()


DEGENERATE_GRAPHS = {
    "disconnected": scipy.linalg.block_diag(*(np.ones((n, n)) for n in (5, 40, 17))),
    "more components than vectors": np.kron(np.eye(9), np.ones((3, 3))),
    "nearly disconnected": np.kron(np.eye(3), np.ones((20, 20))) + 1e-12,
    "complete": np.ones((30, 30)),
    "no edges": np.eye(7),
    "path": np.eye(250, k=1) + np.eye(250, k=-1),
    "ring": np.roll(np.eye(64), 1, 0) + np.roll(np.eye(64), -1, 0),
}


@pytest.mark.parametrize("name", DEGENERATE_GRAPHS)
def test_repeated_and_close_eigenvalues_give_orthonormal_eigenvectors(device, name):
    weights = DEGENERATE_GRAPHS[name]
    values, vectors = run_on_device(device, smallest_eigenvectors, weights, 4)
    root = np.sqrt(weights.sum(1))
    np.testing.assert_allclose(values, references.compute_eigenvectors(weights, 4)[0], atol=1e-9)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(4), atol=1e-8)
    np.testing.assert_allclose(
        vectors - weights / np.outer(root, root) @ vectors, vectors * values, atol=1e-8
    )


@pytest.mark.parametrize("node_count", [0, 1, 2])
def test_fewer_nodes_than_vectors_leave_zeros(device, node_count):
    _, vectors = run_on_device(
        device, smallest_eigenvectors, np.ones((5, 5)), 4, np.arange(5) < node_count
    )
    np.testing.assert_allclose((vectors**2).sum(0), np.arange(4) < node_count, atol=1e-9)


@given(seed=st.integers(0, 999), node_count=st.integers(30, 300), count=st.integers(1, 5))
def test_kmeans_matches_scikit_learn_from_the_same_fractiles(device, seed, node_count, count):
    points = make_blobs(seed, node_count, count, channels=3, spread=2)[0]
    active = np.arange(node_count) % 7 > 0
    labels = run_on_device(device, fractile_kmeans, points, points[:, 1], count, active)
    np.testing.assert_array_equal(
        labels[active], references.run_kmeans(points[active], points[active, 1], count)
    )
    assert (labels[~active] == -1).all()


def test_kmeans_finds_small_clusters_that_no_fractile_falls_in(device):
    true_labels = np.repeat([0, 1, 2], [50, 2, 2])
    points = np.eye(3)[true_labels]
    assert (
        adjusted_rand_score(
            true_labels, run_on_device(device, fractile_kmeans, points, points[:, 1], 3)
        )
        == 1
    )
    assert not run_on_device(device, fractile_kmeans, np.ones((9, 2)), np.ones(9), 3).any()


def make_three_bars():
    """Three adjacent bars, each with a distinct colour and feature vector, on a sample image."""
    image = references.read_resized_image(sample_photos()[1], 120)
    true_labels = np.full((120, 120), -1)
    for label, (left, right) in enumerate([(10, 50), (50, 75), (75, 110)]):
        true_labels[20:100, left:right] = label
        image[20:100, left:right] = 80 + 170 * np.eye(3)[label]
    return image, true_labels, 30 * np.eye(4, dtype=np.float32)[true_labels].transpose(2, 0, 1)


def test_cluster_region_matches_the_reference_implementation(device):
    image, true_labels, features = make_three_bars()
    labels = run_on_device(device, cluster_region, image, true_labels >= 0, features, 3)
    np.testing.assert_array_equal(labels < 0, true_labels < 0)
    for expected in (true_labels, references.cluster_region(image, true_labels >= 0, features, 3)):
        assert adjusted_rand_score(expected.ravel(), labels.ravel()) > 0.99
    np.testing.assert_array_equal(
        labels,
        run_on_device(device, cluster_region, image, true_labels >= 0, features, np.array(3)),
    )


@pytest.mark.parametrize(
    ("pixel_count", "scale", "count"),
    [(0, 1, 3), (1, 1, 4), (3, 1, 4), (900, 0, 3), (900, 1e6, 3), (900, 1, 0)],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_regions_are_fully_labelled(device, pixel_count, scale, count):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 30, (40, 40, 3), np.uint8)
    region = (np.arange(1600) < pixel_count).reshape(40, 40)
    labels = run_on_device(
        device,
        cluster_region,
        image,
        region,
        scale * rng.random((3, 40, 40)),
        np.array(count),
        4,
        30,
    )
    np.testing.assert_array_equal(labels >= 0, region & (count > 0))
    assert labels.max() < max(min(count, pixel_count), 0)


def test_stages_do_not_synchronise_with_the_host(cuda_on_host):
    image, true_labels, features = make_three_bars()
    image, saliency, features, count = map(
        cuda_on_host.upload, (image, 0.1 + 0.8 * (true_labels >= 0), features, 3)
    )
    cluster_region(image, dense_crf(image, saliency) > 0.5, features, count)  # uploads constants
    synchronization_count = fake_cupy.counters["synchronizations"]
    labels = cluster_region(image, dense_crf(image, saliency) > 0.5, features, count)
    assert fake_cupy.counters["synchronizations"] == synchronization_count
    assert adjusted_rand_score(true_labels.ravel(), cuda_on_host.download(labels).ravel()) > 0.99
