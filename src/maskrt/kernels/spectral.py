"""Spectral clustering of superpixels, as in the MDNN paper.

`active` marks the valid nodes. Padding with inactive nodes keeps shapes static, so a GPU does not
synchronise to read the node count. Inactive nodes get zeros, and the label −1.
"""

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.tracing import trace
from maskrt.kernels.device import Array, Device, get_device, require_image, require_shape
from maskrt.kernels.superpixels import get_slic_capacity, slic, superpixel_means

MAX_CLUSTERS = 32
MAX_NODES = 4096


def affinity(
    means: Array, positions: Array, active: Array = None, variance: float = 10, falloff: float = 3
) -> Array:
    """ω_ij = exp(−‖c_i − c_j‖ / σ²) / (1 + λ‖d_i − d_j‖), as (N, N) float32; ω_ii is 1.

    `means` is (N, C) and `positions` (N, 2); `variance` is σ² and `falloff` is λ.
    """
    device = get_device(means)
    require_shape("means", means, "N", "C")
    require_shape("positions", positions, len(means), 2)
    is_active = _make_active_mask(device, active, len(means))
    weights = device.xp.zeros((len(means), len(means)), np.float32)
    arrays = device.upload(means, np.float32), device.upload(positions, np.float32), is_active
    loops = device.loops("spectral")
    loops.compute_affinity(*arrays, np.float32(variance), np.float32(falloff), weights)
    return weights


def smallest_eigenvectors(weights: Array, count: int, active: Array = None) -> tuple[Array, Array]:
    """The `count` smallest eigenvalues and (N, count) eigenvectors of D^−1/2 (D − W) D^−1/2.

    `weights` is W, symmetric and not negative. Results are float64, and each vector's largest
    entry is positive. Where there are fewer than `count` nodes, the rest are zero.
    """
    device = get_device(weights)
    xp = device.xp
    require_shape("weights", weights, len(weights), len(weights))
    _validate_cluster_count(count)
    is_active = _make_active_mask(device, active, len(weights))
    weights = device.upload(weights, np.float64) * is_active * is_active[:, None]
    degrees = weights.sum(axis=1)
    scale = (degrees > 0) / xp.sqrt(xp.maximum(degrees, 1e-300))
    laplacian = (xp.diag(degrees) - weights) * scale * scale[:, None]
    values = xp.zeros(count)
    vectors = xp.zeros((len(weights), count))
    device.loops("spectral").compute_eigenvectors(laplacian, is_active, values, vectors)
    return values, vectors * xp.where(vectors.max(axis=0) >= -vectors.min(axis=0), 1.0, -1.0)


def fractile_kmeans(
    points: Array, order_by: Array, count: int | Array, active: Array = None
) -> Array:
    """k-means on (N, D) `points`, as (N,) int32 labels.

    Cluster i of k starts at the point (i + ½) / k of the way through them, sorted by `order_by`.
    An empty cluster is reinitialised at the point furthest from its centre. `count` may be an
    integer array on the device.
    """
    device = get_device(points)
    require_shape("points", points, "N", "D")
    require_shape("order_by", order_by, len(points))
    if isinstance(count, int):
        _validate_cluster_count(count)
    is_active = _make_active_mask(device, active, len(points))
    labels = device.xp.full(len(points), -1, np.int32)
    cluster_count = device.upload(count, np.int32).reshape(1).clip(1, MAX_CLUSTERS)
    arrays = device.upload(points, np.float64), device.upload(order_by, np.float64)
    device.loops("spectral").run_kmeans(*arrays, is_active, cluster_count, labels)
    return labels


def cluster_region(
    image: Array,
    region: Array,
    features: Array,
    count: int | Array,
    most: int = 4,
    segments: int = 250,
) -> Array:
    """Split the boolean (H, W) `region` into `count` instances, by the (C, H, W) `features`.

    Returns (H, W) int32 labels, −1 outside. A `count` in a device array must not exceed `most`.
    """
    device = get_device(features)
    xp = device.xp
    require_image(image)
    require_shape("a region", region, *image.shape[:2])
    max_count = count if isinstance(count, int) else most
    if isinstance(count, int):
        count = device.upload_constant(np.array([count], np.int32))
    region = device.upload(region, bool)
    count = device.upload(count, np.int32)
    with trace("slic"):
        # Stacking is faster than broadcasting.
        masked_image = device.upload(image) * xp.stack([region] * 3, axis=2)
        superpixels = xp.where(region, slic(masked_image, segments), np.int32(-1))
    node_count = device.count_rows_to_run(superpixels + 1, get_slic_capacity(segments))
    if node_count == 0 or max_count == 0:
        return xp.full(region.shape, -1, np.int32)
    with trace("means"):
        means, positions, sizes = superpixel_means(features, superpixels, node_count)
        active = sizes > 0
    with trace("affinity"):
        weights = affinity(means, positions, active)
    with trace("eigenvectors"):
        _, vectors = smallest_eigenvectors(weights, max_count, active)
        vectors = vectors * (xp.arange(max_count) < count)
    with trace("kmeans"):
        norms = xp.sqrt((vectors * vectors).sum(axis=1, keepdims=True))
        embedding = vectors / xp.maximum(norms, 1e-300)
        clusters = fractile_kmeans(embedding, embedding[:, min(1, max_count - 1)], count, active)
    return xp.where(region & (count > 0), clusters.take(xp.maximum(superpixels, 0)), np.int32(-1))


def _validate_cluster_count(count: int) -> None:
    if not 1 <= count <= MAX_CLUSTERS:
        raise MaskrtError(f"expected a count from 1 to {MAX_CLUSTERS}, got {count}")


def _make_active_mask(device: Device, active: Array, node_count: int) -> Array:
    if not 1 <= node_count <= MAX_NODES:
        raise MaskrtError(f"expected 1 to {MAX_NODES} nodes, got {node_count}")
    is_active = device.xp.ones(node_count, bool) if active is None else device.upload(active, bool)
    require_shape("active", is_active, node_count)
    return is_active.view(np.uint8)
