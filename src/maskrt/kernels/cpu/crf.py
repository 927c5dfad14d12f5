"""Gaussian filters: a permutohedral lattice over position and colour, and a plain blur.

A lattice point's key packs its first five coordinates, 12 bits each; the sixth follows from them.
Steps between points are then sums of keys, and no key is zero.
"""

import numpy as np

from maskrt.core.jit import jit, jit_fast

_ONES = sum(1 << 12 * axis for axis in range(5))
_ORIGIN = 2048 * _ONES
_STEPS = np.array([_ONES - (6 << 12 * axis if axis < 5 else 0) for axis in range(6)])


class Lattice:
    def __init__(self, image: np.ndarray, embedding: np.ndarray) -> None:
        height, width, _ = image.shape
        # Page faults would cost more than the arithmetic. NumPy backs one large block with huge
        # pages, and after it is freed malloc retains enough memory for this and later stages.
        # The last third only raises that amount, and is never accessed.
        block = np.empty((3, height * width, 6), np.uint32)
        self.points = block[0]
        self.weights = block[1].view(np.float32)
        rows = image.reshape(height, -1)
        rows.flags.writeable = False  # avoids a Numba specialisation for writable arrays
        # The table stores only ids, so it stays in the CPU cache. A noisy image needs a larger one.
        for bits in range(min(2 * height * width, 1 << 17).bit_length(), 40, 2):
            ids = np.zeros(1 << bits, np.uint32)
            keys = np.empty((1 << bits) // 3 + 1, np.int64)
            if count := _build_lattice(rows, embedding, keys, ids, self.points, self.weights):
                break
        self.neighbours = _find_neighbours(keys, ids, count)
        self.previous_values = np.zeros(height * width, np.float32)
        self.sums = np.zeros(count + 1)

    def filter_values(self, values: np.ndarray) -> np.ndarray:
        out = np.empty_like(values)
        _splat_changes(
            values.reshape(-1), self.points, self.weights, self.previous_values, self.sums
        )
        _blur_and_slice(
            self.sums.astype(np.float32),
            self.points,
            self.weights,
            self.neighbours,
            out.reshape(-1),
        )
        return out


@jit
def _hash_key(slot_count: int, key: int) -> np.uint64:
    return np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(36) & np.uint64(
        slot_count - 1
    )


@jit  # with fast math, cached and freshly compiled code round differently
def _locate_simplices(
    row: np.ndarray, y: int, embedding: np.ndarray, keys: np.ndarray, weights: np.ndarray
) -> None:
    """For a row of pixels, the keys and the barycentric weights of the simplex's six corners."""
    width = keys.shape[1]
    colour, offset = np.zeros((3, width), np.float32), np.empty((6, width), np.float32)
    for x in range(len(row) // 3):
        colour[0, x], colour[1, x], colour[2, x] = row[3 * x], row[3 * x + 1], row[3 * x + 2]
    excess, rank = np.zeros(width, np.int32), np.empty((6, width), np.int32)
    vertex_keys = np.full(width, _ORIGIN)
    for axis in range(6):
        scale, key_stride = np.float32(1 / 6), _ONES - _STEPS[axis]
        a, b, c, d, e = embedding[axis]
        for x in range(width):
            coordinate = (
                a * np.float32(np.int32(x))
                + b * np.float32(y)
                + c * colour[0, x]
                + d * colour[1, x]
            )
            coordinate = (coordinate + e * colour[2, x]) * scale
            nearest = np.rint(coordinate)
            offset[axis, x] = coordinate - nearest
            excess[x] += np.int32(nearest)
            vertex_keys[x] += np.int32(nearest) * key_stride
    for axis in range(6):
        for x in range(width):
            own_offset, axis_rank = offset[axis, x], excess[x]
            for other in range(6):
                axis_rank += (offset[other, x] > own_offset) | (
                    (offset[other, x] == own_offset) & (other < axis)
                )
            rank[axis, x] = axis_rank
    # Rounding may leave the hyperplane; correct the axes with the largest rounding errors.
    for axis in range(6):
        key_stride = _ONES - _STEPS[axis]
        for x in range(width):
            correction = np.int32(rank[axis, x] < 0) - np.int32(rank[axis, x] > 5)
            rank[axis, x] += 6 * correction
            offset[axis, x] -= np.float32(correction)
            vertex_keys[x] += correction * key_stride
    # Each next corner is one step along the axis with the next smallest offset.
    previous = np.empty(width, np.float32)
    for vertex in range(-1, 6):
        target_rank, key, weight = (5 - vertex) % 6, keys[max(vertex, 0)], weights[max(vertex, 0)]
        for x in range(width):
            coordinate, step = np.float32(0), 0
            for axis in range(6):
                is_match, value = rank[axis, x] == target_rank, offset[axis, x]
                coordinate, step = (
                    value if is_match else coordinate,
                    _STEPS[axis] if is_match else step,
                )
            key[x], weight[x] = vertex_keys[x], coordinate - previous[x]
            vertex_keys[x] += step if vertex >= 0 else 0
            previous[x] = coordinate - np.float32(vertex < 0)


@jit
def _build_lattice(
    image: np.ndarray,
    embedding: np.ndarray,
    keys: np.ndarray,
    ids: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
) -> int:
    """Find each pixel's six lattice points, numbered from 1. Returns the count, 0 on overflow."""
    width, count, slot_mask = image.shape[1] // 3, 0, np.uint64(len(ids) - 1)
    padded_shape = (6, (width + 31) // 32 * 32)  # a multiple of the SIMD width
    row_keys, row_weights = np.empty(padded_shape, np.int64), np.empty(padded_shape, np.float32)
    keys[0] = 0
    for y in range(len(image)):
        if count + 6 * width >= len(keys):
            return 0
        _locate_simplices(image[y], y, embedding, row_keys, row_weights)
        for x in range(width):
            pixel = np.uint64(y * width + x)
            for vertex in range(6):
                key = row_keys[vertex, x]
                bucket = _hash_key(len(ids), key)
                point = ids[bucket]
                if keys[point] != key:
                    slot = bucket
                    while point != 0 and keys[point] != key:
                        slot = slot + np.uint64(1) & slot_mask
                        point = ids[slot]
                    if point == 0:
                        count += 1
                        point, keys[count] = np.uint32(count), key
                    # Adjacent pixels look up the same key, so move it to the first probed slot.
                    ids[slot] = ids[bucket]
                    ids[bucket] = point
                points[pixel, vertex], weights[pixel, vertex] = point, row_weights[vertex, x]
    return count


@jit
def _find_neighbours(keys: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """Each point's two neighbours along each axis; a missing one is point 0, whose value is 0.

    Half of them are missing, unpredictably, so the loop is branchless: all lookups probe in step.
    """
    slot_mask = np.uint64(len(ids) - 1)
    neighbours, pending = np.zeros((6, count + 1, 2), np.uint32), np.empty(count, np.uint32)
    for axis in range(6):
        pairs, pending_count, probe_offset = neighbours[axis], count, np.uint64(0)
        for index in range(count):
            pending[index] = index + 1
        while pending_count:
            next_count = np.uint64(0)
            for index in range(pending_count):
                point = pending[index]
                key = keys[point] + _STEPS[axis]
                candidate = ids[_hash_key(len(ids), key) + probe_offset & slot_mask]
                candidate_key = keys[candidate]
                other = np.uint32(candidate * (candidate_key == key))
                pairs[point, 0], pairs[other, 1], pending[next_count] = other, point, point
                next_count += np.uint64((candidate_key != key) & (candidate_key != 0))
            pending_count, probe_offset = int(np.int64(next_count)), probe_offset + np.uint64(1)
        pairs[0, 1] = 0
    return neighbours


@jit_fast
def _splat_changes(
    values: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    previous_values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Accumulate the changes since the last call. Most pixels saturate early and are skipped."""
    for pixel in range(len(values)):
        change = values[pixel] - previous_values[pixel]
        if change != 0:
            previous_values[pixel] = values[pixel]
            for vertex in range(6):
                sums[points[pixel, vertex]] += weights[pixel, vertex] * change


@jit_fast
def _blur_and_slice(
    values: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    neighbours: np.ndarray,
    out: np.ndarray,
) -> None:
    blurred = np.empty_like(values)
    for axis in range(6):
        pairs = neighbours[axis]
        for point in range(len(values)):
            blurred[point] = values[point] + np.float32(0.5) * (
                values[pairs[point, 0]] + values[pairs[point, 1]]
            )
        values, blurred = blurred, values
    for pixel in range(len(out)):
        total = np.float32(0)
        for vertex in range(6):
            total += weights[pixel, vertex] * values[points[pixel, vertex]]
        out[pixel] = total


@jit_fast
def blur_separable(values: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """A separable filter, with zeros outside the image."""
    (height, width), radius = values.shape, len(taps) // 2
    out, line = np.zeros_like(values), np.empty(width + 2 * radius, np.float32)
    for y in range(height):
        line.fill(0)
        middle, target = line[radius:], out[y]
        for row in range(max(y - radius, 0), min(y + radius + 1, height)):
            source, tap = values[row], taps[row - y + radius]
            for x in range(width):
                middle[x] += tap * source[x]
        for shift in range(len(taps)):
            source, tap = line[shift:], taps[shift]
            for x in range(width):
                target[x] += tap * source[x]
    return out
