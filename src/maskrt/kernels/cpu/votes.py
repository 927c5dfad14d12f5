import numpy as np

from maskrt.core.jit import jit
from maskrt.kernels.votes import (
    AGREEMENT_IOU,
    COUNT_PENALTY,
    MAX_COMPONENTS,
    MAX_OBJECT_IOU,
    MAX_VOTERS,
    MIN_FILL,
    MIN_JOIN_IOU,
    MIN_RELATIVE_AREA,
)


def group_by_votes(
    region: np.ndarray, roots: np.ndarray, votes: np.ndarray, counts: np.ndarray, count: int | None
) -> np.ndarray:
    labels = np.full(region.shape, -1, np.int32)
    pixels = np.flatnonzero(region)
    components = roots.take(pixels)
    areas = np.bincount(components, minlength=1)
    is_large = areas >= max(MIN_RELATIVE_AREA * areas.max(), region.size / MAX_COMPONENTS)
    if not is_large.any():
        return labels
    is_kept = is_large.take(components)
    pixels, components = pixels[is_kept], components[is_kept]
    votes = votes.reshape(4, -1).take(pixels, axis=1)
    # Steps of the golden ratio, which alias with no row length.
    steps = np.arange(min(MAX_VOTERS, len(pixels))) * 0.6180339887
    voters = (steps % 1 * len(pixels)).astype(int)
    voter_area = 1e4 * len(pixels) / region.size / len(voters)
    boxes, leaders = _elect_boxes(votes.take(voters, axis=1), voter_area, counts, count)
    ious = _compute_ious(boxes, votes)
    choices = _find_best_rows(ious)
    # A component without an object joins one only at MIN_JOIN_IOU; otherwise it gets a new label.
    occupied = components[voters[leaders]].tolist()
    for component in np.flatnonzero(is_large) if count is None else ():
        if component not in occupied:
            is_member = components == component
            if ious[:, is_member].mean(axis=1).max() < MIN_JOIN_IOU:
                choices[is_member] = max(choices.max() + 1, len(boxes))
    labels.ravel()[pixels] = (np.cumsum(np.bincount(choices) > 0, dtype=np.int32) - 1).take(choices)
    return labels


def _elect_boxes(
    votes: np.ndarray, voter_area: float, counts: np.ndarray, count: int | None
) -> tuple[np.ndarray, list[int]]:
    """The objects' boxes, best supported first, and the voter that proposed each."""
    support = np.maximum(_compute_ious(votes.T.copy(), votes) - AGREEMENT_IOU, 0)
    totals = support.sum(axis=0, dtype=np.float64)  # each voter's, from the undecided
    undecided = np.ones(len(totals), bool)
    boxes = np.zeros((0, 4), np.float32)
    leaders = []
    while undecided.any() and len(boxes) != count:
        leader = int(np.where(undecided, totals, -1).argmax())
        weights = support[leader] * undecided
        weights[leader] += 1e-6
        box = (weights * votes).sum(axis=1)[None] / weights.sum()
        supporters = undecided & (_compute_ious(box, votes)[0] > AGREEMENT_IOU)
        decided = supporters | (np.arange(len(totals)) == leader)
        undecided &= ~decided
        totals -= support[decided].sum(axis=0, dtype=np.float64)
        fill = supporters.sum() * voter_area / max((box[0, 2:] - box[0, :2]).prod(), 1e-6)
        stop_probability = counts[: min(len(boxes) + 1, len(counts) - 1)].sum()
        is_filled = count or fill >= MIN_FILL * (1 + COUNT_PENALTY * stop_probability)
        if not len(boxes) or (
            is_filled and _compute_ious(box, boxes.T.copy()).max() <= MAX_OBJECT_IOU
        ):
            boxes = np.vstack([boxes, box])
            leaders.append(leader)
    return boxes, leaders


def score_labels(labels: np.ndarray, saliency: np.ndarray, votes: np.ndarray | None) -> np.ndarray:
    height, width = labels.shape
    scores = np.zeros(labels.max() + 1, np.float32)
    for label in range(len(scores)):
        is_member = labels == label
        pixels = np.flatnonzero(is_member)
        if not len(pixels):
            continue
        scores[label] = saliency.take(pixels).mean()
        if votes is not None:
            columns = np.flatnonzero(is_member.any(axis=0))
            box = columns[0], pixels[0] // width, columns[-1] + 1, pixels[-1] // width + 1
            percent = (100 * np.array([box]) / ([width, height] * 2)).astype(np.float32)
            ious = _compute_ious(percent, votes.reshape(4, -1).take(pixels, axis=1))
            scores[label] *= np.sqrt(ious.mean())
    return scores


@jit
def _compute_ious(boxes: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """The IoU of (K, 4) boxes with (4, N) votes, in one pass where NumPy would take twelve."""
    out = np.empty((len(boxes), votes.shape[1]), np.float32)
    zero = np.float32(0)
    x0, y0, x1, y1 = votes[0], votes[1], votes[2], votes[3]
    for k in range(len(boxes)):
        left, top, right, bottom = boxes[k, 0], boxes[k, 1], boxes[k, 2], boxes[k, 3]
        area = (right - left) * (bottom - top)
        row = out[k]
        for i in range(len(row)):
            intersection = max(min(right, x1[i]) - max(left, x0[i]), zero)
            intersection *= max(min(bottom, y1[i]) - max(top, y0[i]), zero)
            union = area + (x1[i] - x0[i]) * (y1[i] - y0[i]) - intersection
            row[i] = intersection / max(union, np.float32(1e-12))
    return out


def _find_best_rows(ious: np.ndarray) -> np.ndarray:
    """`argmax(axis=0)`, which NumPy is slow at over so short an axis."""
    choices = np.zeros(ious.shape[1], np.intp)
    best = ious[0]
    for index, row in enumerate(ious[1:], 1):
        np.putmask(choices, row > best, index)
        best = np.maximum(best, row)
    return choices
