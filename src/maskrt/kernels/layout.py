"""From kept boxes to result tables and masks, a block of rows at a time, with no device read."""

from typing import NamedTuple

import numpy as np

from maskrt.kernels.batch import Batch, allocate_tables
from maskrt.kernels.device import Array, get_device
from maskrt.kernels.nms import Kept
from maskrt.kernels.shapes import combine_atoms


class MaskGrid(NamedTuple):
    """The size of the low-resolution map that a mask is resampled from; zero with no masks."""

    rows: int = 0
    columns: int = 0
    spans_input: bool = False  # a segmenter's map spans the network's input, and an atom its box


def lay_out_boxes(batch: Batch, kept: Kept, canvas: tuple[int, int], grid: MaskGrid) -> Array:
    """Tables of the boxes in source pixels, with a window and a range of words for each mask.

    `canvas` is the (height, width) of the network's input. A box that lies wholly in the
    letterbox's padding is dropped.
    """
    device = get_device(kept.boxes)
    tables = allocate_tables(device, batch.size, kept.boxes.shape[1])
    device.loops("layout").lay_out_boxes(batch, kept, canvas, grid, tables)
    return tables


def select_rows(batch: Batch, tables: Array, max_rows: int) -> dict[str, Array] | None:
    """The head's inputs for the next rows of each table; None if the CPU has no rows left.

    A GPU always takes `max_rows`, padded with zeros, so that shapes stay fixed.
    """
    loops = get_device(tables).loops("layout")
    shape = batch.size, loops.count_block_rows(tables, max_rows)
    if shape[1] == 0:
        return None
    inputs = {
        "kept_boxes": batch.get_buffer("kept_boxes", (*shape, 4), np.float32),
        "kept_classes": batch.get_buffer("kept_classes", shape, np.int32),
        "kept_indices": batch.get_buffer("kept_indices", shape, np.int32),
    }
    loops.select_rows(tables, *inputs.values())
    return inputs


def decode_rows(batch: Batch, tables: Array, coefficients: Array, dictionary: Array) -> None:
    """Write the selected rows' masks to the batch's words, from (B, rows, n) `coefficients`."""
    shapes = combine_atoms(coefficients.reshape(-1, len(dictionary)), dictionary)
    shapes = shapes.reshape(*coefficients.shape[:2], *shapes.shape[1:])
    get_device(tables).loops("layout").paste_rows(batch, shapes, tables)


def decode_segmenter_rows(
    batch: Batch, tables: Array, coefficients: Array | None, maps: Array
) -> None:
    """Write every row's mask to the batch's words, reading only the cells under its box.

    `maps` is (B, M, h, w) prototypes for (B, M, A) `coefficients`, or with none (B, A, h, w).
    """
    device = get_device(tables)
    if coefficients is not None:
        coefficients = device.upload(coefficients, np.float32)
    maps = device.upload(maps, np.float32)
    device.loops("layout").paste_segmenter_rows(batch, coefficients, maps, tables)
