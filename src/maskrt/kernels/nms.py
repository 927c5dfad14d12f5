"""Class-aware non-maximum suppression."""

from typing import Any, NamedTuple

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.kernels.device import Array, get_device, require_shape


class Kept(NamedTuple):
    """Detections of each image by descending score."""

    boxes: Array  # (B, limit, 4) float32
    scores: Array  # (B, limit) float32
    class_ids: Array  # (B, limit) int32
    indices: Array  # (B, limit) int32, into the candidates
    counts: Array  # (B,) int32


def nms(boxes: Array, scores: Array, conf: float, iou: float, limit: int) -> Kept:
    """Greedy NMS over (B, A, 4) xyxy `boxes` and (B, C, A) `scores`, the layout of ONNX's NMS.

    Every (class, candidate) pair that scores above `conf` is considered. A pair is suppressed if
    its IoU with a higher-scoring one of its class exceeds `iou`. Ties go to the lower class, then
    the lower index. Rows past an image's count are zero.
    """
    device = get_device(scores)
    require_shape("scores", scores, "B", "C", "A")
    batch_size, _, candidate_count = scores.shape
    require_shape("boxes", boxes, batch_size, candidate_count, 4)
    if not (conf >= 0 and limit >= 1):
        raise MaskrtError(f"expected conf >= 0 and limit >= 1, got conf={conf} and limit={limit}")
    options = device.loops("nms").upload_options([CallOptions(conf, iou, limit)] * batch_size)
    return suppress_candidates(boxes, scores, options, None, limit, device.xp.zeros)


def suppress_candidates(
    boxes: Array, scores: Array, options: Any, frames: Any, row_capacity: int, allocate: Any = None
) -> Kept:
    """`nms` on valid arguments, with a batch's `options`. Rows past the counts are not written.

    With the batch's `frames`, a box that has no area inside its image is no candidate.
    """
    device = get_device(scores)
    allocate = allocate or device.xp.empty
    shape = len(scores), row_capacity
    kept = Kept(
        allocate((*shape, 4), np.float32),
        allocate(shape, np.float32),
        allocate(shape, np.int32),
        allocate(shape, np.int32),
        allocate(len(scores), np.int32),
    )
    boxes = device.upload(boxes, np.float32)
    scores = device.upload(scores, np.float32)
    device.loops("nms").run_nms(boxes, scores, options, frames, *kept)
    return kept
