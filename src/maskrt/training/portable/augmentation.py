"""Crops and target masks, as a detector's boxes would frame them."""

import torch
from torch import Tensor
from torch.nn import functional

from maskrt.training.portable.network import CONTEXT
from maskrt.training.portable.sampling import (
    compute_coordinates,
    get_sides,
    sample_maps,
    to_box_frame,
)

_LETTERBOX_VALUE = 128


def _crop_objects(
    images: Tensor, masks: Tensor, tight_boxes: Tensor, boxes: Tensor, crop_size: int
) -> tuple[Tensor, Tensor]:
    """Crops around `boxes`, with the image's edge repeated, and their masks in 0..1."""
    crops = sample_maps(images, *compute_coordinates(boxes, crop_size, CONTEXT), "border")
    coordinates = compute_coordinates(to_box_frame(boxes, tight_boxes), crop_size, CONTEXT)
    return crops, sample_maps(masks[:, None], *coordinates, "zeros") / 255


def augment_objects(
    images: Tensor, masks: Tensor, tight_boxes: Tensor, crop_size: int
) -> tuple[Tensor, Tensor]:
    """Randomized (N, 3, S, S) crops and (N, 1, S/2, S/2) targets, for S = `crop_size`."""
    boxes = _jitter_boxes(tight_boxes)
    crops, targets = _crop_objects(images, masks, tight_boxes, boxes, crop_size)
    # Another object's crop becomes the background, so that context is not the only cue.
    crops = torch.where(_draw_uniform(crops) < 0.03, crops.roll(1, 0).lerp(crops, targets), crops)
    crops = _pad_outside_image(_jitter_colours(crops), boxes)
    is_transposed = _draw_uniform(crops) < 0.05  # poses that photos lack
    crops = torch.where(is_transposed, crops.mT, crops)
    targets = functional.avg_pool2d(targets, 2)
    return crops, torch.where(is_transposed, targets.mT, targets)


def _jitter_boxes(boxes: Tensor) -> Tensor:
    """Adds a detector's errors. Half get left and right swapped, which mirrors the crop."""
    spread = 0.1 * torch.rand_like(boxes[:, :1]) ** 1.5
    errors = (torch.randn_like(boxes) * spread).clamp(-0.25, 0.25)
    boxes = (boxes + errors * get_sides(boxes).repeat(1, 2)).clamp(0, 1)
    left, top, right, bottom = boxes.unbind(1)
    mirrored = torch.stack([right, top, left, bottom], dim=1)
    return torch.where(torch.rand_like(spread) < 0.5, mirrored, boxes)


def _jitter_colours(crops: Tensor) -> Tensor:
    crops = torch.where(_draw_uniform(crops) < 0.06, crops.flip(1), crops)
    saturation = (0.5 + _draw_uniform(crops)) * (_draw_uniform(crops) > 0.06)
    grey = crops.mean(1, keepdim=True)
    gain = (0.7 + 0.55 * _draw_uniform(crops)) * (0.92 + 0.16 * _draw_uniform(crops, 3))
    crops = (grey + (crops - grey) * saturation) * gain + 40 * (_draw_uniform(crops) - 0.5)
    noise_amplitude = 28 * (2 * _draw_uniform(crops) - 1).clamp(min=0) ** 2
    return (crops + (torch.rand_like(grey) - 0.5) * noise_amplitude).clamp(0, 255)


def _pad_outside_image(crops: Tensor, boxes: Tensor) -> Tensor:
    """Black as in the exported head, or the letterbox's grey along one axis."""
    source_size = 140 + 500 * _draw_uniform(crops)  # sampling blends over one source pixel
    letterbox_choice = _draw_uniform(crops)
    coordinates = compute_coordinates(boxes, crops.shape[-1], CONTEXT)
    for values, is_grey in zip(
        coordinates, (letterbox_choice < 0.08, letterbox_choice > 0.8), strict=True
    ):
        coverage = ((0.5 - (values[:, None] - 0.5).abs()) * source_size + 0.5).clamp(0, 1)
        crops = crops * coverage + (1 - coverage) * is_grey * _LETTERBOX_VALUE
    return crops


def _draw_uniform(crops: Tensor, channel_count: int = 1) -> Tensor:
    return torch.rand(len(crops), channel_count, 1, 1, device=crops.device)
