"""Reads the published data sets as samples."""

from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from maskrt.core.errors import MaskrtError
from maskrt.core.progress import show_progress
from maskrt.media.datasets.coco import import_mask_tools, read_dataset
from maskrt.media.datasets.label_maps import find_pairs, read_label_map
from maskrt.training.objects import read_scenes
from maskrt.training.portable.dataset import Sample, Source, make_sample

_MIN_BOX_SIZE = 0.035  # the side of a square of the box's area, in a unit image
_MAX_BOXES_PER_CLASS, _MAX_BOXES_PER_IMAGE = 5, 14
_ROUND_SIZE = 250  # images
_VALIDATION_INTERVAL = 12  # one image in this many is held back


def read_coco_masks(image_directory: Path, annotation_file: Path) -> Iterator[tuple[str, Sample]]:
    """Each image's file stem and sample. The file must list COCO's 80 categories in ID order."""
    dataset = read_dataset(image_directory, annotation_file, labels=None)
    for index, scene in enumerate(show_progress(read_scenes(dataset)[0], "COCO masks", "images")):
        path = dataset.get_image_path(scene.image_info)
        image_size = scene.image_info.width, scene.image_info.height
        rows = np.flatnonzero(_is_large_enough(scene.boxes / (image_size * 2)))
        if len(rows):
            masks = [import_mask_tools().decode(scene.masks[row]) for row in rows]
            source = Source.COCO if index % _VALIDATION_INTERVAL else Source.VALIDATION
            class_indices = (scene.class_ids[rows] + 1).tolist()
            yield path.stem, make_sample(path.read_bytes(), masks, class_indices, source)


def read_salient_masks(image_directory: Path, mask_directory: Path) -> Iterator[Sample]:
    """The largest connected region of each saliency mask."""
    for pair in show_progress(
        find_pairs(image_directory, mask_directory), "Saliency masks", "images"
    ):
        if (mask := find_largest_region(read_label_map(pair.mask).labels)).any():
            yield make_sample(pair.image.read_bytes(), [mask], [0], Source.SALIENT)


def find_largest_region(labels: np.ndarray) -> np.ndarray:
    """The boolean mask of the largest connected region of nonzero `labels`, if there is one."""
    regions, _ = ndimage.label(labels)
    return regions == np.bincount(regions.ravel(), minlength=2)[1:].argmax() + 1


def read_coco_boxes(
    image_directory: Path, label_directory: Path, excluded_stems: Container[str]
) -> Iterator[Sample]:
    """Samples with no masks, from JPEG images and YOLO box labels. The most useful come first."""
    label_files = [
        path for path in sorted(label_directory.glob("*.txt")) if path.stem not in excluded_stems
    ]
    if not label_files:
        raise MaskrtError(f"{label_directory} has no .txt labels of images that lack masks")
    labels = [_read_boxes(path) for path in show_progress(label_files, "COCO boxes", "images")]
    for index in _rank_images(labels):
        image = (image_directory / f"{label_files[index].stem}.jpg").read_bytes()
        yield Sample(image, *labels[index], [], Source.BOX_PROMPT)


def _rank_images(labels: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[int]:
    """Indices of images with boxes. Each round prefers large boxes of the rarest classes so far."""
    image_indices = np.repeat(np.arange(len(labels)), [len(boxes) for boxes, _ in labels])
    boxes, class_indices = (np.concatenate(column) for column in zip(*labels, strict=True))
    size_values = (np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) / 0.15).clip(max=1)
    is_selected = np.zeros(len(boxes), bool)
    while not is_selected.all():
        class_counts = np.bincount(class_indices, is_selected)
        box_values = size_values * ~is_selected / (class_counts[class_indices] + 100)
        image_values = np.bincount(image_indices, box_values)
        best = np.argsort(-image_values)[: min(_ROUND_SIZE, np.count_nonzero(image_values))]
        is_selected |= np.isin(image_indices, best)
        yield from best.tolist()


def _read_boxes(label_file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The largest boxes of a YOLO label file, as xyxy, and their class indices."""
    rows = np.array(label_file.read_text().split(), np.float32).reshape(-1, 5)
    rows = rows[np.argsort(-rows[:, 3] * rows[:, 4], kind="stable")]
    class_indices, centres, sides = rows[:, 0].astype(np.int16) + 1, rows[:, 1:3], rows[:, 3:]
    boxes = np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, 1)
    rank_in_class = np.tril(class_indices[:, None] == class_indices).sum(1)
    is_kept = _is_large_enough(boxes) & (rank_in_class <= _MAX_BOXES_PER_CLASS)
    kept_rows = np.flatnonzero(is_kept)[:_MAX_BOXES_PER_IMAGE]
    return boxes[kept_rows], class_indices[kept_rows]


def _is_large_enough(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1) >= _MIN_BOX_SIZE**2
