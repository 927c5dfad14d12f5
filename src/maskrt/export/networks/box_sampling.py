"""Resamples feature maps in boxes, in training and in the exported graph."""

import torch
from torch import Tensor


def sample_boxes(maps: Tensor, boxes: Tensor, grid: int) -> Tensor:
    """Resample (B, H, W, C) `maps` in (B, K, 4) xyxy `boxes` in 0..1, to (B·K, C, grid, grid).

    The resampling is separable, so it is two matrix products, which ONNX Runtime computes several
    times faster than GridSample. A `grid` of 1 selects the pixel that contains the box's centre.
    """
    batch_size, height, width, channels = maps.shape
    left, top, right, bottom = boxes[..., None, None].unbind(2)
    row_weights = _compute_weights(top, bottom, height, grid).flatten(1, 2)
    column_weights = _compute_weights(left, right, width, grid).flatten(0, 1)
    rows = row_weights @ maps.transpose(2, 3).reshape(batch_size, height, channels * width)
    samples = rows.reshape(-1, grid * channels, width) @ column_weights.mT
    return samples.reshape(-1, grid, channels, grid).transpose(1, 2)


def _compute_weights(start: Tensor, stop: Tensor, size: int, grid: int) -> Tensor:
    """Return the (B, K, grid, size) weights of a triangle filter along one axis.

    The filter is bilinear for a small box, and widens with the step to antialias a large one.
    """
    pixels = torch.arange(size, dtype=torch.float32, device=start.device) + 0.5
    step = (stop - start) * size / grid
    centres = start * size + step * (torch.arange(grid, device=start.device)[:, None] + 0.5)
    if grid == 1:
        return (centres.floor().minimum(pixels[-1:] - 0.5) + 0.5 == pixels).float()
    weights = (step.clamp(min=1) - (centres - pixels).abs()).relu()
    return weights / weights.sum(-1, keepdim=True)
