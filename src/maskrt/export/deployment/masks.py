"""The nodes that compute each kept box's mask, as (B, K, h·w) probabilities over the box."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto
from PIL import Image

from maskrt.export.deployment.nms import KeptTensors, add_gather_rows
from maskrt.export.graph.builder import Builder


def add_occupied_rows(op: Builder, kept: KeptTensors) -> KeptTensors:
    """Return the rows up to the batch's largest count; at least one, as heads need that."""
    stop = op("Max", op("Cast", op("ReduceMax", kept.counts), to=TensorProto.INT64), 1)
    return KeptTensors(kept.counts, *(op("Slice", name, [0], stop, [1]) for name in kept[1:]))


def add_row_padding(op: Builder, masks: str, row_count: int) -> str:
    """Append zero rows to `masks`, up to `row_count`."""
    missing_count = op("Sub", [row_count], op("Shape", masks, start=1, end=2))
    return op("Pad", masks, op("Mul", missing_count, [0, 0, 0, 0, 1, 0]))


def resize_atoms(atoms: np.ndarray, side: int) -> np.ndarray:
    images = (Image.fromarray(atom) for atom in atoms)
    return np.array([image.resize((side, side), Image.Resampling.BILINEAR) for image in images])


def add_dictionary_masks(op: Builder, coefficients: str, atoms: np.ndarray) -> str:
    shapes = op("MatMul", coefficients, atoms.reshape(len(atoms), -1))
    # Heads are trained to give -1 outside the object and 1 inside.
    return op("HardSigmoid", shapes, alpha=0.5, beta=0.5)


def add_segmenter_masks(
    op: Builder,
    tensors: Mapping[str, str],
    map_shape: tuple[int, ...],
    indices: str,
    unit_boxes: str,
    side: int,
) -> str:
    """`map_shape` is one image's part of `prototypes` or `mask_logits`, which span the input."""
    map_count, height, width = map_shape
    indices = op("Cast", indices, to=TensorProto.INT64)
    if "prototypes" in tensors:
        columns = op("Expand", op("Unsqueeze", indices, [1]), [1, map_count, 1])
        coefficients = op("GatherElements", tensors["coefficients"], columns, axis=2)
        prototypes = op("Reshape", tensors["prototypes"], [0, map_count, height * width])
        logits = op("MatMul", op("Transpose", coefficients, perm=[0, 2, 1]), prototypes)
    else:
        logits = add_gather_rows(op, tensors["mask_logits"], indices)
    logits = op("Reshape", logits, [0, 0, height, width])
    # Bilinear sampling is separable, and two products are several times faster than GridSample.
    y_weights = _add_sampling_weights(op, unit_boxes, 1, height, side)
    x_weights = _add_sampling_weights(op, unit_boxes, 0, width, side)
    samples = op("MatMul", y_weights, op("MatMul", logits, x_weights))
    return op("Sigmoid", op("Reshape", samples, [0, 0, side**2]))


def _add_sampling_weights(
    op: Builder, unit_boxes: str, axis: int, cell_count: int, side: int
) -> str:
    """Return the weights that interpolate a map's cells at `side` positions across each box.

    They are (B, K, cell_count, side) for `axis` 0, which is x, and transposed for y.
    """
    corners = op("Unsqueeze", op("Mul", unit_boxes, float(cell_count)), [2])
    start, stop = (op("Gather", corners, [index], axis=3) for index in (axis, axis + 2))
    fractions, centres = (np.arange(side) + 0.5) / side, np.arange(cell_count) + 0.5
    fractions, centres = (fractions[:, None], centres) if axis else (fractions, centres[:, None])
    positions = op("Add", op("Mul", op("Sub", stop, start), fractions), start)
    distances = op("Abs", op("Sub", op("Clip", positions, 0.5, cell_count - 0.5), centres))
    return op("HardSigmoid", distances, alpha=-1.0, beta=1.0)  # max(1 - distance, 0)
