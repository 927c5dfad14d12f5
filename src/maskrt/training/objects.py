"""Reads and validates the annotated objects that training uses."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskrt.core.geometry import box_iou
from maskrt.core.progress import show_progress
from maskrt.media.datasets.coco import Dataset, ImageInfo, encode_annotation_rle, import_mask_tools


@dataclass(frozen=True)
class Scene:
    """The valid annotated objects of one image."""

    image_info: ImageInfo
    boxes: np.ndarray  # (N, 4) xyxy bounding boxes of the masks
    class_ids: np.ndarray
    masks: list[dict[str, Any]]  # RLE


def read_scenes(dataset: Dataset) -> tuple[list[Scene], Counter[str]]:
    """Return the scenes with at least one valid mask, and the skipped mask counts by reason."""
    tools = import_mask_tools()
    scenes = []
    skipped_counts = Counter[str]()
    for image_info in show_progress(dataset.image_infos, "Checking masks", "images"):
        usable = []
        for annotation in dataset.annotations[image_info.id]:
            if annotation.iscrowd:
                skipped_counts["crowd"] += 1
            elif (rle := encode_annotation_rle(annotation, image_info)) is None:
                skipped_counts["missing or malformed"] += 1
            elif (box := _xywh_to_xyxy(tools.toBbox(rle)))[2] <= box[0]:
                skipped_counts["empty"] += 1
            elif len(annotation.bbox or ()) == 4 and _boxes_mismatch(
                box, _xywh_to_xyxy(annotation.bbox)
            ):
                skipped_counts["inconsistent with bbox"] += 1
            else:
                usable.append((box, dataset.class_ids[annotation.category_id], rle))
        if usable:
            boxes, class_ids, masks = zip(*usable, strict=True)
            scenes.append(Scene(image_info, np.array(boxes), np.array(class_ids), list(masks)))
    return scenes, skipped_counts


def _xywh_to_xyxy(xywh: Any) -> np.ndarray:
    x, y, width, height = xywh
    return np.array([x, y, x + width, y + height], np.float64)


def _boxes_mismatch(mask_box: np.ndarray, annotated_box: np.ndarray) -> bool:
    """Rasterization moves an edge by up to a pixel, so IoU alone would reject small boxes."""
    return (
        np.abs(mask_box - annotated_box).max() > 2
        and not box_iou(mask_box[None], annotated_box[None])[0, 0] >= 0.5
    )
