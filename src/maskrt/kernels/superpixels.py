"""SLIC superpixels (Achanta and others, 2012), connected regions, and means over them."""

import math
from functools import cache

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.kernels.device import Array, get_device, require_image, require_shape

_LAB_STEPS = 16  # Lab values are integers, so that sums are exact and the same on every device
_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)


def slic(image: Array, segments: int = 250, compactness: float = 10, iterations: int = 10) -> Array:
    """Segment an (H, W, 3) uint8 RGB image into about `segments` connected superpixels.

    Returns (H, W) int32 labels, numbered consecutively from 0 in row-major order, and always fewer
    than `get_slic_capacity(segments)`.
    """
    device = get_device(image)
    xp = device.xp
    loops = device.loops("superpixels")
    require_image(image)
    if not (segments >= 1 and compactness > 0 and iterations >= 1):
        raise MaskrtError(
            "segments, compactness and iterations must be positive, "
            f"got {segments}, {compactness} and {iterations}"
        )
    height, width, _ = image.shape
    segments = min(segments, height * width)
    # The finest grid of near-square cells that has no more than `segments`.
    rows = min(max(math.isqrt(segments * height // width), 1), height, segments)
    columns = min(max(round(rows * width / height), 1), width, segments // rows)
    spacing = max(height / rows, width / columns)
    lab = xp.empty((3, height, width), np.float32)
    loops.convert_to_lab(
        device.upload(image), *map(device.upload_constant, _make_lab_tables()), lab
    )
    assignments = xp.empty((height, width), np.int32)
    loops.cluster_pixels(
        lab,
        rows,
        columns,
        np.float32((compactness * _LAB_STEPS / spacing) ** 2),
        iterations,
        assignments,
    )
    # A region under half the mean cell area is merged into the preceding superpixel.
    roots = connected_regions(assignments).reshape(-1)
    is_root = xp.empty(roots.size, np.int32)
    loops.merge_small_regions(roots, width, -(-roots.size // (2 * rows * columns)), is_root)
    return (xp.cumsum(is_root, dtype=np.int32) - 1).take(roots).reshape(height, width)


def get_slic_capacity(segments: int) -> int:
    return 2 * segments + 1


def connected_regions(labels: Array) -> Array:
    """For each pixel, the flat index of the first pixel of its 4-connected region of one label."""
    device = get_device(labels)
    require_shape("labels", labels, "H", "W")
    roots = device.xp.empty(labels.shape, np.int32)
    device.loops("superpixels").label_components(device.upload(labels, np.int32), roots.reshape(-1))
    return roots


def superpixel_means(features: Array, labels: Array, count: int) -> tuple[Array, Array, Array]:
    """For labels 0 to `count` − 1: means of (C, H, W) `features`, positions, and sizes in pixels.

    The results are (count, C), (count, 2) and (count,). Positions are x, y normalised by the
    image's size. Pixels with other labels are ignored, and an empty label's means are zero.
    """
    device = get_device(features)
    require_shape("features", features, "C", "H", "W")
    require_shape("labels", labels, *features.shape[1:])
    means = device.xp.zeros((count, len(features)), np.float32)
    positions = device.xp.zeros((count, 2), np.float32)
    sizes = device.xp.zeros(count, np.int32)
    arrays = device.upload(features, np.float32), device.upload(labels, np.int32)
    device.loops("superpixels").compute_means(*arrays, means, positions, sizes)
    return means, positions, sizes


@cache
def _make_lab_tables() -> tuple[np.ndarray, np.ndarray]:
    """Lookup tables: each sRGB level's term of X, Y and Z in 0..65535, and CIE's cube root."""
    level = np.arange(256) / 255
    linear = np.where(level > 0.04045, ((level + 0.055) / 1.055) ** 2.4, level / 12.92)
    xyz_table = (_RGB_TO_XYZ / _RGB_TO_XYZ.sum(1, keepdims=True))[..., None] * linear * 65535
    t = np.arange(65536) / 65535
    curve = np.where(t > 0.008856, np.cbrt(t), 7.787 * t + 16 / 116) * _LAB_STEPS
    return xyz_table.astype(np.int32), curve.astype(np.float32)
