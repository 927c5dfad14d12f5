from functools import partial

import numpy as np

from maskrt.kernels.cuda.batch import CudaBatch
from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device

_launch = partial(launch_kernel, "outlines")
_CONTEST_BYTES = 12  # as in outlines.cu
_PASTE_GRID = 128, 4  # salient objects are few and large


def outline_labels(
    batch: CudaBatch,
    image_index: int,
    labels: Array,
    scores: Array,
    taps: Array,
    tables: Array,
    row_capacity: int,
) -> None:
    xp = get_cuda_device().xp
    grid = (count_blocks(labels.size),)
    frame = batch.frames, image_index
    table_array = tables, tables.shape[1]
    label_rows = xp.empty(len(scores), np.int32)
    ranking = scores, len(scores), batch.options
    _launch("rank_labels", (1,), *ranking, *frame, row_capacity, *table_array, label_rows)
    row_map = xp.empty_like(labels)
    _launch("map_rows", grid, labels, labels.size, label_rows, row_map)
    contests = xp.empty((labels.size, _CONTEST_BYTES), np.uint8)
    blurred_map = row_map, *labels.shape, taps
    _launch("find_best_rows", grid, *blurred_map, *table_array, image_index, contests)
    _launch("lay_out_rows", (1,), *frame, *labels.shape, *table_array)
    target = *table_array, image_index, batch.mask_buffer
    _launch("paste_outlines", _PASTE_GRID, *blurred_map, contests, *target)
