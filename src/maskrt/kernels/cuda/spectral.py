import numpy as np

from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device

_MAX_CLUSTERS = 32  # as in spectral.cu


def compute_affinity(
    means: Array,
    positions: Array,
    active: Array,
    variance: np.float32,
    falloff: np.float32,
    weights: Array,
) -> None:
    grid = (count_blocks(weights.size),)
    launch_kernel(
        "spectral",
        "compute_affinity",
        grid,
        means,
        *means.shape,
        positions,
        active,
        variance,
        falloff,
        weights,
    )


def compute_eigenvectors(matrix: Array, active: Array, values: Array, vectors: Array) -> None:
    xp = get_cuda_device().xp
    padded_count, count = vectors.shape
    scratch = (
        xp.empty(padded_count, np.int32),
        xp.empty(padded_count * (padded_count + 3 + 2 * count), np.float64),
    )
    inputs = matrix, active, padded_count, count
    launch_kernel("spectral", "compute_eigenvectors", (1,), *inputs, *scratch, values, vectors)


def run_kmeans(
    points: Array, order_by: Array, active: Array, cluster_count: Array, labels: Array
) -> None:
    xp = get_cuda_device().xp
    padded_count, axis_count = points.shape
    scratch = xp.empty(padded_count, np.int32), xp.zeros((_MAX_CLUSTERS, axis_count), np.float64)
    inputs = points, padded_count, axis_count, order_by, active, cluster_count
    launch_kernel("spectral", "run_kmeans", (1,), *inputs, *scratch, labels)
