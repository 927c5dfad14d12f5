"""Joins a bundle's detector, NMS and mask decoding into one ONNX graph."""

import json
import math
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import onnx
from onnx import helper

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Manifest, Preprocessing
from maskrt.export.deployment.composition import add_model, get_opset
from maskrt.export.deployment.letterbox import add_image_bounds, add_padding_fill
from maskrt.export.deployment.masks import (
    add_dictionary_masks,
    add_occupied_rows,
    add_row_padding,
    add_segmenter_masks,
    resize_atoms,
)
from maskrt.export.deployment.nms import KeptTensors, add_nms
from maskrt.export.graph.builder import OPSET, Builder, make_value_info
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import SEVEN_BIT_TAG
from maskrt.runtime.settings import Settings
from maskrt.runtime.static_shapes import fix_input_size

MAX_INSTANCES = 300  # NMS has ten nodes for each
MAX_MASK_SIZE = 512
_MASK_CELL_BUDGET = 2**22  # for all of an image's rows


@dataclass(frozen=True)
class GraphOptions:
    conf: float | None = None  # None uses the bundle's default
    iou: float = Settings.iou
    max_instances: int = Settings.max_instances
    mask_size: int | None = None  # None follows the size of the dictionary or a segmenter's maps
    # "cpu" selects the CPU's INT8 variant. "cuda" computes masks for all rows, not only up to the
    # batch's largest count, so that no shape depends on the data and a CUDA graph can capture it.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    has_black_padding: bool = False  # the caller pads with 0; the graph fills in `pad_value`

    def __post_init__(self) -> None:
        for name, maximum in (("max_instances", MAX_INSTANCES), ("mask_size", MAX_MASK_SIZE)):
            if (value := getattr(self, name)) is not None and not 1 <= value <= maximum:
                raise MaskrtError(f"{name} must be from 1 to {maximum}, got {value}")
        Settings(self.conf, self.iou, self.max_instances)  # validates them

    def get_settings(self, manifest: Manifest) -> Settings:
        return Settings(self.conf, self.iou, self.max_instances).resolve(manifest)


def require_detector(manifest: Manifest) -> None:
    if manifest.pipeline == "mdnn":
        raise MaskrtError(
            "MDNN cannot be exported as one graph: its conditional random field and clustering "
            "are kernels with no ONNX operators. Use --triton DIR, which runs it in Triton's "
            "Python backend, or maskrt serve, or a USD model such as usd-yolov4-tiny"
        )


def require_seven_bit_weights(bundle: Bundle) -> None:
    """maskrt runs 8-bit weights with a session option that other programs would not set."""
    is_quantized = bundle.manifest.pipeline == "usd" and bundle.manifest.precision == "int8"
    if is_quantized and SEVEN_BIT_TAG.encode() not in bundle.graph("detector", "cpu"):
        raise MaskrtError(
            "the bundle's INT8 graph for the CPU has 8-bit weights, whose sums saturate on x86 "
            "CPUs without VNNI; quantise it again with --precision int8 --calibration DIR"
        )


def validate_input_size(spec: Preprocessing, size: tuple[int, int] | None) -> None:
    """Raise unless the network accepts `size`, (height, width). None is its full size."""
    if size is None or size == (spec.height, spec.width):
        return
    full_size, actual = f"{spec.width}x{spec.height}", f"{size[1]}x{size[0]}"
    if not spec.stride:
        raise MaskrtError(
            f"the bundle's size is fixed at {full_size}, got --size {actual}; "
            "export it from its preset or network with --size"
        )
    sides = zip(size, (spec.height, spec.width), strict=True)
    if not all(0 < side <= maximum and side % spec.stride == 0 for side, maximum in sides):
        raise MaskrtError(
            f"--size must be multiples of {spec.stride} up to {full_size}, got {actual}"
        )


