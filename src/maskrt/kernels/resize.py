"""Resize an image into a network's input tensor."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import Placement, compute_canvas, compute_placement
from maskrt.core.manifest import DEFAULT_PAD_VALUE, Preprocessing
from maskrt.kernels.device import Array, get_device, require_image, require_shape

_MAX_SAMPLES = 3  # along each axis of an output pixel


class ResizePlan(NamedTuple):
    """Each output pixel inside `placement` is the mean of a grid of bilinear samples."""

    canvas: tuple[int, int]  # the output's height and width
    placement: Placement
    row_samples: int = 1
    column_samples: int = 1
    pad_value: int = DEFAULT_PAD_VALUE


@lru_cache(64)
def plan_resize(source: tuple[int, int], spec: Preprocessing) -> ResizePlan:
    """The plan of `resize`. `source` is the image's (height, width)."""
    return ResizePlan(
        compute_canvas(source, spec), compute_placement(source, spec), pad_value=spec.pad_value
    )


@lru_cache(64)
def plan_shrink(source: tuple[int, int], canvas: tuple[int, int]) -> ResizePlan:
    """The plan of `shrink`. Sizes are (height, width)."""
    sample_counts = (
        min(-(-side // (2 * target)), _MAX_SAMPLES)
        for side, target in zip(source, canvas, strict=True)
    )
    return ResizePlan(canvas, Placement(0, 0, canvas[1], canvas[0]), *sample_counts)


def resize(image: Array, out: Array, letterbox: bool = False) -> Placement:
    """Resize an (H, W, 3) uint8 image into the (3, h, w) uint8 planes `out`; return its placement.

    Bilinear between pixel centres with no antialiasing, as OpenCV resizes, and as detectors are
    trained. An `out` of one plane gets the luma.
    """
    _validate_arguments(image, out)
    plan = plan_resize(
        image.shape[:2], Preprocessing(out.shape[1], out.shape[2], letterbox=letterbox)
    )
    get_device(out).loops("resize").resize_image(image, plan, out)
    return plan.placement


def shrink(image: Array, out: Array) -> None:
    """As `resize` with no letterbox, but a large image is averaged over up to 6×6 pixels.

    That stops most aliasing, and the cost does not grow with the image.
    """
    _validate_arguments(image, out)
    plan = plan_shrink(image.shape[:2], out.shape[1:])
    get_device(out).loops("resize").resize_image(image, plan, out)


def _validate_arguments(image: Array, out: Array) -> None:
    require_image(image)
    require_shape("planes", out, 1 if len(out) == 1 else 3, "h", "w")
    if out.dtype != np.uint8 or not out.flags.c_contiguous or out.size == 0:
        raise MaskrtError(
            f"`out` must be a non-empty, C-contiguous uint8 array, got {out.dtype} {out.shape}"
        )
