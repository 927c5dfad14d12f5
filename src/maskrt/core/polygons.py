"""Traces the polygons of a packed mask, in time proportional to its perimeter.

The outline consists of the unit edges between foreground and background pixels. The horizontal
edges are the ends of the mask's vertical runs: edge 2 i is the top of run i, and edge 2 i + 1 its
bottom. An outer ring runs clockwise, so a top edge points right and a bottom edge points left.

A candidate vertex is a row of (x, y, edge direction x, edge direction y, is_fixed). It is the
midpoint of an edge, so that a diagonal staircase is a straight line.
"""

from itertools import pairwise

import numpy as np

from maskrt.core import packed
from maskrt.core.jit import jit

_COLUMN_SHIFT = 32  # a run end is x << 32 | y, so no run continues in the next column
_MIN_CORNER_RUN = 3  # two straight runs of this many edges meet in a corner that is not bevelled
# The distance that a side may move along a pixel edge's normal. The pixel's centre is at 0.5.
_LOSSLESS_OFFSET = 0.49


def trace_rings(words: np.ndarray, window: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """One (N, 2) ring for each 8-connected part. A zero-width cut joins each hole to its part."""
    ends, count = packed.find_run_ends(words, window, 1 << _COLUMN_SHIFT)
    vertices, offsets = _trace_rings(ends[:count], tolerance)
    return [vertices[start:stop] for start, stop in pairwise(offsets.tolist())]


def merge_rings(rings: list[np.ndarray]) -> list[np.ndarray]:
    """Join the rings into at most one, with a zero-width bridge from each to the next."""
    if len(rings) < 2:
        return rings
    outward: list[np.ndarray] = []
    backward: list[np.ndarray] = []
    ring = rings[0]
    for next_ring in rings[1:]:
        entry = _find_nearest(next_ring, ring.mean(axis=0))
        departure = _find_nearest(ring, next_ring[entry])
        entry = _find_nearest(next_ring, ring[departure])
        outward.append(ring[: departure + 1])
        backward += [ring[:1], ring[departure:]]
        ring = np.roll(next_ring, -entry, axis=0)
    return [np.concatenate([*outward, ring, ring[:1], *backward[:0:-1]])]


def _find_nearest(ring: np.ndarray, point: np.ndarray) -> int:
    return int(np.square(ring - point).sum(axis=1).argmin())


@jit
def _link_edges(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The index of the next horizontal edge along the outline, for each horizontal edge.

    Between two columns, the edges of both columns in order of y pair up as the ends of the
    outline's vertical segments.
    """
    count = len(xs)
    successors = np.empty(count, np.uint32)
    left = left_stop = 0
    x = xs[0] if count else 0  # of the right column
    while left < count:
        right = right_stop = left_stop
        while right_stop < count and xs[right_stop] == x:
            right_stop += 1
        pending = -1
        while left < left_stop or right < right_stop:
            # At equal y a top edge comes first, which connects diagonal neighbours.
            is_left = right == right_stop or (
                left < left_stop and 2 * ys[left] + left % 2 <= 2 * ys[right] + right % 2
            )
            edge = left if is_left else right
            left, right = left + is_left, right + (not is_left)
            if pending < 0:
                pending = edge
                continue
            if is_left == (edge % 2 == 0):  # `edge` points towards this pair of columns' border
                successors[edge] = pending
            else:
                successors[pending] = edge
            pending = -1
        left_stop, x = right_stop, x + 1
    return successors


@jit
def _follow_outline(
    xs: np.ndarray,
    ys: np.ndarray,
    successors: np.ndarray,
    is_cut: np.ndarray,
    start: int,
    points: np.ndarray,
) -> int:
    """Write the candidate vertices of the part that has the edge `start`; return their count."""

    def append_point(count: int, x: float, y: float, dx: int, dy: int) -> int:
        row = np.uint64(count)
        points[row, 0], points[row, 1], points[row, 2], points[row, 3] = x, y, dx, dy
        points[row, 4] = dx == dy  # the ends of a cut have no direction
        return count + 1

    edge, count, run_length = start, 0, 0
    while edge != start or not count:
        if is_cut[edge // 2]:  # along the vertical run, into a hole or out of it
            count = append_point(count, xs[edge] + 0.5, ys[edge], 0, 0)
            edge, run_length = edge ^ 1, 0
            count = append_point(count, xs[edge] + 0.5, ys[edge], 0, 0)
        else:  # of a horizontal run, only the first and last points remain
            run_length += 1
            dx = 1 - 2 * (edge % 2)
            count = append_point(count - (run_length > 2), xs[edge] + 0.5, ys[edge], dx, 0)
        x, y = xs[edge] + 1 - edge % 2, ys[edge]
        edge = successors[edge]
        if ys[edge] != y:
            dy, run_length = 1 if ys[edge] > y else -1, 0
            count = append_point(count, x, y + dy / 2, 0, dy)
            if ys[edge] != y + dy:
                count = append_point(count, x, ys[edge] - dy / 2, 0, dy)
    return count


@jit
def _restore_corners(points: np.ndarray) -> None:
    """Move the two midpoints between two long runs onto their corner. The ring is closed."""
    count = len(points) - 1
    starts_long_run = np.empty(count, np.bool_)
    for index in range(count):
        dx, dy = points[index, 2], points[index, 3]
        x, y = points[index + 1, 0] - points[index, 0], points[index + 1, 1] - points[index, 1]
        starts_long_run[index] = x * dx + y * dy >= _MIN_CORNER_RUN - 1
    for index in range(count):
        if starts_long_run[index] & starts_long_run[index - 2]:
            for axis in range(2):
                points[index, axis] -= points[index, 2 + axis] / 2
                points[index, 2 + axis] = 0
            points[(index - 1) % count] = points[index]
    points[count] = points[0]


@jit
def _simplify_span(
    points: np.ndarray, start: int, stop: int, tolerance: float, stack: np.ndarray
) -> None:
    """Set is_fixed on the points that Douglas-Peucker keeps between `start` and `stop`.

    The first 0.5 px of `tolerance` apply only as far as no pixel centre changes sides.
    """
    lossless_offset, slack = min(tolerance, _LOSSLESS_OFFSET), max(tolerance - 0.5, 0) + 1e-6
    stack[0, 0], stack[0, 1], stack[0, 2] = start, stop, 0
    size = 1
    while size:
        size -= 1
        first, last, depth = stack[size, 0], stack[size, 1], stack[size, 2]
        x0, y0 = np.float64(points[first, 0]), np.float64(points[first, 1])
        dx, dy = points[last, 0] - x0, points[last, 1] - y0
        length = np.sqrt(dx * dx + dy * dy)
        if not length:
            dy = length = 1.0
        # Unsigned, so that Numba emits no negative-index check.
        indices = range(np.uint64(first + 1), np.uint64(last))
        farthest, max_distance = first + 1, 0.0
        for index in indices:  # distances are multiplied by `length`
            x, y = points[index, 0] - x0, points[index, 1] - y0
            distance = abs(x * dy - y * dx)
            if distance > max_distance:
                farthest, max_distance = np.int64(index), distance
        # The first two levels always split, so that a small ring keeps an area.
        needs_split = max_distance > (depth >= 2) * (slack + lossless_offset) * length
        for index in indices:
            if needs_split:
                break
            x, y = points[index, 0] - x0, points[index, 1] - y0
            along = x * dx + y * dy
            distance = abs(x * dy - y * dx) + max(-along, along - length * length, 0)
            alignment = points[index, 2] * dx + points[index, 3] * dy
            needs_split = distance > slack * length + lossless_offset * alignment
        if needs_split:
            points[farthest, 4] = 1
            for span in ((first, farthest), (farthest, last)):
                stack[size, 0], stack[size, 1], stack[size, 2] = span[0], span[1], depth + 1
                size += span[1] - span[0] > 1


@jit
def _trace_rings(ends: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """The vertices of all rings, and the offset of each ring followed by the vertex count."""
    xs, ys = ends >> _COLUMN_SHIFT, ends & (1 << _COLUMN_SHIFT) - 1
    successors = _link_edges(xs, ys)
    # A contour's first edge is a top edge for a part, and a bottom edge for a hole. The run above
    # that bottom edge ends on a contour that is already connected to the part.
    is_visited, is_cut = np.zeros(len(ends), np.bool_), np.zeros(len(ends) // 2, np.bool_)
    starts, part_count = np.empty(len(ends) // 2, np.int64), 0
    for start in range(len(ends)):
        if is_visited[start]:
            continue
        if start % 2:
            is_cut[start // 2] = True
        else:
            starts[part_count] = start
            part_count += 1
        edge = np.uint32(start)
        while not is_visited[edge]:
            is_visited[edge] = True
            edge = successors[edge]
    capacity = 4 * len(ends) + 1
    points = np.empty((capacity, 5), np.float32)
    stack = np.empty((capacity, 3), np.int64)
    vertices, offsets = np.empty((capacity, 2), np.float32), np.zeros(part_count + 1, np.int64)
    size = 0
    for part in range(part_count):
        count = _follow_outline(xs, ys, successors, is_cut, starts[part], points) + 1
        points[count - 1] = points[0]
        _restore_corners(points[:count])
        points[0, 4] = points[count - 1, 4] = 1
        start = 0
        for stop in range(1, count):
            if points[stop, 4]:
                _simplify_span(points, start, stop, tolerance, stack)
                start = stop
        for index in range(count - 1):
            vertices[size, 0], vertices[size, 1] = points[index, 0], points[index, 1]
            size += points[index, 4] > 0
        offsets[part + 1] = size
    return vertices[:size].copy(), offsets
