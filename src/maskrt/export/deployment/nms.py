"""Greedy class-aware NMS from standard ONNX operators, with no data-dependent shape.

ONNX's NonMaxSuppression has a data-dependent output shape, for which TensorRT synchronises with
the host and which a CUDA graph cannot capture.
"""

from typing import NamedTuple

from onnx import TensorProto

from maskrt.export.graph.builder import Builder

_MIN_CANDIDATES = 1024
_CANDIDATES_PER_INSTANCE = 32
_MAX_CANDIDATES = 3800  # TensorRT's TopK takes k below 3,840
_MAX_IOU = 0.9999  # a kept box must suppress itself, despite rounding
_MAX_COORDINATE = 2.0**20  # areas must stay finite
_MIN_SIDE = 1e-3  # in input pixels


class KeptTensors(NamedTuple):
    """The names of tensors of K rows by descending score. Rows past an image's count are zero."""

    counts: str  # (B,) int32
    boxes: str  # (B, K, 4) float32, clipped to the image
    scores: str  # (B, K) float32
    class_ids: str  # (B, K) int32
    indices: str  # (B, K) int32, into the detector's candidates


def add_nms(
    op: Builder,
    boxes: str,
    scores: str,
    score_shape: tuple[int, int],
    bounds: str,
    conf: float,
    iou: float,
    max_instances: int,
) -> KeptTensors:
    """Add the equivalent of `kernels.nms` for (B, A, 4) `boxes` and (B, C, A) `scores`.

    `score_shape` is (C, A). Only the highest-scoring (class, candidate) pairs are considered.
    `bounds` broadcasts to (B, 1, 4), the corners that each image's boxes are clipped to.
    """
    pair_limit = min(
        max(_MIN_CANDIDATES, _CANDIDATES_PER_INSTANCE * max_instances), _MAX_CANDIDATES
    )
    scores, class_ids, indices = _add_top_pairs(op, scores, score_shape, pair_limit)
    pair_count = min(pair_limit, score_shape[0] * score_shape[1])
    boxes = op("Clip", add_gather_rows(op, boxes, indices), -_MAX_COORDINATE, _MAX_COORDINATE)
    minima, maxima = (op("Gather", bounds, [first, first + 1] * 2, axis=2) for first in (0, 2))
    clipped = op("Min", op("Max", boxes, minima), maxima)
    sides = op("Sub", op("Slice", clipped, [2], [4], [2]), op("Slice", clipped, [0], [2], [2]))
    # Each side is compared separately, because a reduction may skip NaN.
    has_side = op("Cast", op("Greater", sides, _MIN_SIDE), to=TensorProto.FLOAT)
    has_area = op("Greater", op("ReduceMin", has_side, [2], keepdims=0), 0.0)
    scores = op("Where", op("And", op("Greater", scores, float(conf)), has_area), scores, 0.0)

    row_count = min(max_instances, pair_count)
    if iou < 1:
        scores, ranks = _add_greedy_steps(op, boxes, scores, class_ids, iou, row_count)
    else:
        scores, ranks = _add_top_k(op, scores, row_count)
    if row_count < max_instances:
        pads = [0, 0, 0, max_instances - row_count]
        scores, ranks = op("Pad", scores, pads), op("Pad", ranks, pads)

    is_kept = op("Greater", scores, 0.0)
    flags = op("Cast", is_kept, to=TensorProto.INT32)
    class_ids, indices = (
        op(
            "Mul",
            op("Cast", op("GatherElements", name, ranks, axis=1), to=TensorProto.INT32),
            flags,
        )
        for name in (class_ids, indices)
    )
    boxes = op("Where", op("Unsqueeze", is_kept, [2]), add_gather_rows(op, clipped, ranks), 0.0)
    return KeptTensors(op("ReduceSum", flags, [1], keepdims=0), boxes, scores, class_ids, indices)


def add_gather_rows(op: Builder, data: str, indices: str) -> str:
    """Select (B, K, ...) from (B, N, ...) `data` with (B, K) int64 `indices`."""
    return op("GatherND", data, op("Unsqueeze", indices, [2]), batch_dims=1)


def _add_top_k(op: Builder, values: str, k: int) -> tuple[str, str]:
    top_values = op("TopK", values, [k])
    op.nodes[-1].output.append(f"{top_values}/indices")
    return top_values, f"{top_values}/indices"


def _add_top_pairs(
    op: Builder, scores: str, score_shape: tuple[int, int], limit: int
) -> tuple[str, str, str]:
    """Return the scores, class IDs and candidate indices of the best `limit` pairs.

    These pairs lie among the `limit` candidates with the best scores, so TopK reads only those.
    """
    class_count, candidate_count = score_shape
    candidate_count = min(candidate_count, limit)
    _, candidates = _add_top_k(op, op("ReduceMax", scores, [1], keepdims=0), candidate_count)
    columns = op("Expand", op("Unsqueeze", candidates, [1]), [1, class_count, 1])
    scores = op("Flatten", op("GatherElements", scores, columns, axis=2))
    scores, pairs = _add_top_k(op, scores, min(class_count * candidate_count, limit))
    class_ids = op("Div", pairs, candidate_count)
    positions = op("Sub", pairs, op("Mul", class_ids, candidate_count))
    return scores, class_ids, op("GatherElements", candidates, positions, axis=1)


def _add_greedy_steps(
    op: Builder, boxes: str, scores: str, class_ids: str, iou: float, step_count: int
) -> tuple[str, str]:
    """Each step keeps the best pair, and zeroes the scores of those that it overlaps.

    Return the kept scores, which are zero once no pair remains, and their indices into the pairs.
    """
    # The class is a third axis of each box, from ID to ID + 1, so different classes never overlap.
    # With the starts negated, an intersection's sides are the sums of two minima.
    class_starts = op("Unsqueeze", op("Cast", class_ids, to=TensorProto.FLOAT), [2])
    starts = op("Concat", op("Slice", boxes, [0], [2], [2]), class_starts, axis=2)
    stops = op("Concat", op("Slice", boxes, [2], [4], [2]), op("Add", class_starts, 1.0), axis=2)
    bounds = op("Concat", op("Neg", starts), stops, axis=2)
    bound_rows = op("Reshape", bounds, [0, 0, 2, 3, 1])
    bound_columns = op("Reshape", op("Transpose", bounds, perm=[0, 2, 1]), [0, 2, 3, -1])
    # IoU > iou is equivalent to intersection > iou / (1 + iou) * (area + other area).
    iou = min(iou, _MAX_IOU)
    areas = op("ReduceProd", op("Sub", stops, starts), [2], keepdims=0)
    limits = op("Mul", areas, iou / (1 + iou))
    kept = []
    for _ in range(step_count):
        score, rank = _add_top_k(op, scores, 1)
        kept.append((score, rank))
        minima = op("Min", bound_columns, op("GatherND", bound_rows, rank, batch_dims=1))
        sides = op("Relu", op("ReduceSum", minima, [1], keepdims=0))
        intersections = op("ReduceProd", sides, [1], keepdims=0)
        pair_limits = op("Add", limits, op("GatherElements", limits, rank, axis=1))
        scores = op("Where", op("Greater", intersections, pair_limits), 0.0, scores)
    kept_scores, ranks = zip(*kept, strict=True)
    return op("Concat", *kept_scores, axis=1), op("Concat", *ranks, axis=1)
