"""Randomly scaled, shifted, flipped and recoloured views of images, as a detector's input."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from maskrt.core.manifest import Preprocessing
from maskrt.training.portable.sampling import (
    compute_coordinates,
    get_sides,
    sample_maps,
    to_box_frame,
)
from maskrt.training.usd.sources import Chunk

_ZOOM_RANGE = math.log(0.7), math.log(1.6)
_MIN_VISIBLE_FRACTION = 0.5  # of an object's box


class Views(NamedTuple):
    """One view of each image of a chunk, and each object's xyxy boxes in 0..1 of its view."""

    images: Tensor  # (M, channels, height, width) uint8
    boxes: Tensor  # (N, 4) clipped to `bounds`
    is_visible: Tensor  # (N,)
    bounds: Tensor  # (N, 4) the part of the view that the object's image covers
    mask_frames: Tensor  # (N, 4) the unclipped boxes; left exceeds right in a flipped view
    masks: Tensor

    def clip_boxes(self, boxes: Tensor) -> Tensor:
        return boxes.clamp(self.bounds[:, :2].repeat(1, 2), self.bounds[:, 2:].repeat(1, 2))

    def jitter_boxes(self) -> Tensor:
        """Return `boxes` with errors like a detector's."""
        errors = torch.randn_like(self.boxes) * 0.1 * torch.rand_like(self.boxes[:, :1])
        sides = get_sides(self.boxes).repeat(1, 2)
        return self.clip_boxes(self.boxes + errors.clamp(-0.2, 0.2) * sides)

    def crop_targets(self, rows: Tensor, boxes: Tensor, size: int) -> Tensor:
        """Return the (len(rows), size, size) coverage in 0..1 of `boxes` by the masks at `rows`."""
        coordinates = compute_coordinates(to_box_frame(boxes, self.mask_frames[rows]), 2 * size)
        samples = sample_maps(self.masks[rows, None], *coordinates, "zeros")
        return functional.avg_pool2d(samples, 2)[:, 0] / 255


def make_views(chunk: Chunk, preprocessing: Preprocessing) -> Views:
    height, width = preprocessing.height, preprocessing.width

    def draw_uniform(count: int) -> Tensor:
        return torch.rand(len(chunk.images), count, device=chunk.images.device)

    # The image's rectangle in the view. At zoom 1 it is where inference would put it.
    low, high = _ZOOM_RANGE
    sides = (low + (high - low) * draw_uniform(1) + 0.25 * (draw_uniform(2) - 0.5)).exp()
    if preprocessing.letterbox:
        ratios = chunk.aspect_ratios * height / width
        sides = sides * torch.stack([ratios, 1 / ratios], 1).clamp(max=1)
    starts = (1 - sides) * (1.6 * draw_uniform(2) - 0.3).clamp(0, 1)
    rectangles = torch.cat([starts, starts + sides], 1)
    frames = torch.where(draw_uniform(1) < 0.5, rectangles[:, [2, 1, 0, 3]], rectangles)

    origins, extents = frames[:, :2, None, None], get_sides(frames)[:, :, None, None]
    x, y = ((torch.arange(size, device=frames.device) + 0.5) / size for size in (width, height))
    x, y = (x - origins[:, 0]) / extents[:, 0], (y[:, None] - origins[:, 1]) / extents[:, 1]
    pixels = sample_maps(chunk.images, x, y, "border")
    grey = pixels.mean(1, keepdim=True)
    saturation, gain, offset = draw_uniform(3)[..., None, None].split(1, dim=1)
    pixels = grey.lerp(pixels, 0.6 + 0.8 * saturation) if preprocessing.channels == 3 else grey
    pixels = (pixels * (0.8 + 0.4 * gain) + 30 * (offset - 0.5)).clamp(0, 255)
    is_inside = (((x - 0.5).abs() < 0.5) & ((y - 0.5).abs() < 0.5))[:, None]
    images = torch.where(is_inside, pixels.round(), preprocessing.pad_value).byte()

    frames = frames[chunk.image_indices]
    mask_frames = frames[:, :2].repeat(1, 2) + chunk.boxes * get_sides(frames).repeat(1, 2)
    whole_boxes = mask_frames.unflatten(1, (2, 2)).sort(1).values.flatten(1)
    bounds = rectangles.clamp(0, 1)[chunk.image_indices]
    boxes = whole_boxes.clamp(0, 1)
    is_visible = get_sides(boxes).prod(1) > _MIN_VISIBLE_FRACTION * get_sides(whole_boxes).prod(1)
    return Views(images.contiguous(), boxes, is_visible, bounds, mask_frames, chunk.masks)
