"""Mapping between source and network input coordinates, and from boxes to pixel ranges."""

from typing import NamedTuple

import numpy as np

from maskrt.core.manifest import Preprocessing


class Placement(NamedTuple):
    """The rectangle of the network's input that the source image is resized into."""

    left: int
    top: int
    width: int
    height: int


def compute_canvas(source: tuple[int, int], spec: Preprocessing) -> tuple[int, int]:
    """The (height, width) of the network's input: with a `stride`, the smallest that fits."""
    if spec.stride is None:
        return spec.height, spec.width
    height, width = _compute_resized_size(source, spec)
    return height + -height % spec.stride, width + -width % spec.stride


def compute_placement(source: tuple[int, int], spec: Preprocessing) -> Placement:
    """`source` is the image's (height, width)."""
    height, width = _compute_resized_size(source, spec)
    if spec.anchor == "top_left":
        return Placement(0, 0, width, height)
    canvas = compute_canvas(source, spec)
    return Placement((canvas[1] - width) // 2, (canvas[0] - height) // 2, width, height)


def _compute_resized_size(source: tuple[int, int], spec: Preprocessing) -> tuple[int, int]:
    rows, columns = source
    if not (spec.letterbox or spec.stride):
        return spec.height, spec.width
    if not spec.letterbox or spec.rounding == "nearest":
        # Without a letterbox, the image is stretched to the nearest multiples of the stride.
        step = 1 if spec.letterbox else spec.stride or 1
        scale = min(spec.height / rows, spec.width / columns) / step
        return step * max(round(rows * scale), 1), step * max(round(columns * scale), 1)
    if spec.width * rows < spec.height * columns:
        return max(rows * spec.width // columns, 1), spec.width
    return spec.height, max(columns * spec.height // rows, 1)


def to_source_boxes(boxes: np.ndarray, placement: Placement, source: tuple[int, int]) -> np.ndarray:
    """Convert boxes from network input pixels to source pixels, clipped to the source."""
    limit = np.array([source[1], source[0]] * 2, np.float64)
    normalized = (boxes - np.array([placement.left, placement.top] * 2)) / np.array(
        [placement.width, placement.height] * 2
    )
    return (normalized.clip(0, 1) * limit).astype(np.float32)


def to_unit_boxes(boxes: np.ndarray, placement: Placement, canvas: tuple[int, int]) -> np.ndarray:
    """Clip boxes to `placement` and normalise them by the input size, as mask heads expect."""
    start = np.array([placement.left, placement.top] * 2, np.float32)
    stop = start + np.array([placement.width, placement.height] * 2, np.float32)
    return boxes.clip(start, stop) / np.array([canvas[1], canvas[0]] * 2, np.float32)


def compute_pixel_windows(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """For each box, the integer xyxy range of pixels whose centres it contains; never empty."""
    limit = np.array([size[1], size[0]])
    windows = np.ceil(boxes.astype(np.float64) - 0.5)
    start, stop = windows[:, :2], windows[:, 2:]
    # A box that contains no pixel centre gets the pixel that contains its own centre.
    is_empty = stop <= start
    start[is_empty] = np.floor((boxes[:, :2] + boxes[:, 2:]) / 2)[is_empty]
    start[:] = start.clip(0, limit - 1)
    stop[:] = stop.clip(start + 1, limit)
    return windows.astype(np.int32)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU of every xyxy box in `first` with every one in `second`."""
    # One coordinate at a time, because NumPy is slow over an axis of length 2.
    a0, a1, a2, a3 = first.T[:, :, None]
    b0, b1, b2, b3 = second.T[:, None]
    width, height = np.minimum(a2, b2) - np.maximum(a0, b0), np.minimum(a3, b3) - np.maximum(a1, b1)
    intersection = np.maximum(width, 0) * np.maximum(height, 0)
    return intersection / np.maximum(
        (a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - intersection, 1e-12
    )
