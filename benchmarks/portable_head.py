"""The mask heads' accuracy in true boxes, or their time for 20 objects beside YOLOv4's.

portable_head.py iou IMAGES ANNOTATIONS   (a COCO file, or a directory of people's label maps)
portable_head.py time yolov4.cfg
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from tabulate import tabulate
from timing import describe_machine, time_interleaved

import maskrt
from maskrt.api import open_bundle
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.presets.head_paths import PORTABLE_HEADS
from maskrt.export.presets.pretrained_heads import attach_pretrained_head
from maskrt.media.datasets.coco import import_mask_tools, read_dataset
from maskrt.media.datasets.label_maps import find_pairs
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from maskrt.training.objects import read_scenes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.darknet import write_darknet

MIN_AREA = 32 * 32  # pixels
BOUNDARY_FRACTION = 0.02  # of the image's diagonal, as in Cheng and others, CVPR 2021


def read_objects(
    images: str, annotations: str, labels: tuple[str, ...]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each image, its (N, H, W) boolean masks and their class IDs."""
    if Path(annotations).is_dir():
        for pair in find_pairs(images, annotations):
            image, label_map = pair.read()
            masks = label_map.labels == np.arange(1, label_map.labels.max() + 1)[:, None, None]
            yield image, masks, np.full(len(masks), labels.index("person"))
        return
    dataset = read_dataset(images, annotations, labels)
    for scene in read_scenes(dataset)[0]:
        masks = np.array([import_mask_tools().decode(rle) for rle in scene.masks], bool)
        yield dataset.read(scene.image_info), masks, scene.class_ids


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


def find_boundary(mask: np.ndarray) -> np.ndarray:
    """The pixels of `mask` that are near its outline or the image's edge."""
    width = round(BOUNDARY_FRACTION * np.hypot(*mask.shape))
    return mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="constant")


def measure_iou(images: str, annotations: str) -> None:
    tiny = open_bundle("usd-yolov4-tiny")
    bundles = {"fitted": tiny} | {
        name: attach_pretrained_head(tiny, name) for name in PORTABLE_HEADS
    }
    pipelines = {name: Model(bundle, "cpu").pipeline for name, bundle in bundles.items()}
    scores = defaultdict(list)
    for image, masks, class_ids in read_objects(images, annotations, tiny.manifest.labels):
        is_large = masks.sum((1, 2)) > MIN_AREA
        if not is_large.any():
            continue
        masks, class_ids = masks[is_large], class_ids[is_large]
        boxes, boundaries = maskrt.Masks.from_dense(masks).boxes(), list(map(find_boundary, masks))
        predictions = {
            f"{name}, in usd-yolov4-tiny": pipeline.segment_boxes(image, boxes, class_ids)
            for name, pipeline in pipelines.items()
        }
        for name in PORTABLE_HEADS:
            predictions[f"{name}, in masks_for"] = maskrt.masks_for(image, boxes, head=name)
        for name, predicted in predictions.items():
            scores[name] += [
                (compute_iou(actual, expected), compute_iou(find_boundary(actual), boundary))
                for actual, expected, boundary in zip(
                    predicted.dense(), masks, boundaries, strict=True
                )
            ]
    rows = [(name, len(values), *np.mean(values, axis=0)) for name, values in scores.items()]
    print(tabulate(rows, ("Head", "Objects", "IoU", "Boundary IoU"), floatfmt=".3f"))


def measure_time(cfg: str) -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        weights = write_darknet(Path(directory), Path(cfg).read_text())["weights"]
        detector = import_darknet(cfg, weights, size=(608, 608))
    inputs = {
        "image": rng.integers(0, 256, (1, 3, 608, 608), np.uint8),
        "kept_boxes": np.sort(rng.random((1, 20, 2, 2), np.float32), axis=2).reshape(1, 20, 4),
        "kept_classes": np.zeros((1, 20), np.int32),
    }
    graphs = {"detector": detector.graph("detector")}
    graphs |= {
        name: attach_pretrained_head(detector, name).graph("head") for name in PORTABLE_HEADS
    }
    calls = {name: partial(CpuEngine(graph), inputs) for name, graph in graphs.items()}
    print(describe_machine("onnxruntime"))
    times = time_interleaved(calls, 3, 5)
    for name, milliseconds in times.items():
        print(f"{name}: {milliseconds:.1f} ms, {milliseconds / times['detector']:.1%} of YOLOv4's")


if __name__ == "__main__":
    {"iou": measure_iou, "time": measure_time}[sys.argv[1]](*sys.argv[2:])
