"""Decides what each annotation needs, and adds a mask to its record."""

import math
import re
from enum import Enum
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from maskrt.core.masks import Masks
from maskrt.instances import MaskFormat
from maskrt.kernels.shapes import paste_masks
from maskrt.media.datasets.coco import Annotation, ImageInfo, parse_segmentation

Box = tuple[float, float, float, float]  # xyxy


class Outcome(Enum):
    """Each value completes the summary's line "N ..."."""

    LABELLED = "got a model-labelled mask"
    KEPT = "kept an existing mask"
    KEPT_RECTANGLE = "kept an existing mask that is only its box (see --replace-masks)"
    CROWD = "got the filled box as a mask: it is a crowd region"
    NOT_FOUND = "got the filled box as a mask: the model found no object in it"
    EMPTY_BOX = "got an empty mask: the box has no area inside the image"
    NO_BOX = "got no mask: there is no bbox of four numbers"
    FAILED = "got no mask: the image failed"


class Plan(NamedTuple):
    outcome: Outcome
    box: Box | None = None  # clipped to the image; None if the annotation gets no mask


class _Attributes(msgspec.Struct):
    rotation: float = 0


class _CvatAnnotation(msgspec.Struct):
    attributes: _Attributes


def plan_annotation(
    annotation: Annotation, record: Raw, image_info: ImageInfo, replace_masks: bool
) -> Plan:
    box = _compute_box(annotation, record)
    mask = parse_segmentation(annotation.segmentation, image_info)
    if box is None:
        return Plan(Outcome.KEPT if mask else Outcome.NO_BOX)
    left, right = (min(max(x, 0), image_info.width) for x in box[::2])
    top, bottom = (min(max(y, 0), image_info.height) for y in box[1::2])
    # In the precision that the models use.
    is_empty = np.float32(right) <= np.float32(left) or np.float32(bottom) <= np.float32(top)
    if mask and (annotation.iscrowd or is_empty):
        return Plan(Outcome.KEPT)
    if mask and not replace_masks:
        return Plan(Outcome.KEPT_RECTANGLE if _is_box_outline(mask, box) else Outcome.KEPT)
    outcome = Outcome.CROWD if annotation.iscrowd else Outcome.LABELLED
    return Plan(Outcome.EMPTY_BOX if is_empty else outcome, (left, top, right, bottom))


def _compute_box(annotation: Annotation, record: Raw) -> Box | None:
    """A negative side extends backwards. A rotated box gives its bounds."""
    if annotation.bbox is None or len(annotation.bbox) != 4:
        return None
    x, y, width, height = annotation.bbox
    try:
        degrees = msgspec.json.decode(
            record, type=_CvatAnnotation, strict=False
        ).attributes.rotation
        angle = math.radians(degrees)
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    except (msgspec.ValidationError, ValueError):
        cosine, sine = 1, 0
    half_width = (abs(width) * cosine + abs(height) * sine) / 2
    half_height = (abs(width) * sine + abs(height) * cosine) / 2
    x, y = x + width / 2, y + height / 2
    box = x - half_width, y - half_height, x + half_width, y + half_height
    return box if all(map(math.isfinite, box)) else None


def _is_box_outline(mask: list[list[float]] | dict[str, Any], box: Box) -> bool:
    if isinstance(mask, dict) or len(mask) != 1 or len(mask[0]) not in (8, 10):
        return False
    points = np.reshape(mask[0], (-1, 1, 2))
    return bool((np.abs(points - np.reshape(box, (2, 2))).min(axis=1) <= 1).all())


def fill_box(box: Box, image_info: ImageInfo) -> Masks:
    size = image_info.height, image_info.width
    return paste_masks(np.ones((1, 2, 2), np.float32), np.array([box]), size)


def encode_mask(mask: Masks, mask_format: MaskFormat) -> dict[str, Any]:
    """Return the `segmentation` and `area` of the one mask in `mask`."""
    if mask_format == "rle":
        segmentation: Any = mask.rle()[0]
    else:
        segmentation = [ring.ravel().tolist() for ring in mask.polygons()[0]]
    return {"segmentation": segmentation, "area": int(mask.areas()[0])}


def encode_empty_box(box: Box) -> dict[str, Any]:
    """Use a polygon of no area, because pycocotools cannot read an empty list of polygons."""
    left, top, right, bottom = box
    return {"segmentation": [[left, top, right, top, right, bottom, left, bottom]], "area": 0}


def update_record(
    record: Raw, annotation: Annotation, image_info: ImageInfo, new_fields: dict[str, Any]
) -> dict[str, Any]:
    """Return the record's fields. Those that stay are left as text, exactly as they were."""
    fields: dict[str, Any] = msgspec.json.decode(record, type=dict[str, Raw])
    if new_fields:
        for key in ("model_labelled", "predicted_iou"):  # they described the previous mask
            fields.pop(key, None)
        has_content = re.search(rb"\d", annotation.segmentation)
        if has_content and not parse_segmentation(annotation.segmentation, image_info):
            fields["malformed_segmentation"] = annotation.segmentation
    fields |= new_fields
    # COCO's evaluators require these keys.
    fields.setdefault("iscrowd", 0)
    if "area" not in fields:
        mask = parse_segmentation(annotation.segmentation, image_info)
        if isinstance(mask, list):
            fields["area"] = round(sum(map(_compute_polygon_area, mask)), 2)
        elif annotation.bbox and len(annotation.bbox) == 4:
            fields["area"] = abs(annotation.bbox[2] * annotation.bbox[3])
    return fields


def _compute_polygon_area(coordinates: list[float]) -> float:
    x, y = np.reshape(coordinates, (-1, 2)).T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
