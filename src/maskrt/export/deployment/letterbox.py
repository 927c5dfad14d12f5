"""The nodes that locate each image inside its letterboxed input, from the padding's value."""

import numpy as np
from onnx import TensorProto

from maskrt.core.manifest import Preprocessing
from maskrt.export.graph.builder import Builder


def add_image_bounds(op: Builder, image: str, spec: Preprocessing, pad_value: int) -> str:
    """Return (B, 1, 4) corners in input pixels that exclude the rows or columns of padding.

    Letterboxing pads only one axis. If both seem padded, the image's own background has
    `pad_value`, and the bounds are the whole input.
    """
    pixels = op("Cast", image, to=TensorProto.FLOAT)
    differences = op("ReduceMax", op("Abs", op("Sub", pixels, float(pad_value))), [1], keepdims=0)
    margins = []  # left, right, top and bottom, each (B, 1)
    for other_axis, side in (1, spec.width), (2, spec.height):
        has_content = op("Min", op("ReduceMax", differences, [other_axis], keepdims=0), 1.0)
        ranks = np.arange(1.0, side + 1)
        before, after = (
            op("Sub", float(side), op("ReduceMax", op("Mul", has_content, values), [1]))
            for values in (ranks[::-1], ranks)
        )
        # Centred margins are equal, except that an odd pixel goes after the image.
        if spec.anchor == "centre":
            margins += [op("Min", before, after), op("Min", after, op("Add", before, 1.0))]
        else:
            margins += [op("Mul", before, 0.0), after]
    left, right, top, bottom = margins
    has_one_padded_axis = op("Less", op("Min", right, bottom), 1.0)
    offsets = op("Concat", left, top, op("Neg", right), op("Neg", bottom), axis=1)
    offsets = op("Where", has_one_padded_axis, offsets, 0.0)
    return op("Unsqueeze", op("Add", offsets, [0.0, 0.0, spec.width, spec.height]), [1])


def add_padding_fill(op: Builder, image: str, bounds: str, spec: Preprocessing) -> str:
    """Return `image` as float32, with the network's `pad_value` outside `bounds`."""
    corners = op("Unsqueeze", bounds, [1])
    is_inside = []
    for axis, positions in enumerate((np.arange(spec.width), np.arange(spec.height)[:, None])):
        start, stop = (op("Gather", corners, [index], axis=3) for index in (axis, axis + 2))
        centres = positions + 0.5
        is_inside.append(op("And", op("Less", start, centres), op("Greater", stop, centres)))
    pixels = op("Cast", image, to=TensorProto.FLOAT)
    return op("Where", op("And", *is_inside), pixels, float(spec.pad_value))
