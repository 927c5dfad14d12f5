import numpy as np

from maskrt.core.intrinsics import prefetch
from maskrt.core.jit import jit, jit_fast


@jit
def convert_to_lab(
    image: np.ndarray, xyz_table: np.ndarray, curve: np.ndarray, lab: np.ndarray
) -> None:
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            r, g, b = image[row, column, 0], image[row, column, 1], image[row, column, 2]
            x = curve[np.uint32(xyz_table[0, 0, r] + xyz_table[0, 1, g] + xyz_table[0, 2, b])]
            y = curve[np.uint32(xyz_table[1, 0, r] + xyz_table[1, 1, g] + xyz_table[1, 2, b])]
            z = curve[np.uint32(xyz_table[2, 0, r] + xyz_table[2, 1, g] + xyz_table[2, 2, b])]
            lab[0, row, column] = np.rint(np.float32(116) * y)
            lab[1, row, column] = np.rint(np.float32(500) * (x - y))
            lab[2, row, column] = np.rint(np.float32(200) * (y - z))


@jit
def cluster_pixels(
    lab: np.ndarray,
    rows: int,
    columns: int,
    spatial_weight: np.float32,
    iterations: int,
    assignments: np.ndarray,
) -> None:
    """k-means initialised on a grid; a pixel is assigned to the nearest of nine nearby centres."""
    _, height, width = lab.shape
    cell_count = rows * columns
    # Each cell's pixels are contiguous, as L, a, b, x, y, 1, padded to the SIMD width.
    tile_capacity = (-(-height // rows) * -(-width // columns) + 63) // 64 * 64
    tiles, tile_labels = (
        np.zeros((cell_count, 6, tile_capacity), np.float32),
        np.empty((cell_count, tile_capacity), np.int32),
    )
    sizes, sums = np.zeros(cell_count, np.int64), np.zeros((cell_count, 6))
    for y in range(height):
        for column in range(columns):
            cell = y * rows // height * columns + column
            start, stop = -(-column * width // columns), -(-(column + 1) * width // columns)
            for x in range(np.uint64(start), np.uint64(stop)):
                offset = np.uint64(sizes[cell] - start) + x
                for plane in range(3):
                    tiles[cell, plane, offset] = lab[plane, y, x]
                tiles[cell, 3, offset], tiles[cell, 4, offset], tile_labels[cell, offset] = (
                    x,
                    y,
                    cell,
                )
            sizes[cell] += stop - start
    for cell in range(cell_count):
        tiles[cell, 5].fill(1)
        for i in range(sizes[cell]):
            for component in range(6):
                sums[cell, component] += tiles[cell, component, i]

    centres, moved = np.zeros((cell_count, 5), np.float32), np.ones(cell_count, np.bool_)
    candidates, choices = np.empty(9, np.int32), np.empty(tile_capacity, np.int32)
    for _ in range(iterations):
        for cell in range(cell_count):
            for component in range(5 if sums[cell, 5] else 0):
                centres[cell, component] = sums[cell, component] / sums[cell, 5]
        stale, moved = moved, np.zeros(cell_count, np.bool_)
        for cell in range(cell_count):
            changed = False
            for n in range(9):
                row = min(max(cell // columns + n // 3 - 1, 0), rows - 1)
                candidates[n] = row * columns + min(max(cell % columns + n % 3 - 1, 0), columns - 1)
                changed |= stale[candidates[n]]
            if not changed:  # as in most of a masked background
                continue
            _assign_nearest(tiles[cell], centres, candidates, spatial_weight, choices)
            for i in range(sizes[cell]):
                old, new = np.uint32(tile_labels[cell, i]), np.uint32(choices[i])
                if new != old:  # the sums are integers, so incremental updates are exact
                    for component in range(6):
                        sums[old, component] -= tiles[cell, component, i]
                        sums[new, component] += tiles[cell, component, i]
                    tile_labels[cell, i], moved[old], moved[new] = new, True, True
    for cell in range(cell_count):
        for i in range(sizes[cell]):
            assignments[np.uint32(tiles[cell, 4, i]), np.uint32(tiles[cell, 3, i])] = tile_labels[
                cell, i
            ]


@jit_fast
def _assign_nearest(
    tile: np.ndarray,
    centres: np.ndarray,
    candidates: np.ndarray,
    spatial_weight: np.float32,
    choices: np.ndarray,
) -> None:
    best = np.full(len(choices), np.inf, np.float32)
    for candidate in candidates:
        lightness, a, b, x, y = centres[candidate]
        for i in range(len(best)):
            p, q, r = tile[0, i] - lightness, tile[1, i] - a, tile[2, i] - b
            dx, dy = tile[3, i] - x, tile[4, i] - y
            distance = p * p + q * q + r * r + spatial_weight * (dx * dx + dy * dy)
            current, min_distance = choices[i], best[i]
            choices[i] = candidate if distance < min_distance else current
            best[i] = distance if distance < min_distance else min_distance


@jit
def _find_root(parents: np.ndarray, pixel: int) -> int:
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel


@jit
def label_components(labels: np.ndarray, roots: np.ndarray) -> None:
    height, width = labels.shape
    for y in range(height):
        for x in range(width):
            pixel, label = y * width + x, labels[y, x]
            continues_run = x > 0 and labels[y, x - 1] == label
            roots[pixel] = roots[pixel - 1] if continues_run else pixel
            # Two overlapping runs need a union only at the start of the overlap.
            if (
                y
                and labels[y - 1, x] == label
                and not (continues_run and labels[y - 1, x - 1] == label)
            ):
                a, b = _find_root(roots, pixel), _find_root(roots, pixel - width)
                roots[max(a, b)] = min(a, b)
    for pixel in range(len(roots)):
        roots[pixel] = roots[roots[pixel]]


@jit
def merge_small_regions(roots: np.ndarray, width: int, min_size: int, is_root: np.ndarray) -> None:
    """Merge each region under `min_size` into the one before it; `is_root` marks those left."""
    is_root.fill(0)
    for pixel in range(len(roots)):
        is_root[roots[pixel]] += 1
    for pixel in range(len(roots)):
        is_root[pixel] = pixel == 0 or is_root[pixel] >= min_size
        if roots[pixel] != pixel:
            roots[pixel] = roots[roots[pixel]]
        elif not is_root[pixel]:
            roots[pixel] = roots[pixel - (1 if pixel % width else width)]


@jit_fast
def compute_means(
    features: np.ndarray,
    labels: np.ndarray,
    means: np.ndarray,
    positions: np.ndarray,
    sizes: np.ndarray,
) -> None:
    channels, height, width = features.shape
    runs, run_count = np.empty((height * width, 3), np.uint32), 0  # label, first pixel, length
    position_sums = np.zeros((len(sizes), 2))
    for y in range(height):
        start = 0
        for x in range(1, width + 1):
            label = labels[y, start]
            if x == width or labels[y, x] != label:
                if 0 <= label < len(sizes):
                    runs[run_count, 0], runs[run_count, 1], runs[run_count, 2] = (
                        label,
                        y * width + start,
                        x - start,
                    )
                    run_count += 1
                    sizes[label] += x - start
                    position_sums[label, 0] += (x - start) * (x + start) / 2 / width
                    position_sums[label, 1] += (x - start) * (y + 0.5) / height
                start = x
    # Process eight channels per run loop, because its trip count defeats branch prediction.
    planes, sums, last = (
        features.reshape(channels, -1),
        np.zeros((len(sizes), channels + 7)),
        channels - 1,
    )
    address = features.ctypes.data
    for c in range(0, channels, 8):
        p0, p1, p2, p3 = (
            planes[c],
            planes[min(c + 1, last)],
            planes[min(c + 2, last)],
            planes[min(c + 3, last)],
        )
        p4, p5 = planes[min(c + 4, last)], planes[min(c + 5, last)]
        p6, p7 = planes[min(c + 6, last)], planes[min(c + 7, last)]
        for run in range(run_count):
            for plane in range(c, min(c + 8, channels)):  # too short for hardware prefetch
                next_address = address + np.uintp(
                    4 * (plane * height * width + runs[min(run + 8, run_count - 1), 1])
                )
                prefetch(next_address)
                prefetch(next_address + np.uintp(64))
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = np.float32(0)
            for i in range(np.uint64(runs[run, 1]), np.uint64(runs[run, 1] + runs[run, 2])):
                s0, s1, s2, s3 = s0 + p0[i], s1 + p1[i], s2 + p2[i], s3 + p3[i]
                s4, s5, s6, s7 = s4 + p4[i], s5 + p5[i], s6 + p6[i], s7 + p7[i]
            for offset, part in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                sums[runs[run, 0], c + offset] += part
    for label in range(len(sizes)):
        for c in range(channels if sizes[label] else 0):
            means[label, c] = sums[label, c] / sizes[label]
        for axis in range(2 if sizes[label] else 0):
            positions[label, axis] = position_sums[label, axis] / sizes[label]
