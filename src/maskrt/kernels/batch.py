"""What the kernels of one batch share: its frames, its options and its result tables."""

from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from maskrt.kernels.device import Array, Device

# These match the structs in cuda/batch.cuh. A table is a header, then a row for each instance.
HEADER = np.dtype(
    [
        ("count", np.int32),
        ("next_row", np.int32),  # the first row that the head has not run on
        ("word_start", np.int64),
        ("word_stop", np.int64),
        ("mask_count", np.int64),  # the rows after these have no mask
    ]
)
ROW = np.dtype(
    [
        ("box", np.float32, 4),  # xyxy in source pixels
        ("window", np.int32, 4),  # the source pixels that the mask may cover
        ("unit_box", np.float32, 4),  # as heads take it
        ("sampling", np.float32, 4),  # see `shapes.compute_sampling`
        ("score", np.float32),
        ("class_id", np.int32),
        ("source_index", np.int64),  # of the detector's candidate, or of MDNN's label
        ("word_start", np.int64),  # into the batch's `words`
        ("word_stop", np.int64),
    ]
)


@lru_cache(64)
def make_table_dtype(row_capacity: int) -> np.dtype:
    """One image's instances, best score first. Only the first `count` rows are valid."""
    return np.dtype([*HEADER.descr, ("rows", ROW, (row_capacity,))])


def allocate_tables(device: Device, image_count: int, row_capacity: int) -> Array:
    """Uninitialised tables as (image_count, bytes) uint8, since CuPy has no structured arrays."""
    return device.xp.empty((image_count, make_table_dtype(row_capacity).itemsize), np.uint8)


def view_tables(tables: np.ndarray) -> np.ndarray:
    """Host tables as an (image_count,) structured array."""
    row_capacity = (tables.shape[1] - HEADER.itemsize) // ROW.itemsize
    return np.ndarray(len(tables), make_table_dtype(row_capacity), tables)


class Batch(Protocol):
    """On a GPU, what varies between frames is device data, so a captured graph serves them all."""

    size: int  # a GPU pads a short batch to its full size
    canvas: tuple[int, int] | None  # the frames' input size; None on a GPU, where it is static
    frames: Any  # for this device's loops: the images and their resize plans
    options: Any  # for this device's loops: each image's `CallOptions`
    row_capacity: int  # at least every image's `max_instances`
    arrays: dict[str, Array]  # device arrays that a pipeline's steps pass on, by name
    downloads: dict[str, np.ndarray]  # valid once the step that downloads them has run
    words: np.ndarray  # the packed masks, on the host

    def get_buffer(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory for the engine input `name`, which the engine reads without a copy."""

    def enqueue_download(self, name: str, array: Array) -> None:
        """Copy a contiguous array of 4-byte multiples to `downloads[name]`, without waiting."""

    def enqueue_table_download(self, tables: Array) -> None:
        """As `enqueue_download` to "tables", but only each table's valid rows are copied."""

    def grow_words(self, word_count: int) -> bool:
        """Make `words` hold `word_count`. If it grew, the masks must be decoded again."""
