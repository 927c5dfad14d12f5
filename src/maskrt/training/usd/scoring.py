"""Evaluates mask heads on ground-truth boxes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from maskrt.core.progress import show_progress
from maskrt.media.datasets.coco import import_mask_tools
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.pipelines.usd import UsdPipeline
from maskrt.training.objects import Scene


def compare_heads(
    bundles: Mapping[str, Bundle],
    scenes: Sequence[Scene],
    read_image: Callable[[Scene], np.ndarray | None],
) -> dict[str, float]:
    """Return the mean mask IoU in ground-truth boxes of each bundle and of a "filled box"."""
    ious = defaultdict(list)
    for name, bundle in bundles.items():
        pipeline = Model(bundle, "cpu").pipeline
        assert isinstance(pipeline, UsdPipeline)
        for scene in show_progress(scenes, f"Scoring the {name}", "images"):
            if (image := read_image(scene)) is not None:
                masks = pipeline.segment_boxes(image, scene.boxes, scene.class_ids)
                ious[name].append(compute_mask_ious(masks.rle(), scene))
    for scene in scenes if ious else ():
        areas = (scene.boxes[:, 2:] - scene.boxes[:, :2]).prod(1)
        ious["filled box"].append(import_mask_tools().area(scene.masks) / areas)
    return {name: float(np.concatenate(values).mean()) for name, values in ious.items()}


def compute_mask_ious(predicted_masks: Sequence[dict[str, Any]], scene: Scene) -> np.ndarray:
    pairs = zip(predicted_masks, scene.masks, strict=True)
    return np.array(
        [import_mask_tools().iou([predicted], [target], [0])[0, 0] for predicted, target in pairs]
    )
