import numpy as np
import scipy.linalg

from maskrt.core.jit import jit, jit_fast

_MAX_ITERATIONS = 100  # as in spectral.cu


@jit_fast
def _squared_distance(a: np.ndarray, b: np.ndarray) -> float:
    total = a.dtype.type(0)
    for i in range(len(a)):
        total += (a[i] - b[i]) * (a[i] - b[i])
    return total


@jit
def compute_affinity(
    means: np.ndarray,
    positions: np.ndarray,
    active: np.ndarray,
    variance: np.float32,
    falloff: np.float32,
    weights: np.ndarray,
) -> None:
    for i in range(len(means)):
        for j in range(i + 1 if active[i] else 0):
            if active[j]:
                feature_distance = np.sqrt(_squared_distance(means[i], means[j]))
                spatial_distance = np.sqrt(_squared_distance(positions[i], positions[j]))
                weights[i, j] = weights[j, i] = np.exp(-feature_distance / variance) / (
                    1 + falloff * spatial_distance
                )


def compute_eigenvectors(
    matrix: np.ndarray, active: np.ndarray, values: np.ndarray, vectors: np.ndarray
) -> None:
    nodes = np.flatnonzero(active)
    count = min(len(values), len(nodes))
    submatrix = matrix.take(nodes, 0).take(nodes, 1)
    if len(nodes) == 1:
        values[0] = submatrix[0, 0]
        vectors[nodes, 0] = 1
    elif count:
        off_diagonal = _reduce_to_tridiagonal(submatrix)
        # Bisection and inverse iteration, as on the GPU, compute only the requested vectors.
        values[:count], reduced_vectors = scipy.linalg.eigh_tridiagonal(
            submatrix.diagonal(), off_diagonal, select="i", select_range=(0, count - 1)
        )
        vectors[nodes, :count] = _apply_reflectors(
            submatrix, np.ascontiguousarray(reduced_vectors.T)
        ).T


@jit_fast
def _reduce_to_tridiagonal(matrix: np.ndarray) -> np.ndarray:
    """Householder reduction of the lower triangle, whose rows become the reflectors' unit normals.

    Returns the off-diagonal. LAPACK would wake a thread pool, which then spins during the next
    image's inference and delays it by more than the whole clustering takes.
    """
    off_diagonal, update = np.zeros(len(matrix) - 1), np.empty(len(matrix))
    for k in range(len(matrix) - 1, 0, -1):
        normal = matrix[k, :k]
        length = np.sqrt(_dot_product(normal, normal))
        off_diagonal[k - 1] = -length if normal[k - 1] > 0 else length
        normal[k - 1] -= off_diagonal[k - 1]
        scale = 1 / np.sqrt(_dot_product(normal, normal)) if length > 1e-100 else 0.0
        for i in range(k):
            normal[i], update[i] = normal[i] * scale, 0
        for i in range(k):
            row, weight, total = matrix[i], normal[i], 0.0
            for j in range(i):
                total += row[j] * normal[j]
                update[j] += row[j] * weight
            update[i] += total + row[i] * weight
        projection = _dot_product(normal, update)
        for i in range(k):
            update[i] = 2 * (update[i] - projection * normal[i])
        for i in range(k):
            row, a, b = matrix[i], normal[i], update[i]
            for j in range(i + 1):
                row[j] -= a * update[j] + b * normal[j]
    return off_diagonal


@jit_fast
def _apply_reflectors(normals: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    for vector in vectors:
        for k in range(1, len(normals)):
            projection = 2 * _dot_product(normals[k, :k], vector)
            for i in range(k):
                vector[i] -= projection * normals[k, i]
    return vectors


@jit_fast
def _dot_product(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


def run_kmeans(
    points: np.ndarray,
    order_by: np.ndarray,
    active: np.ndarray,
    cluster_count: np.ndarray,
    labels: np.ndarray,
) -> None:
    nodes = np.flatnonzero(active)
    if count := min(int(cluster_count[0]), len(nodes)):
        order = nodes[np.argsort(order_by[nodes], kind="stable")]
        centres = points[order[(2 * np.arange(count) + 1) * len(nodes) // (2 * count)]]
        _run_lloyd(points, nodes, centres, labels)


@jit
def _run_lloyd(
    points: np.ndarray, nodes: np.ndarray, centres: np.ndarray, labels: np.ndarray
) -> None:
    for _ in range(_MAX_ITERATIONS):
        has_changed, max_distance, furthest = False, 1e-18, -1
        sums, sizes = np.zeros_like(centres), np.zeros(len(centres))
        for node in nodes:
            label, min_distance = 0, np.inf
            for cluster in range(len(centres)):
                distance = _squared_distance(points[node], centres[cluster])
                if distance < min_distance:
                    label, min_distance = cluster, distance
            if min_distance > max_distance:
                max_distance, furthest = min_distance, node
            has_changed |= labels[node] != label
            labels[node] = label
            sizes[label] += 1
            for axis in range(points.shape[1]):
                sums[label, axis] += points[node, axis]
        for cluster in range(len(centres)):
            for axis in range(points.shape[1]):
                if sizes[cluster]:
                    centres[cluster, axis] = sums[cluster, axis] / sizes[cluster]
                elif furthest >= 0:
                    centres[cluster, axis], has_changed = points[furthest, axis], True
            furthest = furthest if sizes[cluster] else -1  # one reinitialisation per iteration
        if not has_changed:
            return
