"""Masks for boxes that the caller supplies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_pixel_windows
from maskrt.core.masks import Masks
from maskrt.kernels.resize import shrink
from maskrt.kernels.shapes import combine_atoms, paste_masks, to_column_major
from maskrt.media.images import ImageLike, read_image
from maskrt.runtime.engines import Engine
from maskrt.runtime.settings import MAX_INSTANCES

_MARGIN = 0.15  # of a box's sides; slightly larger than the margin that the head samples
_WINDOW_SCALE = 1.125  # the side that a box and its margin are resized to, over `crop_size`
_BATCH_SIZE = 32


class BoxPrompts(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray  # (N, 4) float32 xyxy, inside the image
    class_ids: np.ndarray


class ScoredMasks(NamedTuple):
    masks: Masks
    predicted_ious: np.ndarray  # for each mask, an estimate of its IoU with the true mask


class BoxMasker:
    """Crops each box from the source image, so that a small object keeps its resolution."""

    def __init__(
        self, head: Engine, dictionary: np.ndarray, crop_size: int, iou_weights: Sequence[float]
    ) -> None:
        """`crop_size` is the side of `head`'s crops. `iou_weights` weigh `compute_iou_features`."""
        self._iou_weights = np.array(iou_weights)
        self._head = head
        self._dictionary = to_column_major(dictionary)
        self._window_size = round(crop_size * _WINDOW_SCALE)

    def __call__(self, image: ImageLike, boxes: ArrayLike) -> Masks:
        pixels = read_image(image)
        size = pixels.shape[0], pixels.shape[1]
        clipped = _validate_boxes(boxes, size)
        shapes = self.predict_shapes(pixels, clipped, np.zeros(len(clipped), np.int32))
        return paste_masks(shapes, clipped, size)

    def predict_scored_masks(self, prompts: BoxPrompts) -> ScoredMasks:
        shapes = self.predict_shapes(*prompts)
        masks = paste_masks(shapes, prompts.boxes, prompts.image.shape[:2])
        ious = compute_iou_features(shapes, prompts.boxes) @ self._iou_weights
        return ScoredMasks(masks, ious.clip(0, 1))

    def predict_shapes(
        self, pixels: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray
    ) -> np.ndarray:
        """For xyxy `boxes` inside the image, (N, h, w) maps from -1 (background) to 1 (object)."""
        margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * _MARGIN + 1
        windows = compute_pixel_windows(boxes + margins * [-1, -1, 1, 1], pixels.shape[:2])
        origins = np.tile(windows[:, :2], 2)
        extents = np.tile(windows[:, 2:] - windows[:, :2], 2)
        normalized_boxes = ((boxes - origins) / extents).astype(np.float32)[:, None]
        coefficients = np.empty((len(boxes), len(self._dictionary)), np.float32)
        for start in range(0, len(boxes), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            inputs = {
                "image": _crop_windows(pixels, windows[rows], self._window_size),
                "kept_boxes": normalized_boxes[rows],
                "kept_classes": class_ids[rows, None].astype(np.int32),
            }
            coefficients[rows] = self._head(inputs)["kept_coefficients"][:, 0]
        return combine_atoms(coefficients, self._dictionary).transpose(0, 2, 1)


def compute_iou_features(shapes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """For each mask: its expected IoU, the inverse of its size in pixels, and a constant.

    The expectation reads each value of `shapes` as a probability. The size accounts for the
    rounding of a small mask's outline to pixels.
    """
    is_inside = shapes > 0
    probabilities = ((shapes + 1) / 2).clip(0, 1)
    intersections = (probabilities * is_inside).sum(axis=(1, 2))
    unions = np.maximum(probabilities, is_inside).sum(axis=(1, 2))
    areas = is_inside.mean(axis=(1, 2)) * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    columns = intersections / unions.clip(1), (areas + 4) ** -0.5, np.ones(len(shapes))
    return np.stack(columns, axis=1)


def _crop_windows(pixels: np.ndarray, windows: np.ndarray, window_size: int) -> np.ndarray:
    crops = np.empty((len(windows), 3, window_size, window_size), np.uint8)
    for crop, (left, top, right, bottom) in zip(crops, windows, strict=True):
        # Subsampling a large window avoids copying all of it.
        y_step = (bottom - top) // (6 * window_size) or 1
        x_step = (right - left) // (6 * window_size) or 1
        rows = slice(top + y_step // 2, bottom, y_step)
        columns = slice(left + x_step // 2, right, x_step)
        shrink(pixels[rows, columns], crop)
    return crops


def _validate_boxes(box_values: ArrayLike, size: tuple[int, int]) -> np.ndarray:
    """The boxes, clipped to the image."""
    try:
        boxes = np.asarray(box_values, np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskrtError(f"expected boxes as (N, 4) numbers on the CPU: {error}") from error
    if boxes.size == 0:
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or len(boxes) > MAX_INSTANCES:
        raise MaskrtError(f"expected boxes as (N, 4), {MAX_INSTANCES} at most; got {boxes.shape}")
    if boxes.max() <= 1 < min(size):
        raise MaskrtError("the boxes are all within 0..1; give them in pixels, as xyxy")
    clipped = boxes.clip(0, np.array(size[::-1] * 2, np.float32))
    is_valid = np.isfinite(boxes).all(1) & (clipped[:, 2:] > clipped[:, :2]).all(1)
    if not is_valid.all():
        raise MaskrtError(
            f"box {is_valid.argmin()}, {boxes[is_valid.argmin()].tolist()}, covers nothing of the "
            f"{size[1]}x{size[0]} image; expected left, top, right and bottom, in pixels"
        )
    return clipped
