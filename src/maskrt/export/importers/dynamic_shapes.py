"""Finds out by running it which input shapes an imported detector accepts."""

import math
from typing import NamedTuple

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.export.importers.input_format import Size
from maskrt.export.importers.onnx_model import make_sample_batch
from maskrt.runtime.engines.onnx_runtime import CpuEngine

_STRIDES = 32, 64, 128


class DynamicShapes(NamedTuple):
    stride: int  # the height and the width may be any multiples of it
    supports_batches: bool


def probe_dynamic_shapes(
    graph: onnx.ModelProto, size: Size, candidate_count: int | None
) -> DynamicShapes | None:
    """Return None unless `graph`, whose input is declared dynamic, runs below `size`.

    If set, `candidate_count` is the count at `size`, and must be proportional to the input's area.
    That excludes a graph that runs but has its original size in a constant.
    """
    try:
        engine = CpuEngine(graph.SerializeToString(), optimise=False)
    except MaskrtError:
        return None
    for stride in _STRIDES:
        if size[0] % stride or size[1] % stride or stride >= min(size):
            break
        # A letterboxed image always fills one side.
        sizes = (stride, size[1]), (size[0], stride)
        try:
            counts = [engine({"image": make_sample_batch(s)})["boxes"].shape[1] for s in sizes]
        except MaskrtError:
            continue
        if candidate_count is None or all(
            count * math.prod(size) == candidate_count * math.prod(probe_size)
            for count, probe_size in zip(counts, sizes, strict=True)
        ):
            return DynamicShapes(stride, _supports_batches(engine, sizes[0]))
    return None


def _supports_batches(engine: CpuEngine, size: Size) -> bool:
    images = make_sample_batch(size, 2)
    try:
        batch, single = (engine({"image": batch}) for batch in (images, images[1:]))
    except MaskrtError:
        return False
    return all(
        batch[name].shape == (2, *values.shape[1:])
        and np.allclose(batch[name][1:], values, rtol=1e-3, atol=1e-3)
        for name, values in single.items()
    )
