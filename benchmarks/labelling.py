"""`maskrt label` on the boxes of a COCO file: its quality, its speed beside SAM, and its memory.

labelling.py quality IMAGES ANNOTATIONS [--head NAME]   (also fits the predicted IoU's weights)
labelling.py speed IMAGES ANNOTATIONS [--sam-images N]
labelling.py memory IMAGES ANNOTATIONS [--stand-in]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from maskrt.core.threads import get_cpu_count
from maskrt.jobs.labelling import labellers
from maskrt.jobs.labelling.job import LabellingJob
from maskrt.media.datasets.loader import read_document
from maskrt.runtime import box_masks

SAM = "facebook/sam2.1-hiera-tiny"
Content = dict[str, Any]


def select_images(content: Content, images: Sequence[Content]) -> Content:
    ids = {image["id"] for image in images}
    annotations = [a for a in content["annotations"] if a["image_id"] in ids]
    return content | {"images": list(images), "annotations": annotations}


def write_boxes(content: Content, path: Path) -> Path:
    annotations = [a | {"segmentation": []} for a in content["annotations"]]
    path.write_text(json.dumps(content | {"annotations": annotations}))
    return path


def run_job(images: Path, annotations: Path, labeller: labellers.Labeller) -> list[Content]:
    """Label with an empty cache."""
    os.environ["MASKRT_CACHE"] = tempfile.mkdtemp(dir=annotations.parent)
    with closing(LabellingJob(read_document(images, annotations), labeller)) as job:
        job.run()
        return [json.loads(record) for record in job.list_records()]


def compute_true_ious(content: Content, records: Sequence[Content]) -> np.ndarray:
    """Return the IoU of each model-labelled record with its annotation in `content`."""
    from pycocotools import mask as coco_mask

    sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    ious = []
    for pair in zip(content["annotations"], records, strict=True):
        if pair[1].get("model_labelled"):
            size = sizes[pair[0]["image_id"]]
            rles = (
                [coco_mask.merge(coco_mask.frPyObjects(a["segmentation"], *size))] for a in pair
            )
            ious.append(coco_mask.iou(*rles, [0])[0, 0])
    return np.array(ious)


def make_portable_labeller(content: Content, head: str, threads: int | None) -> labellers.Labeller:
    return labellers.PortableLabeller(head, [c["name"] for c in content["categories"]], threads)


def measure_quality(arguments: argparse.Namespace, content: Content, directory: Path) -> None:
    from scipy.stats import spearmanr

    # Where a file has them, these keys select the images with every class and original masks.
    images = [
        image
        for image in content["images"]
        if (image.get("labelled", "all"), image.get("masks", "official")) == ("all", "official")
    ]
    content = select_images(content, images[: arguments.limit])
    annotations = [a for a in content["annotations"] if not a["iscrowd"] and a["segmentation"]]
    order = {image["id"]: index for index, image in enumerate(images)}
    content["annotations"] = sorted(annotations, key=lambda a: order[a["image_id"]])
    features = []
    compute_features = box_masks.compute_iou_features

    def record_features(shapes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        features.append(compute_features(shapes, boxes))
        return features[-1]

    box_masks.compute_iou_features = record_features
    labeller = make_portable_labeller(content, arguments.head, threads=1)
    records = run_job(arguments.images, write_boxes(content, directory / "boxes.json"), labeller)
    actual = compute_true_ious(content, records)
    predicted = np.array([r["predicted_iou"] for r in records if "predicted_iou" in r])
    print(f"{len(actual)} masks; mean IoU {actual.mean():.3f}, predicted {predicted.mean():.3f}")
    print(f"Rank correlation {spearmanr(predicted, actual)[0]:.2f}")
    errors = np.abs(predicted - actual).mean(), np.abs(actual - actual.mean()).mean()
    print("Mean absolute error {:.3f}; of a constant {:.3f}".format(*errors))
    is_least_certain = predicted <= np.quantile(predicted, 0.1)
    print(
        f"Least certain tenth: mean IoU {actual[is_least_certain].mean():.3f}, with "
        f"{is_least_certain[actual < 0.5].mean():.0%} of the masks under 0.5"
    )
    print("Fitted weights:", np.linalg.lstsq(np.concatenate(features), actual, rcond=None)[0])


def measure_speed(arguments: argparse.Namespace, content: Content, directory: Path) -> None:
    """Both models are loaded and warm, and alternate on each image."""
    import torch

    from maskrt.training.sam import SamLabeller

    torch.set_num_threads(arguments.threads)
    models = {arguments.head: make_portable_labeller(content, arguments.head, arguments.threads)}
    models[SAM] = SamLabeller(SAM)
    # Images with the dataset's mean number of boxes, on which the head's time depends.
    mean_count = len(content["annotations"]) / len(content["images"])
    subsets = sorted(
        (select_images(content, [image]) for image in content["images"]),
        key=lambda subset: abs(len(subset["annotations"]) - mean_count),
    )
    times: dict[str, list[np.ndarray]] = {name: [] for name in models}
    for subset in subsets[: 1 + arguments.sam_images]:
        path = write_boxes(subset, directory / "boxes.json")
        for name, labeller in models.items():
            start = read_clocks()
            run_job(arguments.images, path, labeller)
            times[name].append(read_clocks() - start)
    head_times, sam_times = (np.mean(rows[1:], axis=0) for rows in times.values())
    start = read_clocks()
    run_command(arguments, write_boxes(content, directory / "all.json"), "output.json")
    command_times = read_clocks() - start
    image_count = len(content["images"])
    for index, clock in enumerate(("Wall time", "CPU time")):
        head, sam, command = head_times[index], sam_times[index], command_times[index]
        print(f"{clock}, mean of {arguments.sam_images} images:")
        print(f"  {arguments.head} {head:.3f} s, {SAM} {sam:.2f} s: {sam / head:.0f}x")
        print(
            f"  the whole command on {image_count} images {command:.1f} s: "
            f"{sam * image_count / command:.0f}x, with SAM's time extrapolated"
        )


def read_clocks() -> np.ndarray:
    """Return the wall time, and the CPU time of this process and its children."""
    return np.array([time.perf_counter(), time.process_time() + sum(os.times()[2:4])])


def measure_memory(arguments: argparse.Namespace, content: Content, directory: Path) -> None:
    """Each copy of an image is a link with its own name, and boxes that miss the cache."""
    (images := directory / "images").mkdir()
    for copy_count in (1, 10):
        copies = content | {"images": [], "annotations": []}
        for copy in range(copy_count):
            if not (images / str(copy)).exists():
                (images / str(copy)).symlink_to(arguments.images.resolve())
            for image in content["images"]:
                name = f"{copy}/{image['file_name']}"
                copies["images"].append(image | {"id": f"{copy}-{image['id']}", "file_name": name})
            for a in content["annotations"]:
                ids = {"id": len(copies["annotations"]), "image_id": f"{copy}-{a['image_id']}"}
                bbox = [a["bbox"][0] + copy / 100, *a["bbox"][1:]]
                copies["annotations"].append(a | ids | {"bbox": bbox})
        path = write_boxes(copies, directory / "boxes.json")
        linked_arguments = argparse.Namespace(**vars(arguments) | {"images": images})
        seconds, megabytes = run_command(linked_arguments, path, f"{copy_count}.json")
        print(f"{len(copies['annotations'])} annotations: {seconds:.1f} s, {megabytes:.0f} MB")


# Replaces the head's network by one that predicts a disc; everything else runs as usual.
_STAND_IN = """
import numpy as np
from maskrt.runtime.box_masks import BoxMasker
disc = (1 - np.hypot(*np.mgrid[-1:1:64j, -1:1:64j])).astype(np.float32)
BoxMasker.predict_shapes = lambda self, pixels, boxes, _: np.tile(disc, (len(boxes), 1, 1))
"""
# A child's ru_maxrss would include this process's peak.
_COMMAND = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from maskrt.cli import main
main()
"""


