from collections.abc import Sequence

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.kernels.cuda.batch import pack_options
from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device


def upload_options(options: Sequence[CallOptions]) -> Array:
    """For options with no class filter."""
    return get_cuda_device().upload(np.frombuffer(b"".join(map(pack_options, options)), np.uint8))


def run_nms(
    boxes: Array,
    scores: Array,
    options: Array,
    frames: Array | None,
    kept_boxes: Array,
    kept_scores: Array,
    class_ids: Array,
    indices: Array,
    counts: Array,
) -> None:
    xp = get_cuda_device().xp
    batch_size, class_count, candidate_count = scores.shape
    pair_count = class_count * candidate_count
    row_capacity = indices.shape[1]
    keys = xp.empty((batch_size, pair_count), np.uint64)
    key_counts = xp.zeros(batch_size, np.int32)
    grid = count_blocks(pair_count), batch_size
    sizes = candidate_count, pair_count
    parameters = (
        options,
        xp.empty(0, np.uint8) if frames is None else frames,
        int(frames is not None),
    )
    launch_kernel("nms", "collect_keys", grid, boxes, scores, *sizes, *parameters, keys, key_counts)
    inputs = boxes, *sizes, keys, key_counts, options, row_capacity
    outputs = kept_boxes, kept_scores, class_ids, indices, counts
    launch_kernel("nms", "suppress_overlaps", (batch_size,), *inputs, *outputs)
