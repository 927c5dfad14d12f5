"""Label maps of boxes, and the exact box votes for them."""

import numpy as np
from scipy import ndimage


def paint_labels(height, width, boxes):
    """`boxes` are xyxy in fractions of the sides. The background is −1."""
    labels = np.full((height, width), -1)
    corners = np.rint(boxes * [width, height, width, height]).astype(int)
    for label, (left, top, right, bottom) in enumerate(corners):
        labels[top:bottom, left:right] = label
    return labels


def make_perfect_votes(labels):
    votes = np.zeros((4, *labels.shape), np.float32)
    for label, extent in enumerate(ndimage.find_objects(labels + 1)):
        if extent:
            y, x = extent
            box = np.divide([x.start, y.start, x.stop, y.stop], labels.shape[::-1] * 2)
            votes[:, labels == label] = 100 * box[:, None]
    return votes
