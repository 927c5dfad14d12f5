from functools import partial

import numpy as np

from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device

_launch = partial(launch_kernel, "superpixels")


def convert_to_lab(image: Array, xyz_table: Array, curve: Array, lab: Array) -> None:
    pixel_count = image.size // 3
    _launch(
        "convert_to_lab", (count_blocks(pixel_count),), image, pixel_count, xyz_table, curve, lab
    )


def cluster_pixels(
    lab: Array,
    rows: int,
    columns: int,
    spatial_weight: np.float32,
    iterations: int,
    assignments: Array,
) -> None:
    xp = get_cuda_device().xp
    cell_count = rows * columns
    grid = (count_blocks(assignments.size),)
    centres = xp.zeros((cell_count, 5), np.float32)
    sums = xp.zeros((cell_count, 6), np.uint64)
    inputs = lab, *assignments.shape, centres, rows, columns, spatial_weight
    _launch("assign_pixels", grid, *inputs, 1, assignments, sums)
    for _ in range(iterations):
        _launch("update_centres", (count_blocks(cell_count),), sums, cell_count, centres)
        _launch("assign_pixels", grid, *inputs, 0, assignments, sums)


def label_components(labels: Array, roots: Array) -> None:
    parents = get_cuda_device().xp.empty_like(roots)
    grid = (count_blocks(roots.size),)
    _launch("link_runs", (count_blocks(len(labels)),), labels, *labels.shape, parents)
    _launch("link_rows", grid, labels, roots.size, labels.shape[1], parents)
    _launch("find_roots", grid, parents, roots.size, roots)


def merge_small_regions(roots: Array, width: int, min_size: int, is_root: Array) -> None:
    xp = get_cuda_device().xp
    grid = (count_blocks(roots.size),)
    sizes = xp.zeros_like(roots)
    parents = xp.empty_like(roots)
    _launch("count_sizes", grid, roots, roots.size, sizes)
    _launch("link_small_regions", grid, roots, sizes, roots.size, width, min_size, parents, is_root)
    _launch("find_roots", grid, parents, roots.size, roots)


def compute_means(
    features: Array, labels: Array, means: Array, positions: Array, sizes: Array
) -> None:
    boxes = get_cuda_device().xp.zeros((len(sizes), 4), np.int32)
    _launch(
        "compute_bounds", (count_blocks(labels.size),), labels, *labels.shape, len(sizes), boxes
    )
    grid = len(sizes), count_blocks(len(features))
    _launch(
        "compute_means", grid, features, *features.shape, labels, boxes, means, positions, sizes
    )
