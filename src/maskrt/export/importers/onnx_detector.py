"""Imports an ONNX detector or instance segmenter as a bundle."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.manifest import Preprocessing
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.class_names import (
    read_class_names,
    read_sparse_class_names,
    sort_by_class_id,
)
from maskrt.export.importers.decoding_nodes import add_column_slice
from maskrt.export.importers.dynamic_shapes import DynamicShapes, probe_dynamic_shapes
from maskrt.export.importers.graph_rewrites import generalize_batch_reshapes, upgrade_opset
from maskrt.export.importers.input_format import UNIT_RANGE, InputFormat, Size
from maskrt.export.importers.layer_fusion import (
    fuse_box_distribution,
    fuse_focus_layer,
    fuse_prototype_upsampling,
)
from maskrt.export.importers.layout_matching import LayoutMatch
from maskrt.export.importers.onnx_model import MODEL_PREFIX, ImportedModel
from maskrt.export.importers.output_layouts import LAYOUTS
from maskrt.export.importers.output_selection import (
    infer_class_count,
    select_outputs,
    trace_output,
)
from maskrt.export.importers.taps import resolve_taps
from maskrt.runtime.bundle import Bundle

log = logging.getLogger(__name__)

_INT8_OPSET = 13  # YOLOX exports opset 11, and YOLOv5 and YOLOv7 export 12


def import_detector(
    network: StrPath,
    names: StrPath | Sequence[str] | None = None,
    size: Size | None = None,
    letterbox: bool | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    layout: str | None = None,
    tensors: Sequence[str] = (),
    taps: Sequence[str] = (),
    backbone_ends: Sequence[str] = (),
    neck_ends: Sequence[str] = (),
    bgr: bool | None = None,
) -> Bundle:
    """Return a bundle without a mask head. Omitted options are inferred from graph and layout.

    `names` is a class names file, or the labels themselves.
    """
    if layout not in (None, *LAYOUTS):
        raise MaskrtError(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    model = ImportedModel(network, size)
    requested_names = [*taps, *backbone_ends, *neck_ends]
    model.check_tensor_names(requested_names)
    if not (mean or std):
        mean, std = model.metadata.mean, model.metadata.std
    scaling = InputFormat(mean or UNIT_RANGE.mean, std or UNIT_RANGE.std) if mean or std else None
    try:
        match = select_outputs(model, scaling or UNIT_RANGE, layout, tensors)
    except MaskrtError:
        model.require_declared_size()  # the likelier cause
        raise
    fuse_focus_layer(model.graph, model.input_name, model.size)
    fuse_box_distribution(model.graph, model.opset)
    if match.mask_name and match.layout.mask_output == "prototypes":
        fuse_prototype_upsampling(model.graph, match.mask_name)
    model.remove_unused_nodes([*match.tensor_names, *requested_names])
    input_format = _resolve_input_format(model, match, scaling, letterbox, bgr)
    labels = _resolve_labels(model, match, names)
    resolved_taps = () if match.mask_name else resolve_taps(model, taps)
    ends = {"pre": [model.input_name], "backbone": backbone_ends, "neck": neck_ends}
    stage_ends = {
        stage: tuple(MODEL_PREFIX + name for name in names)
        for stage, names in ends.items()
        if names
    }
    keep = [*(tap.source for tap in resolved_taps), *(n for e in stage_ends.values() for n in e)]
    graph, stride = _build_graph(model, match, input_format, len(labels), keep)
    if model.opset < _INT8_OPSET:
        upgrade_opset(graph, _INT8_OPSET)

    candidate_count = len(match.outputs[0].values)
    log.info("Outputs: %s (%d classes, %d candidates)", match, len(labels), candidate_count)
    log.info("Input: --size %dx%d %s", *model.size[::-1], input_format)
    if stride:
        log.info("It runs at each image's aspect ratio, in multiples of %d pixels", stride)
    return assemble(
        {"detector": graph},
        pipeline="usd",
        labels=labels,
        preprocessing=Preprocessing(
            *model.size,
            letterbox=input_format.letterbox,
            pad_value=input_format.pad_value,
            anchor=input_format.anchor,
            rounding=input_format.rounding,
            stride=stride,
        ),
        nms=match.layout.nms,
        conf=match.layout.conf,
        taps=resolved_taps,
        stage_ends=stage_ends,
        origins=(model.origin,),
    )


def _build_graph(
    model: ImportedModel,
    match: LayoutMatch,
    input_format: InputFormat,
    class_count: int,
    keep: Sequence[str],
) -> tuple[onnx.ModelProto, int | None]:
    """Return the detector graph, and its stride if its height and width are dynamic."""
    candidate_count = len(match.outputs[0].values)

    def build(shapes: DynamicShapes | None) -> onnx.ModelProto:
        op = model.create_builder(input_format)
        _add_decoding(op, model, match, class_count)
        batch = "batch" if shapes and shapes.supports_batches else model.batch_dimension
        sides = ("height", "width") if shapes else model.size
        outputs = _declare_outputs(match, batch, class_count, is_dynamic=bool(shapes))
        return model.make_model(op, outputs, keep, [batch, 3, *sides])

    shapes = None
    if input_format.letterbox and match.layout.has_pixel_boxes:
        if model.batch_dimension == 1:
            generalize_batch_reshapes(model.graph, model.shapes)
        shapes = probe_dynamic_shapes(
            build(DynamicShapes(1, supports_batches=True)),
            model.size,
            None if model.has_dynamic_size else candidate_count,
        )
    if not shapes:
        model.require_declared_size()
    return build(shapes), shapes.stride if shapes else None


def _add_decoding(op: Builder, model: ImportedModel, match: LayoutMatch, class_count: int) -> None:
    outputs = [trace_output(model, output) for output in match.outputs]
    boxes, scores = match.layout.decode(op, model.size, class_count, *outputs)
    op("Identity", boxes, out="boxes")
    op("Identity", scores, out="scores")
    if match.mask_name:
        op("Identity", MODEL_PREFIX + match.mask_name, out=match.layout.mask_output)
    if match.mask_name and match.layout.mask_output == "prototypes":
        start = outputs[0].values.shape[1]
        stop = start + match.mask_shape[0]
        coefficients = add_column_slice(op, outputs[0], start, stop, transposed=True)
        op("Identity", coefficients, out="coefficients")


def _declare_outputs(
    match: LayoutMatch, batch: int | str, class_count: int, is_dynamic: bool
) -> list[onnx.ValueInfoProto]:
    candidates = "candidates" if is_dynamic else len(match.outputs[0].values)
    shapes = {"boxes": [candidates, 4], "scores": [class_count, candidates]}
    if match.mask_name and match.layout.mask_output == "prototypes":
        prototype_count, *sides = match.mask_shape
        shapes["coefficients"] = [prototype_count, candidates]
        shapes["prototypes"] = [
            prototype_count,
            *(("mask_height", "mask_width") if is_dynamic else sides),
        ]
    elif match.mask_name:
        shapes["mask_logits"] = [*match.mask_shape]
    return [make_value_info(name, np.float32, [batch, *shape]) for name, shape in shapes.items()]


def _resolve_input_format(
    model: ImportedModel,
    match: LayoutMatch,
    scaling: InputFormat | None,
    letterbox: bool | None,
    bgr: bool | None,
) -> InputFormat:
    default = match.layout.input_format
    if not scaling and (model.scales_pixels or not match.layout.has_known_scaling):
        reason = "scales pixels itself" if model.scales_pixels else f"has the {match.name} layout"
        raise MaskrtError(
            f"{model.path} {reason}, so its input normalisation cannot be inferred; "
            "pass --mean 0 0 0 --std 1 1 1 for RGB in 0..1, "
            "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 for ImageNet's normalisation, "
            "or --std 0.003922 0.003922 0.003922 for 0..255"
        )
    return replace(
        default,
        mean=(scaling or default).mean,
        std=(scaling or default).std,
        letterbox=default.letterbox if letterbox is None else letterbox,
        bgr=default.bgr if bgr is None else bgr,
    )


def _resolve_labels(
    model: ImportedModel, match: LayoutMatch, names: StrPath | Sequence[str] | None
) -> tuple[str, ...]:
    class_count = match.layout.count_classes(*match.outputs)
    embedded_names = model.metadata.names
    if match.layout.has_unused_classes and class_count:
        names_by_id = read_sparse_class_names(names, class_count) if names else embedded_names
        return tuple(names_by_id.get(class_id, str(class_id)) for class_id in range(class_count))
    if embedded_names and class_count not in (None, len(embedded_names)):
        raise MaskrtError(
            f"{model.path} names {len(embedded_names)} classes, but read as {match.name} "
            f"it has {class_count}; export a plain detector, or choose another --layout"
        )
    class_count = len(embedded_names) or class_count or infer_class_count(model)
    if not (class_count or names):
        raise MaskrtError(f"{model.path} does not declare its class count; pass --names")
    if not (names or embedded_names):
        log.info("%s names no classes, so labels are class IDs; see export --names", model.path)
    labels = read_class_names(
        names or sort_by_class_id(model.path, embedded_names) or None, class_count
    )
    class_ids = match.layout.get_class_ids(*match.outputs)
    if class_ids is not None and class_ids.max() >= len(labels):
        raise MaskrtError(
            f"the network outputs class {class_ids.max():.0f}, but there are only "
            f"{len(labels)} names; pass the names file that it was trained with"
        )
    return labels
