"""Imports an externally trained USD network that outputs boxes, scores and coefficients."""

from collections.abc import Sequence

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_bytes
from maskrt.core.manifest import Preprocessing
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.class_names import read_class_names
from maskrt.export.importers.input_format import InputFormat
from maskrt.export.importers.onnx_model import MODEL_PREFIX, ImportedModel
from maskrt.runtime.bundle import Bundle, parse_dictionary

_OUTPUT_NAMES = ("boxes", "scores", "coefficients")


def import_end_to_end(
    network: StrPath,
    dictionary: StrPath,
    names: StrPath | None = None,
    size: tuple[int, int] | None = None,
    letterbox: bool = False,
    mean: Sequence[float] = (0, 0, 0),
    std: Sequence[float] = (1, 1, 1),
) -> Bundle:
    """`network` takes (B, 3, H, W) floats: `(rgb - mean) / std`, with `rgb` in 0..1.

    It outputs `boxes` (B, A, 4) in xyxy pixels, `scores` (B, A, C) and `coefficients` (B, A, n).
    """
    atoms = parse_dictionary(read_bytes(dictionary), str(dictionary))
    model = ImportedModel(network, size)
    model.require_declared_size()
    input_format = InputFormat(mean, std)
    results, _ = model.run_sample(input_format, model.output_names)
    boxes_shape, scores_shape, coefficients_shape = (
        np.shape(results.get(output, ())) for output in _OUTPUT_NAMES
    )
    if (
        len(scores_shape) != 3
        or boxes_shape != (*scores_shape[:2], 4)
        or coefficients_shape != (*scores_shape[:2], len(atoms))
    ):
        actual = ", ".join(f"{output} {np.shape(values)}" for output, values in results.items())
        raise MaskrtError(
            f"{network} outputs {actual}; expected boxes (B, A, 4), scores (B, A, C) and, "
            f"for this dictionary, coefficients (B, A, {len(atoms)})"
        )
    _, candidate_count, class_count = scores_shape

    op = model.create_builder(input_format)
    op("Identity", MODEL_PREFIX + "boxes", out="boxes")
    op("Transpose", MODEL_PREFIX + "scores", perm=[0, 2, 1], out="scores")
    op("Identity", MODEL_PREFIX + "coefficients", out="coefficients")
    coefficients = make_value_info(
        "coefficients", np.float32, [model.batch_dimension, candidate_count, len(atoms)]
    )
    outputs = [
        make_value_info("boxes", np.float32, [model.batch_dimension, candidate_count, 4]),
        make_value_info(
            "scores", np.float32, [model.batch_dimension, class_count, candidate_count]
        ),
        coefficients,
    ]
    return assemble(
        {
            "detector": model.make_model(op, outputs),
            "head": _build_gather_head(coefficients, len(atoms)),
        },
        atoms,
        pipeline="usd",
        labels=read_class_names(names, class_count),
        preprocessing=Preprocessing(*model.size, letterbox=letterbox),
        stage_ends={"pre": (MODEL_PREFIX + model.input_name,)},
        origins=(model.origin,),
    )


def _build_gather_head(coefficients: onnx.ValueInfoProto, atom_count: int) -> onnx.ModelProto:
    """Build a head that only gathers the coefficients of the candidates that NMS kept."""
    op = Builder("head")
    indices = op("Unsqueeze", op("Cast", "kept_indices", to=onnx.TensorProto.INT64), [2])
    op(
        "GatherElements",
        "coefficients",
        op("Expand", indices, [1, 1, atom_count]),
        axis=1,
        out="kept_coefficients",
    )
    inputs = [coefficients, make_value_info("kept_indices", np.int32, ["batch", "kept"])]
    return op.make_model(
        "head",
        inputs,
        [make_value_info("kept_coefficients", np.float32, ["batch", "kept", atom_count])],
    )
