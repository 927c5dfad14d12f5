"""Training targets and loss for the `mdnn` preset's heads."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from maskrt.export.networks.probes import Probe
from maskrt.export.networks.salient_heads import (
    BOX_STRIDE,
    COUNT_CLASSES,
    SalientOutputs,
    compute_corner_grid,
    get_heads_side,
)
from maskrt.kernels.resize import resize
from maskrt.training.cache import make_feature_fields
from maskrt.training.mdnn.sources import FRAGMENT_LABEL, Sample

_MAX_OBJECTS = 24  # box targets are kept for this many of a view's largest objects
_MIN_AREA_FRACTION = 0.002  # of the view's area
_EDGE_WEIGHT = 5

Batch = Mapping[str, Tensor]  # the fields of several examples


def make_example_dtype(image_side: int, probes: Sequence[Probe]) -> np.dtype:
    side = get_heads_side(image_side)
    return np.dtype(
        [
            ("boxes", np.float32, (_MAX_OBJECTS + 1, 4)),  # row 0 is for cells with no object
            # Box loss weight of each object's cells.
            ("weights", np.float32, (_MAX_OBJECTS + 1,)),
            ("count", np.int32),  # -1 where the objects are not known to be the salient ones
            ("objects", np.uint8, (side // BOX_STRIDE,) * 2),
            ("saliency", np.uint8, (side, side)),
            ("image", np.uint8, (side, side, 3)),
            *make_feature_fields(probes),
        ]
    )


def write_example(example: np.ndarray, sample: Sample) -> None:
    """Fill every field of the one-row array `example`, except the trunk's features."""
    labels = sample.labels
    planes = np.empty((3, *example["image"].shape[1:3]), np.uint8)
    resize(sample.image, planes)  # as the exported graph does
    example["image"] = planes.transpose(1, 2, 0)
    foreground = Image.fromarray((labels > 0) * np.uint8(255))
    example["saliency"] = foreground.resize(
        example["saliency"].shape[1:], Image.Resampling.BILINEAR
    )
    example["count"] = min(sample.count, COUNT_CLASSES - 1) if sample.salient else -1
    areas = np.bincount(labels.ravel(), minlength=FRAGMENT_LABEL)[1:FRAGMENT_LABEL] / labels.size
    slices = ndimage.find_objects(labels, FRAGMENT_LABEL - 1)
    row_by_label = np.zeros(256, np.uint8)
    for row, index in enumerate(np.argsort(-areas)[:_MAX_OBJECTS], start=1):
        if areas[index] >= _MIN_AREA_FRACTION:
            y, x = slices[index]
            row_by_label[index + 1] = row
            example["boxes"][0, row] = np.divide([x.start, y.start, x.stop, y.stop], len(labels))
            # A connected component may be several touching objects, so it gets a lower weight.
            example["weights"][0, row] = areas[index] ** -0.5 * (
                1 if sample.has_instance_labels else 0.4
            )
    example["objects"] = Image.fromarray(row_by_label[labels]).resize(
        example["objects"].shape[1:], Image.Resampling.NEAREST
    )


def load_batch(examples: np.ndarray, indices: np.ndarray) -> Batch:
    batch = {
        name: torch.from_numpy(examples[name][indices])
        for name in ("boxes", "weights", "count", "objects", "saliency", "image")
    }
    batch["saliency"] = batch["saliency"] / 255
    batch["image"] = batch["image"].permute(0, 3, 1, 2).float()
    return batch


def compute_loss(outputs: SalientOutputs, batch: Batch) -> Tensor:
    is_salient = batch["count"] >= 0
    count_loss = functional.cross_entropy(
        outputs.counts.float(), batch["count"].long(), ignore_index=-1, reduction="sum"
    )
    saliency_losses = _compute_saliency_loss(outputs.saliency.float(), batch["saliency"][:, None])
    salient_loss = 0.15 * count_loss + (saliency_losses * is_salient).sum()
    return salient_loss / is_salient.sum().clamp(min=1) + 1.5 * _compute_box_loss(
        outputs.distances, batch
    )


def _compute_saliency_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return cross-entropy plus 1 − soft IoU per image, with more weight near edges."""
    local_mean = functional.avg_pool2d(
        functional.avg_pool2d(target, 4), 7, 1, 3, count_include_pad=False
    )
    local_mean = functional.interpolate(local_mean, scale_factor=4, mode="bilinear")
    weights = 1 + _EDGE_WEIGHT * (local_mean - target).abs()

    def average(values: Tensor) -> Tensor:
        return (values * weights).sum((1, 2, 3)) / weights.sum((1, 2, 3))

    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    probabilities = logits.sigmoid()
    # The constant defines the IoU of an image with no object.
    intersection = average(probabilities * target) + 2e-3
    union = average(probabilities + target - probabilities * target) + 2e-3
    return average(cross_entropy) + 1 - intersection / union


def _compute_box_loss(distances: Tensor, batch: Batch) -> Tensor:
    """Return the weighted mean of 1 − generalized IoU between predicted and target boxes."""
    rows = batch["objects"].long()
    image_indices = torch.arange(len(rows))[:, None, None]
    centres, signs = compute_corner_grid(rows.shape[1])
    boxes = batch["boxes"][image_indices, rows].permute(0, 3, 1, 2)
    target = ((boxes - centres) * signs).clamp(min=0)
    weights = batch["weights"][image_indices, rows]

    def compute_area(sides: Tensor) -> Tensor:
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    intersection = compute_area(distances.minimum(target))
    union = compute_area(distances) + compute_area(target) - intersection + 1e-6
    losses = 2 - intersection / union - union / (compute_area(distances.maximum(target)) + 1e-6)
    return (losses * weights).sum() / (weights.sum() + 1e-6)
