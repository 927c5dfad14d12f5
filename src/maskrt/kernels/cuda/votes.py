from functools import partial

import numpy as np

from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device
from maskrt.kernels.votes import (
    AGREEMENT_IOU,
    COUNT_PENALTY,
    MAX_COMPONENTS,
    MAX_LABELS,
    MAX_OBJECT_IOU,
    MAX_VOTERS,
    MIN_FILL,
    MIN_JOIN_IOU,
    MIN_RELATIVE_AREA,
)

_launch = partial(launch_kernel, "votes")
# As in votes.cu.
_RUN = 8
_LABEL_SUMS_BYTES = 56


def group_by_votes(
    region: Array, roots: Array, votes: Array, counts: Array, count: int | None
) -> Array:
    xp = get_cuda_device().xp
    pixel_count = region.size
    grid = (count_blocks(pixel_count),)
    areas = xp.zeros(pixel_count + 1, np.int32)
    region_bytes = region.view(np.uint8)
    _launch("measure_components", _get_run_grid(region), region_bytes, roots, *region.shape, areas)
    flags = xp.empty(pixel_count, np.int64)
    min_areas = np.float64(MIN_RELATIVE_AREA), np.float64(pixel_count / MAX_COMPONENTS)
    _launch("flag_pixels", grid, roots, areas, pixel_count, *min_areas, flags)
    ranks = xp.cumsum(flags)

    boxes = xp.empty((MAX_VOTERS, 4), np.float32)
    election = xp.empty(1, np.int32), xp.zeros(MAX_COMPONENTS, np.uint8)
    iou_sums = xp.empty(MAX_COMPONENTS * MAX_VOTERS, np.uint64)
    inputs = votes, roots, ranks, pixel_count, counts, len(counts), int(count or 0)
    limits = AGREEMENT_IOU, MAX_OBJECT_IOU, MIN_FILL, COUNT_PENALTY
    _launch("elect_boxes", (1,), *inputs, *limits, boxes, *election, iou_sums)

    labels = xp.empty(region.shape, np.int32)
    ranking = ranks, pixel_count
    _launch("choose_boxes", grid, votes, roots, flags, *ranking, boxes, *election, labels, iou_sums)
    is_used = xp.zeros(MAX_LABELS, np.int32)
    joining = *election, iou_sums, 0.0 if count else MIN_JOIN_IOU
    _launch("separate_components", grid, roots, areas, *ranking, *joining, labels, is_used)
    _launch("renumber_labels", grid, xp.cumsum(is_used, dtype=np.int32), pixel_count, labels)
    return labels


def score_labels(labels: Array, saliency: Array, votes: Array | None) -> Array:
    xp = get_cuda_device().xp
    sums = xp.zeros((MAX_LABELS, _LABEL_SUMS_BYTES), np.uint8)
    _launch("measure_labels", _get_run_grid(labels), labels, saliency, *labels.shape, sums)
    if votes is not None:
        _launch("measure_agreement", _get_run_grid(labels), labels, votes, *labels.shape, sums)
    scores = xp.empty(MAX_LABELS, np.float32)
    has_votes = int(votes is not None)
    _launch("compute_scores", (count_blocks(MAX_LABELS),), sums, MAX_LABELS, has_votes, scores)
    return scores


def _get_run_grid(plane: Array) -> tuple[int]:
    return (count_blocks(len(plane) * -(-plane.shape[1] // _RUN)),)
