"""Training samples for MDNN, from a directory of masks or from COCO annotations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.kernels.resize import shrink
from maskrt.media.datasets.coco import Dataset, import_mask_tools
from maskrt.media.datasets.label_maps import MAX_LABEL_MAP_INSTANCES, ImageMaskPair, find_pairs
from maskrt.media.datasets.loader import is_mask_directory, read_document
from maskrt.training.objects import Scene, read_scenes

FRAGMENT_LABEL = (
    MAX_LABEL_MAP_INSTANCES  # the label of foreground regions too small to be instances
)
_MIN_GROUP_LEADER_AREA = 0.03  # of the image
_MIN_GROUP_MEMBER_AREA = 0.15  # of the largest object


@dataclass(frozen=True)
class Sample:
    image: np.ndarray  # (H, W, 3) uint8
    labels: np.ndarray  # (H, W) uint8
    # Whether the labelled objects are the salient ones, and so give saliency and count targets.
    salient: bool
    # False if the instances are the connected components of a binary mask.
    has_instance_labels: bool

    @property
    def count(self) -> int:
        """The number of instances with more than 3% of the largest instance's area."""
        areas = np.bincount(self.labels.ravel(), minlength=FRAGMENT_LABEL)[1:FRAGMENT_LABEL]
        return int((areas > 0.03 * areas.max()).sum())

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Sample":
        return replace(
            self,
            image=self.image[top:bottom, left:right],
            labels=self.labels[top:bottom, left:right],
        )

    def flip_horizontally(self) -> "Sample":
        return replace(self, image=self.image[:, ::-1], labels=self.labels[:, ::-1])

    def resize(self, side: int) -> "Sample":
        """Resize to `side` × `side` with the runtime's resampling."""
        planes = np.empty((3, side, side), np.uint8)
        shrink(self.image, planes)
        labels = Image.fromarray(self.labels).resize((side, side), Image.Resampling.NEAREST)
        return replace(self, image=planes.transpose(1, 2, 0), labels=np.array(labels))


Source = Callable[[], Sample]


@dataclass(frozen=True)
class TrainingSet:
    sources: list[Source]
    # Sources of objects for composites, grouped by category.
    cutouts: list[list[Source]]
    # Scenes whose largest objects are several of one class, which are then taken to be salient.
    groups: list[Source] = field(default_factory=list)


def read_training_set(
    images: StrPath, annotations: StrPath, salient: bool, validation_fraction: float = 0
) -> tuple[TrainingSet, TrainingSet]:
    """Return the training set and an evenly spaced `validation_fraction` of the images."""
    if is_mask_directory(Path(annotations)):
        sources: list[Source] = [
            partial(_load_pair, pair, salient) for pair in find_pairs(images, annotations)
        ]
        training, validation = (
            TrainingSet(subset, [subset] if subset else [])
            for subset in _split_validation(sources, validation_fraction)
        )
        return training, validation
    dataset = read_document(Path(images), Path(annotations), split="train").to_dataset()
    scenes, _ = read_scenes(dataset)
    if not scenes:
        raise MaskrtError(f"{annotations} has no usable masks; fit needs polygons or RLE")
    training, validation = (
        _make_training_set(dataset, subset, salient)
        for subset in _split_validation(scenes, validation_fraction)
    )
    return training, validation


def _split_validation(items: list, fraction: float) -> tuple[list, list]:
    is_validation = np.diff(np.floor(np.arange(len(items) + 1) * fraction)) > 0
    training = [items[index] for index in np.flatnonzero(~is_validation)]
    validation = [items[index] for index in np.flatnonzero(is_validation)]
    return training, validation


def _load_pair(pair: ImageMaskPair, salient: bool) -> Sample:
    image, (labels, has_instance_labels) = pair.read()
    if not has_instance_labels:
        regions, _ = ndimage.label(labels, np.ones((3, 3)))
        areas = np.bincount(regions.ravel(), minlength=2)[1:]
        is_large = areas > 0.08 * areas.max()
        ids = np.where(is_large, np.minimum(np.cumsum(is_large), FRAGMENT_LABEL), FRAGMENT_LABEL)
        labels = np.append(0, ids).astype(np.uint8)[regions]
    return Sample(image, labels, salient, has_instance_labels)


def _make_training_set(dataset: Dataset, scenes: Sequence[Scene], salient: bool) -> TrainingSet:
    by_class: dict[int, list[Source]] = defaultdict(list)
    for scene in scenes:
        for index in np.flatnonzero((scene.boxes[:, 2:] - scene.boxes[:, :2]).max(1) >= 100):
            by_class[scene.class_ids[index]].append(
                partial(_load_scene, dataset, scene, salient, [int(index)])
            )
    sources: list[Source] = [
        partial(_load_scene, dataset, scene, salient, range(len(scene.masks))) for scene in scenes
    ]
    groups: list[Source] = [
        partial(_load_scene, dataset, scene, True, indices)
        for scene in scenes
        if not salient and len(indices := _find_group(scene)) > 1
    ]
    return TrainingSet(sources, list(by_class.values()), groups)


def _find_group(scene: Scene) -> list[int]:
    """Return the indices of the largest object and of comparable objects of its class."""
    areas = import_mask_tools().area(scene.masks)
    if areas.max() < _MIN_GROUP_LEADER_AREA * scene.image_info.width * scene.image_info.height:
        return []
    is_same_class = scene.class_ids == scene.class_ids[areas.argmax()]
    return np.flatnonzero(is_same_class & (areas >= _MIN_GROUP_MEMBER_AREA * areas.max())).tolist()


def _load_scene(
    dataset: Dataset, scene: Scene, salient: bool, object_indices: Sequence[int]
) -> Sample:
    tools = import_mask_tools()
    image = dataset.read(scene.image_info)
    labels = np.zeros(image.shape[:2], np.uint8, order="F")
    # Paint in descending area, so that small objects on top of large ones stay visible.
    masks = sorted((scene.masks[index] for index in object_indices), key=tools.area, reverse=True)
    for label, mask in enumerate(masks[: FRAGMENT_LABEL - 1], start=1):
        labels[tools.decode(mask).view(bool)] = label
    return Sample(image, labels, salient, has_instance_labels=True)


def augment_sample(sample: Sample, rng: np.random.Generator) -> Sample:
    """Crop and flip `sample` at random. A non-salient sample is cropped around one object."""
    size = np.array(sample.labels.shape[::-1])
    sides = size * rng.uniform(0.85, 1.1, 2)
    centre = size * rng.uniform(0.3, 0.7, 2)
    boxes = [box for box in ndimage.find_objects(sample.labels) if box]
    if boxes and not sample.salient:
        corners = np.array([[x.start, y.start, x.stop, y.stop] for y, x in boxes])
        lengths = (corners[:, 2:] - corners[:, :2]).max(1)
        index = rng.choice(len(boxes), p=lengths**2 / (lengths**2).sum())
        sides = max(lengths[index] * rng.uniform(1.3, 2.6), 120) * rng.uniform(
            [0.9, 0.8], [1.4, 1.1]
        )
        centre = (corners[index, :2] + corners[index, 2:]) / 2 + sides * rng.uniform(-0.2, 0.2, 2)
    sides = sides.astype(int).clip(1, size)
    start = (centre - sides / 2).astype(int).clip(0, size - sides)
    sample = sample.crop(*start, *(start + sides))
    return sample.flip_horizontally() if rng.random() < 0.5 else sample