def run_command(arguments: argparse.Namespace, boxes: Path, output: str) -> tuple[float, float]:
    """Return the seconds and peak megabytes of `maskrt label` with an empty cache."""
    options = ["--images", arguments.images, "--annotations", boxes, "--head", arguments.head]
    options += ["--threads", str(arguments.threads)]
    program = _STAND_IN * arguments.stand_in + _COMMAND
    command = [sys.executable, "-c", program, "label", *options, "-o", boxes.parent / output]
    environment = os.environ | {"MASKRT_CACHE": tempfile.mkdtemp(dir=boxes.parent)}
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=environment)
    return time.perf_counter() - start, int(printed.split()[-1]) * 1024 / 1e6


def main() -> None:
    measurements = {"quality": measure_quality, "speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--head", default="portable")
    parser.add_argument("--limit", type=int, help="quality: the number of images")
    parser.add_argument("--sam-images", type=int, default=3)
    parser.add_argument("--threads", type=int, default=get_cpu_count())
    parser.add_argument("--stand-in", action="store_true")
    arguments = parser.parse_args()
    content = json.loads(arguments.annotations.read_text())
    with tempfile.TemporaryDirectory() as directory:
        measurements[arguments.measurement](arguments, content, Path(directory))


if __name__ == "__main__":
    main()
