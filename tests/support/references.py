"""MDNN's stages after the networks, from pydensecrf, scikit-image, SciPy and scikit-learn."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from PIL import Image
from scipy import ndimage
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import cdist
from skimage import segmentation
from sklearn.cluster import KMeans


def run_dense_crf(image, probability, iterations=5, weights=(30, 30), widths=(61, 13, 1)):
    densecrf, utils = (pytest.importorskip(f"pydensecrf.{part}") for part in ("densecrf", "utils"))
    field = densecrf.DenseCRF2D(image.shape[1], image.shape[0], 2)
    field.setUnaryEnergy(utils.unary_from_softmax(np.stack([1 - probability, probability])))
    field.addPairwiseBilateral(widths[0], widths[1], np.array(image, order="C"), weights[0])
    field.addPairwiseGaussian(widths[2], weights[1])
    return np.array(field.inference(iterations))[1].reshape(probability.shape)


def run_slic(image, segments=250):
    return segmentation.slic(image, segments, compactness=10, start_label=0)


def compute_means(features, labels):
    """Over the labels that are present, in order."""
    pixels = np.flatnonzero(labels >= 0)
    _, rows, sizes = np.unique(labels.ravel()[pixels], return_inverse=True, return_counts=True)
    weights = (1 / sizes[rows]).astype(features.dtype)
    members = scipy.sparse.csr_array((weights, (rows, pixels)), (len(sizes), labels.size))
    coordinates = (np.indices(labels.shape)[::-1].reshape(2, -1).T + 0.5) / labels.shape[::-1]
    return (
        np.stack([members @ plane.ravel() for plane in features], axis=1),
        members @ coordinates,
        sizes,
    )


def compute_affinity(means, positions):
    return np.exp(-cdist(means, means) / 10) / (1 + 3 * cdist(positions, positions))


def compute_eigenvectors(weights, count):
    degrees = weights.sum(axis=1)
    matrix = laplacian(weights) / np.sqrt(np.outer(degrees, degrees))
    return scipy.linalg.eigh(matrix, subset_by_index=(0, count - 1))


def run_kmeans(points, order_by, count):
    fractiles = (50 + 100 * np.arange(count)) / count
    initial_indices = np.argsort(order_by, kind="stable")[
        (fractiles * len(points) / 100 + 1e-9).astype(int)
    ]
    return KMeans(count, init=points[initial_indices], n_init=1, tol=0).fit_predict(points)


def cluster_region(image, region, features, count):
    superpixels = np.where(region, run_slic(image * region[..., None]), -1)
    vectors = compute_eigenvectors(
        compute_affinity(*compute_means(features, superpixels)[:2]), count
    )[1]
    rows = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    labels = np.full(region.shape, -1)
    nodes = np.unique(superpixels[region], return_inverse=True)[1]
    labels[region] = run_kmeans(rows, rows[:, min(1, count - 1)], count)[nodes]
    return labels


def read_resized_image(path, side=340):
    return np.array(Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR))


def make_noisy_saliency(mask_path, seed, side=340):
    """A ground-truth mask with blur and noise added, to simulate a network's prediction."""
    mask = read_resized_image(mask_path, side)[..., 0] / 127.5 - 1
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=mask.shape), 10)
    logits = 4 * ndimage.gaussian_filter(mask, 6) + noise / noise.std()
    return (1 / (1 + np.exp(-logits))).astype(np.float32)
