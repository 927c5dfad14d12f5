"""A small label map as smooth masks at the source's size."""

import numpy as np

from maskrt.kernels.batch import Batch
from maskrt.kernels.device import Array, get_device

# Blurring rounds off the steps that enlarging would show. cuda/outlines.cu has the same radius.
_BLUR_TAPS = np.exp(-0.5 * (np.arange(-2, 3, dtype=np.float32) / 0.9) ** 2)


def outline_labels(
    batch: Batch, image_index: int, labels: Array, scores: Array, tables: Array, row_capacity: int
) -> None:
    """Fill one image's table and masks with its best labels that score above the batch's conf.

    Call it for the images in order. Each label is blurred, and its mask is where its margin over
    every other label and the background is positive, so no two masks overlap. The rows get no
    boxes, and a mask may be empty.
    """
    device = get_device(labels)
    taps = device.upload_constant(_BLUR_TAPS)
    labels = device.upload(labels, np.int32)
    device.loops("outlines").outline_labels(
        batch, image_index, labels, scores, taps, tables, row_capacity
    )
