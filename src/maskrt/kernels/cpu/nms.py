from collections.abc import Sequence

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.jit import jit
from maskrt.kernels.resize import ResizePlan

_BLOCK = 256  # scores that one vectorised count covers; nearly every block has none above conf


@jit
def _collect_keys(scores: np.ndarray, class_ids: np.ndarray, conf: float) -> np.ndarray:
    """A key for each (class, candidate) pair above `conf`. Ascending keys are descending scores."""
    threshold, candidate_count = np.float32(conf), scores.shape[1]
    block_counts = np.empty((len(class_ids), -(-candidate_count // _BLOCK)), np.int32)
    key_count = np.int64(0)
    for row, class_id in enumerate(class_ids):
        for block in range(block_counts.shape[1]):
            values, count = scores[class_id][block * _BLOCK : (block + 1) * _BLOCK], np.int32(0)
            for index in range(len(values)):
                count = np.int32(count + np.int32(values[index] > threshold))
            block_counts[row, block] = count
            key_count += count
    keys = np.empty(key_count, np.int64)
    for row, class_id in enumerate(class_ids):
        for block in range(block_counts.shape[1]):
            index, stop = block * _BLOCK, key_count - block_counts[row, block]
            while key_count > stop:
                if scores[class_id, index] > threshold:
                    key_count -= 1
                    # Positive floats order like their bit patterns.
                    bits = np.int64(np.float32(scores[class_id, index]).view(np.int32))
                    keys[key_count] = class_id * candidate_count + index - (bits << 32)
                index += 1
    return keys


@jit
def _exceeds_iou(a: np.ndarray, b: np.ndarray, iou: np.float32) -> bool:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return False
    intersection = width * height
    return intersection > iou * (
        (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    )


@jit
def _overlaps_image(box: np.ndarray, placement: tuple[int, int, int, int]) -> bool:
    """False for NaN."""
    left, top, width, height = placement
    has_width = box[2] > box[0] and box[2] > left and box[0] < left + width
    return has_width and box[3] > box[1] and box[3] > top and box[1] < top + height


@jit
def _suppress_sorted(
    keys: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    image: int,
    placement: tuple[int, int, int, int] | None,
    iou: float,
    limit: int,
    kept_boxes: np.ndarray,
    kept_scores: np.ndarray,
    class_ids: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Visit (class, candidate) pairs by descending score; compare each with the kept ones."""
    count = 0
    for key in keys:
        class_id, index = divmod(key & 0xFFFFFFFF, boxes.shape[1])
        box = boxes[image, index]
        if placement is not None and not _overlaps_image(box, placement):
            continue
        for kept in range(count):
            if class_ids[image, kept] == class_id and _exceeds_iou(
                kept_boxes[image, kept], box, np.float32(iou)
            ):
                break
        else:
            class_ids[image, count], indices[image, count] = class_id, index
            kept_scores[image, count] = scores[image, class_id, index]
            for side in range(4):
                kept_boxes[image, count, side] = box[side]
            count += 1
            if count == limit:
                break
    counts[image] = count


def upload_options(options: Sequence[CallOptions]) -> Sequence[CallOptions]:
    return options


def run_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    options: Sequence[CallOptions],
    frames: Sequence[tuple[np.ndarray, ResizePlan]] | None,
    *kept: np.ndarray,
) -> None:
    for image, image_options in enumerate(options):
        _, iou, limit, selected_ids, _ = image_options
        class_ids = (
            np.arange(scores.shape[1]) if selected_ids is None else np.array(selected_ids, np.int64)
        )
        keys = _collect_keys(scores[image], class_ids, float(image_options.min_score))
        keys.sort()  # NumPy's integer sort is vectorised, and Numba's is not
        placement = (*frames[image][1].placement,) if frames else None
        _suppress_sorted(keys, boxes, scores, image, placement, float(iou), limit, *kept)
