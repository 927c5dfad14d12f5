"""Bilinear crops of batched maps. Boxes are xyxy, normalized to 0..1."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_coordinates(boxes: Tensor, size: int, context: float = 1) -> tuple[Tensor, Tensor]:
    """The (N, 1, size) x and (N, size, 1) y of the cell centres of boxes scaled by `context`."""
    steps = ((torch.arange(size, device=boxes.device) + 0.5) / size - 0.5) * context + 0.5
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    return left + (right - left) * steps, top + (bottom - top) * steps[:, None]


def sample_maps(maps: Tensor, x: Tensor, y: Tensor, padding_mode: str) -> Tensor:
    """Samples (N, C, H, W) `maps` at coordinates from `compute_coordinates`."""
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1) * 2 - 1
    return functional.grid_sample(maps.float(), grid, "bilinear", padding_mode, align_corners=False)


def to_box_frame(boxes: Tensor, frames: Tensor) -> Tensor:
    """`boxes` in coordinates in which each of `frames` spans 0..1."""
    return (boxes - frames[:, :2].repeat(1, 2)) / get_sides(frames).repeat(1, 2)


def get_sides(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]