def build_single_graph(bundle: Bundle, options: GraphOptions) -> onnx.ModelProto:
    """Return the graph in the bundle's precision and at its full input size."""
    require_detector(bundle.manifest)
    bundle = fix_input_size(bundle)
    manifest = bundle.manifest
    spec = manifest.preprocessing
    variant: Literal["cpu", "gpu"] = "cpu" if options.device == "cpu" else "gpu"
    models = {role: onnx.load_from_string(bundle.graph(role, variant)) for role in manifest.graphs}
    opset = max(OPSET, *map(get_opset, models.values()))

    op = Builder("letterbox")
    tensors = {"image": "image"}
    if not spec.letterbox:
        bounds = op("Identity", [[[0.0, 0.0, spec.width, spec.height]]])
    elif options.has_black_padding:
        bounds = add_image_bounds(op, "image", spec, 0)
        tensors["image"] = add_padding_fill(op, "image", bounds, spec)
    else:
        bounds = add_image_bounds(op, "image", spec, spec.pad_value)
    op.scope = "nms"
    tensors |= add_model(op, models["detector"], "detector", tensors, opset)
    settings = options.get_settings(manifest)
    assert settings.conf is not None
    row_count = options.max_instances
    class_count, candidate_count = _get_detector_shape(manifest, "scores")
    kept = add_nms(
        op,
        tensors["boxes"],
        tensors["scores"],
        (class_count, candidate_count),
        bounds,
        settings.conf,
        settings.iou if manifest.nms else 1,
        row_count,
    )
    outputs: dict[str, tuple[str, type, tuple[int, ...]]] = {
        "counts": (kept.counts, np.int32, ()),
        "boxes": (kept.boxes, np.float32, (row_count, 4)),
        "scores": (kept.scores, np.float32, (row_count,)),
        "class_ids": (kept.class_ids, np.int32, (row_count,)),
    }
    if manifest.gives_masks:
        op.scope = "masks"
        masks, shape = _add_masks(op, bundle, models.get("head"), tensors, kept, options, opset)
        outputs["masks"] = masks, np.float32, shape

    batch: int | str = "batch" if manifest.supports_batches else 1
    for name, (source, _, _) in outputs.items():
        op("Identity", source, out=name)
    op.remove_unused(set(outputs))
    model = op.make_model(
        "maskrt",
        [make_value_info("image", np.uint8, [batch, spec.channels, spec.height, spec.width])],
        [
            make_value_info(name, dtype, [batch, *dims])
            for name, (_, dtype, dims) in outputs.items()
        ],
    )
    model.opset_import[0].version = opset
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    helper.set_model_props(model, _make_metadata(manifest, settings))
    return model


def _add_masks(
    op: Builder,
    bundle: Bundle,
    head: onnx.ModelProto | None,
    tensors: dict[str, str],
    kept: KeptTensors,
    options: GraphOptions,
    opset: int,
) -> tuple[str, tuple[int, ...]]:
    """Return the `masks` tensor, and its shape for one image."""
    spec = bundle.manifest.preprocessing
    is_static = options.device == "cuda"
    rows = kept if is_static else add_occupied_rows(op, kept)
    unit_boxes = op("Div", rows.boxes, np.array([spec.width, spec.height] * 2, float))
    is_occupied = op("Unsqueeze", op("Greater", rows.scores, 0.0), [2])
    side = options.mask_size
    if head is not None:
        inputs = tensors | {
            "kept_boxes": unit_boxes,
            "kept_classes": rows.class_ids,
            "kept_indices": rows.indices,
        }
        coefficients = add_model(op, head, "head", inputs, opset)["kept_coefficients"]
        atoms = resize_atoms(bundle.dictionary(), side) if side else bundle.dictionary()
        masks = op("Where", is_occupied, add_dictionary_masks(op, coefficients, atoms), 0.0)
        shape = options.max_instances, *atoms.shape[1:]
    else:
        map_shape = _get_map_shape(bundle.manifest)
        side = side or choose_mask_size(bundle, options.max_instances)
        masks = add_segmenter_masks(op, tensors, map_shape, rows.indices, unit_boxes, side)
        masks = op("Mul", masks, op("Cast", is_occupied, to=onnx.TensorProto.FLOAT))
        shape = options.max_instances, side, side
    if not is_static:
        masks = add_row_padding(op, masks, options.max_instances)
    return op("Reshape", masks, [0, *shape]), shape


def choose_mask_size(bundle: Bundle, row_count: int) -> int:
    if not bundle.manifest.is_segmenter:
        return max(bundle.dictionary().shape[1:])
    # A client resamples the mask again, which moves edges unless each cell has several samples.
    map_side = max(_get_map_shape(bundle.manifest)[1:])
    side = min(max(math.isqrt(_MASK_CELL_BUDGET // row_count), 2 * map_side), 4 * map_side)
    return min(max(side, 64), MAX_MASK_SIZE)


def _get_map_shape(manifest: Manifest) -> tuple[int, ...]:
    names = {tensor.name for tensor in manifest.graphs["detector"].outputs}
    return _get_detector_shape(manifest, "prototypes" if "prototypes" in names else "mask_logits")


def _get_detector_shape(manifest: Manifest, name: str) -> tuple[int, ...]:
    """The shape of one image's part of a detector output."""
    (shape,) = (item.shape for item in manifest.graphs["detector"].outputs if item.name == name)
    return tuple(map(int, shape[1:]))


def _make_metadata(manifest: Manifest, settings: Settings) -> dict[str, str]:
    """Every value is JSON."""
    spec = manifest.preprocessing
    resize = {
        "width": spec.width,
        "height": spec.height,
        "colour": "rgb" if spec.channels == 3 else "luma",
        "interpolation": "bilinear",
        "letterbox": spec.letterbox,
    }
    if spec.letterbox:
        resize |= {"anchor": spec.anchor, "rounding": spec.rounding, "pad_value": spec.pad_value}
    values = {
        "labels": manifest.labels,
        "resize": resize,
        "conf": settings.conf,
        "iou": settings.iou if manifest.nms else None,
        "precision": manifest.precision,
        "origins": msgspec.to_builtins(manifest.origins),
    }
    return {name: json.dumps(value) for name, value in values.items()}
