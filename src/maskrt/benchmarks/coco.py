"""COCO box and mask AP. Needs the `eval` extra."""

import logging
from typing import Any

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.progress import show_progress
from maskrt.media.datasets.coco import Dataset, ImageInfo, encode_annotation_rle, import_mask_tools
from maskrt.runtime.concurrency import configure_for_throughput, map_in_parallel
from maskrt.runtime.model import Model

with require_extra("eval"):
    from faster_coco_eval import COCO, COCOeval_faster

log = logging.getLogger(__name__)

_METRIC_NAMES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")

Record = dict[str, Any]


def evaluate_coco(
    model: Model, dataset: Dataset, ground_truth: list[Record] | None = None
) -> dict[str, Any]:
    """Return {"images": count, "box": metrics, "mask": metrics}; metrics are in 0..1 or None."""
    ground_truth = ground_truth or make_ground_truth(dataset, model.gives_masks)
    model = configure_for_throughput(model)
    with_masks = model.gives_masks and any(record["segmentation"] for record in ground_truth)

    def predict_records(image_info: ImageInfo) -> list[Record]:
        return model(dataset.read(image_info)).records()

    predictions = show_progress(
        map_in_parallel(model, predict_records, dataset.image_infos),
        "Evaluating",
        "images",
        len(dataset.image_infos),
    )
    boxes = []
    masks = []
    for image_id, records in enumerate(predictions):
        for record in records:
            common_fields = {
                "image_id": image_id,
                "category_id": record["class_id"],
                "score": record["score"],
            }
            left, top, right, bottom = record["box"]
            # Separate records, so that the size range comes from the box area for box AP and from
            # the mask area for mask AP.
            boxes.append(common_fields | {"bbox": [left, top, right - left, bottom - top]})
            masks.append(common_fields | {"segmentation": record["mask"]})
    return {
        "images": len(dataset.image_infos),
        "box": _compute_ap(dataset, ground_truth, boxes, "bbox"),
        "mask": _compute_ap(dataset, ground_truth, masks, "segm") if with_masks else None,
    }


def make_ground_truth(dataset: Dataset, with_masks: bool) -> list[Record]:
    """Return the annotations with ids from 1, because evaluators treat id 0 as "unmatched"."""
    if with_masks:
        dataset.check_masks()
    records: list[Record] = []
    tools = import_mask_tools()
    missing_masks = []
    for image_id, image_info in enumerate(dataset.image_infos):
        for annotation in dataset.annotations[image_info.id]:
            rle = encode_annotation_rle(annotation, image_info)
            box: list[float] = list(annotation.bbox or (tools.toBbox(rle).tolist() if rle else []))
            if len(box) != 4:
                raise MaskrtError(
                    f"an annotation of {image_info.file_name} has no bbox of four numbers"
                )
            area = annotation.area or (float(tools.area(rle)) if rle else box[2] * box[3])
            record: Record = {
                "id": len(records) + 1,
                "image_id": image_id,
                "category_id": dataset.class_ids[annotation.category_id],
                "iscrowd": int(bool(annotation.iscrowd)),
                "bbox": box,
                "area": area,
                "segmentation": rle,
            }
            records.append(record)
            if rle is None:
                missing_masks.append((record, image_info))
    if with_masks and 0 < len(missing_masks) < len(records):
        log.warning(
            "%d annotations have no usable mask, and count as missed in mask AP", len(missing_masks)
        )
        for record, image_info in missing_masks:
            size = image_info.height, image_info.width
            record["segmentation"] = tools.frPyObjects(
                {"size": size, "counts": [size[0] * size[1]]}, *size
            )
    return records


def _compute_ap(
    dataset: Dataset, ground_truth: list[Record], results: list[Record], iou_type: str
) -> dict[str, float | None]:
    if not results:
        return dict.fromkeys(_METRIC_NAMES, 0.0)
    coco = COCO(
        {
            "images": [
                {"id": i, "height": image_info.height, "width": image_info.width}
                for i, image_info in enumerate(dataset.image_infos)
            ],
            "categories": [
                {"id": i, "name": str(i)} for i in sorted(set(dataset.class_ids.values()))
            ],
            "annotations": ground_truth,
        }
    )
    evaluator = COCOeval_faster(coco, coco.loadRes(results), iou_type, print_function=log.debug)
    evaluator.run()
    metrics = zip(_METRIC_NAMES, evaluator.stats, strict=False)
    return {name: float(value) if value >= 0 else None for name, value in metrics}
