"""Builds a single graph that has passed the accuracy check against its FP32 bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_placement, to_source_boxes
from maskrt.core.manifest import Manifest
from maskrt.export.deployment.single_graph import GraphOptions, build_single_graph
from maskrt.instances import Instances
from maskrt.kernels.shapes import paste_masks
from maskrt.runtime.accuracy_check import (
    CONF,
    MIN_METRICS,
    AccuracyChecker,
    compare_results,
    enforce_check,
)
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine


def build_checked_graph(
    bundle: Bundle, options: GraphOptions, images: Sequence[np.ndarray]
) -> onnx.ModelProto:
    """`bundle` must have a fixed input size. Raise MaskrtError if the check fails."""
    manifest = bundle.manifest
    model = build_single_graph(bundle, options)
    settings = options.get_settings(manifest)
    # The check has its own threshold, which is a constant of the graph, and maskrt's padding.
    check_options = replace(options, conf=CONF, has_black_padding=False)
    is_same_graph = replace(options, conf=settings.conf) == check_options
    checked = model if is_same_graph else build_single_graph(bundle, check_options)
    # ONNX Runtime's rewrites of TensorRT's Q/DQ pairs are not those of a GPU.
    is_simulated = manifest.precision == "int8" and options.device != "cpu"
    engine = CpuEngine(checked.SerializeToString(), optimise=not is_simulated)
    checker = AccuracyChecker(bundle, images, settings=settings)
    actual = [
        _make_instances(engine({"image": batch}), manifest, (image.shape[0], image.shape[1]))
        for image, batch in zip(images, checker.prepare_inputs(), strict=True)
    ]
    subject = f"The single graph in {manifest.precision.upper()}"
    check = compare_results(subject, checker.expected, actual, options.max_instances)
    try:
        enforce_check(check)
    except MaskrtError as error:
        if check.figures.get("mask_iou", 1) < MIN_METRICS["mask_iou"]:
            raise MaskrtError(f"{error}. For finer masks, pass a larger --mask-size") from error
        raise
    return model


def _make_instances(
    outputs: Mapping[str, np.ndarray], manifest: Manifest, size: tuple[int, int]
) -> Instances:
    """Convert the first image's outputs to the source image of `size`, (height, width)."""
    placement = compute_placement(size, manifest.preprocessing)
    input_boxes = outputs["boxes"][0, : outputs["counts"][0]]
    boxes = to_source_boxes(input_boxes, placement, size)
    rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    masks = None
    if "masks" in outputs:
        # A mask spans its whole box, which is unclipped if the graph did not locate the padding.
        scale = [size[1] / placement.width, size[0] / placement.height] * 2
        extents = (input_boxes[rows] - [placement.left, placement.top] * 2) * scale
        masks = paste_masks(outputs["masks"][0, rows] - 0.5, extents, size)
    scores, class_ids = outputs["scores"][0, rows], outputs["class_ids"][0, rows]
    return Instances(size, boxes[rows], scores, class_ids, manifest.labels, masks)
