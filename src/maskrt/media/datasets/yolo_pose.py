"""Distinguishes YOLO pose lines from polygon lines, in a dataset without `kpt_shape`."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from maskrt.core.errors import MaskrtError

_SAMPLE_ROW_COUNT = 200
_MAX_KEYPOINTS = 200  # whole-body poses have 133
_BOX_TOLERANCE = 0.05  # in normalized coordinates


def infer_keypoint_shape(
    rows: Iterable[np.ndarray], label_directory: Path
) -> tuple[int, int] | None:
    """Return (keypoint count, 3) for pose labels, or None for boxes and polygons.

    Each row holds a line's values after its class. Raises MaskrtError if they are ambiguous.
    """
    sample = [row for row in islice(rows, _SAMPLE_ROW_COUNT) if len(row) > 5]
    if len({len(row) for row in sample}) != 1 or not np.isfinite(sample).all():
        return None
    values = np.array(sample)
    for dimension_count in (3, 2):
        keypoint_count, score_count = divmod(values.shape[1] - 4, dimension_count)
        if score_count > 1 or not 0 < keypoint_count <= _MAX_KEYPOINTS:
            continue
        keypoints = values[:, 4 : values.shape[1] - score_count]
        keypoints = keypoints.reshape(len(values), keypoint_count, dimension_count)
        fits_boxes = _are_inside_boxes(values[:, :4], keypoints[..., :2]).mean() >= 0.8
        flags = keypoints[..., 2:]
        has_visibility_flags = flags.size and np.isin(flags, (0, 1, 2)).all()
        # No coordinate is 2, but a polygon that touches the image's edge has zeros and ones.
        if has_visibility_flags and (flags.max() == 2 or (fits_boxes and not score_count)):
            return keypoint_count, 3
        if fits_boxes and np.mean([_intersects_itself(row) for row in values]) > 0.5:
            raise MaskrtError(
                f"the lines in {label_directory} look like boxes with keypoints, and as polygons "
                f"they intersect themselves; if they are poses, add `kpt_shape: [{keypoint_count}, "
                f"{dimension_count}]` to the dataset's data.yaml"
            )
    return None


def _are_inside_boxes(boxes: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """For each cxcywh box: whether it is in the image, and contains its labelled keypoints."""
    centers = boxes[:, None, :2]
    half_sizes = boxes[:, None, 2:] / 2
    is_in_image = np.abs(centers - 0.5) + half_sizes <= 0.5 + _BOX_TOLERANCE
    is_in_box = np.abs(keypoints - centers) <= half_sizes + _BOX_TOLERANCE
    return (is_in_image & (is_in_box | (keypoints <= 0))).all(axis=(1, 2))


def _intersects_itself(row: np.ndarray) -> bool:
    starts = row[: len(row) // 2 * 2].reshape(-1, 2)
    ends = np.roll(starts, -1, axis=0)
    edges = (ends - starts)[:, None]

    def compute_sides(points: np.ndarray) -> np.ndarray:
        offsets = points[None] - starts[:, None]
        return edges[..., 0] * offsets[..., 1] - edges[..., 1] * offsets[..., 0]

    straddles = compute_sides(starts) * compute_sides(ends) < -1e-12  # [i, j]: edge j, line i
    return bool((straddles & straddles.T).any())
