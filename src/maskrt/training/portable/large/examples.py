"""The large portable head's training examples: augmented crops, with their frozen features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
import torch
from scipy import ndimage

from maskrt.export.presets.dinov2 import DINOV2_WEIGHTS
from maskrt.export.presets.large_head import CROP_SIZE, insert_trunk
from maskrt.media.datasets.coco import import_mask_tools, read_dataset
from maskrt.media.datasets.label_maps import find_pairs
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.training.cache import quantize_features
from maskrt.training.objects import read_scenes
from maskrt.training.portable.augmentation import augment_objects
from maskrt.training.portable.large.frozen import make_feature_graph
from maskrt.training.portable.large.network import FEATURE_SHAPES
from maskrt.training.portable.network import CONTEXT
from maskrt.training.portable.sources import find_largest_region

OFFICIAL_STYLE, RETRACED_STYLE, SALIENT_STYLE = range(3)
_STORED_TYPES = {"crops": np.uint8, "patches": np.int8}
EXAMPLE_DTYPE = np.dtype(
    [
        *((name, _STORED_TYPES.get(name, "f2"), shape) for name, shape in FEATURE_SHAPES.items()),
        ("target", np.uint8, (1, CROP_SIZE // 2, CROP_SIZE // 2)),
        ("class_index", np.int64),
        ("style", np.int64),
        ("size", np.float32),
    ]
)
_HELD_BACK_INTERVAL = 25  # the small head was not trained on one image in this many
_MIN_SIZE = 18  # pixels, as the side of a square of the box's area
# People and cars are most of the masks, so they get fewer views and a larger minimum size.
_COMMON_CLASS_COUNT, _COMMON_SIZE_FACTOR = 2, 1.3
_COMMON_VIEW_COUNT, _RARE_VIEW_COUNT = 2, 4
_STATISTICS_CROP_COUNT = 88


class View(NamedTuple):
    crop: np.ndarray  # (3, S, S) uint8
    target: np.ndarray  # (1, S/2, S/2) uint8 coverage
    class_index: int
    style: int
    size: float


def generate_coco_views(image_directory: Path, annotation_file: Path) -> Iterator[View]:
    """The file must list COCO's 80 categories. An image's `masks` key may say `retraced`."""
    dataset = read_dataset(image_directory, annotation_file, labels=None)
    images = msgspec.json.decode(annotation_file.read_bytes())["images"]
    retraced_ids = {image["id"] for image in images if image.get("masks") == "retraced"}
    scenes = [s for index, s in enumerate(read_scenes(dataset)[0]) if index % _HELD_BACK_INTERVAL]
    class_counts = Counter(class_id for scene in scenes for class_id in scene.class_ids)
    common_ids = dict(class_counts.most_common(_COMMON_CLASS_COUNT))
    for scene in scenes:
        image = dataset.read(scene.image_info)
        style = RETRACED_STYLE if scene.image_info.id in retraced_ids else OFFICIAL_STYLE
        for box, class_id, rle in zip(scene.boxes, scene.class_ids, scene.masks, strict=True):
            is_common = class_id in common_ids
            if np.sqrt((box[2:] - box[:2]).prod()) >= _MIN_SIZE * _COMMON_SIZE_FACTOR**is_common:
                mask = import_mask_tools().decode(rle)
                for _ in range(_COMMON_VIEW_COUNT if is_common else _RARE_VIEW_COUNT):
                    yield make_view(image, mask, class_id + 1, style)


def generate_salient_views(image_directory: Path, mask_directory: Path) -> Iterator[View]:
    for pair in find_pairs(image_directory, mask_directory):
        image, label_map = pair.read()
        if (mask := find_largest_region(label_map.labels)).any():
            yield make_view(image, mask.view(np.uint8), 0, SALIENT_STYLE)


def make_view(image: np.ndarray, mask: np.ndarray, class_index: int, style: int) -> View:
    """Return a randomized crop of the object whose (H, W) uint8 `mask` is 1."""
    rows, columns = ndimage.find_objects(mask)[0]
    box = np.array([[columns.start, rows.start, columns.stop, rows.stop]]) / (mask.shape[::-1] * 2)
    box_mask = torch.tensor(mask[None, rows, columns]) * 255
    pixels = torch.tensor(image).permute(2, 0, 1)[None]
    crops, targets = augment_objects(pixels, box_mask, torch.tensor(box).float(), CROP_SIZE)
    crop, target = (values[0].round().byte().numpy() for values in (crops, targets * 255))
    return View(crop, target, class_index, style, box_mask.numel() ** 0.5)


class ExampleEncoder:
    """Runs the frozen networks. DINOv2's channels are standardized over a sample of `views`."""

    def __init__(self, views: Sequence[View]) -> None:
        graph = make_feature_graph()
        insert_trunk(graph, safetensors.numpy.load_file(DINOV2_WEIGHTS.fetch()))
        self._engine = CpuEngine(graph.SerializeToString(), threads=1)
        sample = views[:: len(views) // _STATISTICS_CROP_COUNT + 1]
        patches = torch.from_numpy(self._extract_features(sample)["patches"])
        self.patch_std, self.patch_mean = torch.std_mean(patches, (0, 1, 2))

    def __call__(self, views: Sequence[View]) -> np.ndarray:
        examples = np.zeros(len(views), EXAMPLE_DTYPE)
        features = self._extract_features(views)
        patches = (torch.from_numpy(features["patches"]) - self.patch_mean) / self.patch_std
        features |= {"patches": quantize_features(patches), "crops": features["crops"].round()}
        for name, values in features.items():
            examples[name] = values
        for name in View._fields[1:]:
            examples[name] = [getattr(view, name) for view in views]
        return examples

    def _extract_features(self, views: Sequence[View]) -> dict[str, np.ndarray]:
        margin = (1 - 1 / CONTEXT) / 2  # the head's crop of this box is the whole view
        box = np.array([margin, margin, 1 - margin, 1 - margin], np.float32)
        crops = np.stack([view.crop for view in views])
        return self._engine({"image": crops, "kept_boxes": np.tile(box, (len(views), 1, 1))})
