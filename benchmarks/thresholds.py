"""The score threshold with the best F1 for each detector, over boxes matched at IoU 0.5.

Use images that the detectors were not trained on, and that no reported AP is measured on. If the
annotation file marks images with `labelled`, only those with all classes labelled are used.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from maskrt import Instances
from maskrt.api import open_bundle
from maskrt.core.geometry import box_iou
from maskrt.export.graph.attach_head import detach_head
from maskrt.media.datasets.coco import Annotation, Dataset, read_dataset
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

THRESHOLDS = [*np.arange(0.1, 0.96, 0.05), 0.97]


def match_instances(
    instances: Instances, annotations: list[Annotation], dataset: Dataset
) -> list[tuple[float, bool]]:
    """Return each instance's score and whether it is correct. Those in crowds are omitted."""
    boxes = np.reshape([annotation.bbox for annotation in annotations], (-1, 4))
    boxes[:, 2:] += boxes[:, :2]
    class_ids = np.array([dataset.class_ids[item.category_id] for item in annotations])
    is_crowd = np.array([bool(annotation.iscrowd) for annotation in annotations], bool)
    is_unmatched, results = ~is_crowd, []
    for index in np.argsort(-instances.scores):
        box, is_same_class = instances.boxes[index], class_ids == instances.class_ids[index]
        ious = box_iou(box[None], boxes)[0] * is_same_class * is_unmatched
        overlaps = (np.minimum(box, boxes)[:, 2:] - np.maximum(box, boxes)[:, :2]).clip(0).prod(1)
        if ious.max(initial=0) >= 0.5:
            is_unmatched[ious.argmax()] = False
            results.append((instances.scores[index], True))
        elif not (is_crowd & is_same_class & (overlaps > np.prod(box[2:] - box[:2]) / 2)).any():
            results.append((instances.scores[index], False))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--count", type=int, help="the maximum number of images")
    parser.add_argument(
        "--exclude", type=Path, help="a directory of the detectors' training images"
    )
    args = parser.parse_args()
    excluded = {path.stem for path in args.exclude.iterdir()} if args.exclude else set()
    image_ids = {
        image["id"]
        for image in json.loads(args.annotations.read_bytes())["images"]
        if image.get("labelled", "all") == "all" and Path(image["file_name"]).stem not in excluded
    }
    for name in args.models:
        model = Model(detach_head(open_bundle(name), ()), "cpu", Settings(conf=0.1, threads=1))
        dataset = read_dataset(args.images, args.annotations, model.labels)
        image_infos = [info for info in dataset.image_infos if info.id in image_ids][: args.count]
        results, object_count = [], 0
        for image_info in image_infos:
            annotations = dataset.annotations[image_info.id]
            object_count += sum(not annotation.iscrowd for annotation in annotations)
            results += match_instances(model(dataset.read(image_info)), annotations, dataset)
        scores, is_correct = np.transpose(results)
        print(f"{name}: {len(image_infos)} images, {object_count} objects")
        for threshold in THRESHOLDS:
            kept = is_correct[scores >= threshold]
            print(
                f"  conf {threshold:.2f}: F1 {2 * kept.sum() / (len(kept) + object_count):.3f}, "
                f"precision {kept.sum() / max(len(kept), 1):.3f}"
            )


if __name__ == "__main__":
    main()
