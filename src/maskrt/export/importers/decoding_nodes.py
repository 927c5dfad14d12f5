"""ONNX nodes that the output layouts share.

They are appended to the user's graph, so their operators are unchanged since opset 11.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from maskrt.export.graph.builder import Builder
from maskrt.export.importers.input_format import Size


class ModelOutput(NamedTuple):
    """A tensor with F columns for each of A candidates."""

    name: str
    values: np.ndarray  # (A, F), for a sample image
    is_transposed: bool = False  # the tensor is (B, F, A), not (B, A, F)
    # The tensors that it concatenates, with their column counts. Reading them avoids two copies.
    parts: tuple[tuple[str, int], ...] = ()


def add_column_slice(
    op: Builder, output: ModelOutput, start: int, stop: int, transposed: bool = False
) -> str:
    """Return columns `start` to `stop` as (B, A, n), or as (B, n, A) if `transposed`."""
    name, offset, column_count = output.name, 0, None
    part_start = 0
    for part, part_columns in output.parts:
        if part_start <= start and stop <= part_start + part_columns:
            name, offset, column_count = part, part_start, part_columns
        part_start += part_columns
    if stop - start != column_count:
        axis = 1 if output.is_transposed else 2
        name = op("Slice", name, [start - offset], [stop - offset], [axis])
    return name if transposed == output.is_transposed else add_transpose(op, name)


def add_transpose(op: Builder, rows: str) -> str:
    return op("Transpose", rows, perm=[0, 2, 1])


def add_xyxy_conversion(op: Builder, predictions: str, size: Size | None = None) -> str:
    """Convert the first four columns of (B, A, F) from cxcywh to xyxy, scaled by `size` if set."""
    centre, sides = (op("Slice", predictions, [start], [start + 2], [2]) for start in (0, 2))
    boxes = add_corners(op, centre, sides, axis=2)
    return op("Mul", boxes, np.array(size[::-1] * 2, np.float32)) if size else boxes


def add_corners(op: Builder, centre: str, sides: str, axis: int) -> str:
    half_sides = op("Mul", sides, 0.5)
    return op("Concat", op("Sub", centre, half_sides), op("Add", centre, half_sides), axis=axis)


def add_cxcywh_decoding(op: Builder, output: ModelOutput) -> str:
    """Return (B, A, 4) corners. It computes on (B, 2, A), where ONNX Runtime is faster."""
    centre, sides = (
        add_column_slice(op, output, start, start + 2, transposed=True) for start in (0, 2)
    )
    return add_transpose(op, add_corners(op, centre, sides, axis=1))


def add_one_hot_scores(op: Builder, scores: str, class_ids: str, class_count: int) -> str:
    """Return (B, C, A) scores from float `scores` and `class_ids`, both (B, 1, A)."""
    one_hot = op("Equal", class_ids, np.arange(class_count, dtype=np.float32)[:, None])
    return op("Mul", op("Cast", one_hot, to=onnx.TensorProto.FLOAT), scores)


def add_cell_grid(op: Builder, size: Size, strides: Sequence[int]) -> tuple[str, str]:
    """Return the cells' (2, A) positions in pixels and (1, A) strides, for `image` up to `size`."""
    image_size = op("Slice", op("Shape", "image"), [2], [4])
    levels = []
    for stride in strides:
        y, x = np.indices((size[0] // stride, size[1] // stride), np.float32) * stride
        cells = np.stack([x, y, np.full_like(x, stride)])
        cropped = op("Slice", cells, [0, 0], op("Div", image_size, [stride]), [1, 2])
        levels.append(op("Reshape", cropped, [3, -1]))
    grid = op("Concat", *levels, axis=1)
    return op("Slice", grid, [0], [2], [0]), op("Slice", grid, [2], [3], [0])
