"""Splits a salient region by its pixels' votes: each has predicted the box of the object it is on.

Boxes that many pixels agree on become instances. The constants were chosen on DUTS-TE and on
validation composites and COCO images.
"""

import numpy as np

from maskrt.kernels.device import Array, get_device
from maskrt.kernels.superpixels import connected_regions

MAX_VOTERS = 400  # pixels, spread evenly over the region; as in cuda/votes.cu
AGREEMENT_IOU = 0.5  # above this, two votes are for one box
MAX_OBJECT_IOU = 0.55  # between two objects' boxes
MIN_FILL = 0.15  # the fraction of its box that an object's supporters must cover
COUNT_PENALTY = 1.0  # how much more that is where the count head expects no further object
MIN_JOIN_IOU = 0.25  # the mean IoU at which a component without an object joins one
MIN_RELATIVE_AREA = 0.02  # of the largest connected component; smaller ones are dropped
MAX_COMPONENTS = 2000  # a component under 1 / MAX_COMPONENTS of the map is dropped too
MAX_LABELS = MAX_VOTERS + MAX_COMPONENTS


def group_by_votes(region: Array, votes: Array, counts: Array, count: int | None = None) -> Array:
    """(H, W) int32 labels, −1 outside, from (4, H, W) boxes in per cent.

    `counts` has the probability of each number of objects. With `count`, the result has that many
    of the best supported objects, or fewer if the votes name fewer.
    """
    device = get_device(votes)
    region = device.upload(region, bool)
    votes = device.upload(votes, np.float32)
    counts = device.upload(counts, np.float32)
    return device.loops("votes").group_by_votes(
        region, connected_regions(region), votes, counts, count
    )


def score_labels(labels: Array, saliency: Array, votes: Array | None) -> Array:
    """A float32 score for each label under MAX_LABELS; the CPU omits those past the largest.

    It is the label's mean saliency, or zero if it has no pixels. With `votes`, that is multiplied
    by the square root of the mean IoU of its pixels' votes with the box that they really span.
    """
    device = get_device(labels)
    if votes is not None:
        votes = device.upload(votes, np.float32)
    labels = device.upload(labels, np.int32)
    return device.loops("votes").score_labels(labels, device.upload(saliency, np.float32), votes)
