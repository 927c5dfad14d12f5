"""Layers shared by the graphs that are built from published PyTorch weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from maskrt.export.graph.builder import Builder

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)  # ImageNet's

Weights = Mapping[str, np.ndarray]


def add_normalization(
    op: Builder, pixels: str, mean: Sequence[float], std: Sequence[float], out: str
) -> str:
    """Add the nodes for `(pixels / 255 - mean) / std`, where `pixels` is float in 0..255."""
    channel_mean, channel_std = (np.reshape(values, (3, 1, 1)) for values in (mean, std))
    if not channel_mean.any():
        return op("Mul", pixels, 1 / (255 * channel_std), out=out)
    return op(
        "Sub", op("Mul", pixels, 1 / (255 * channel_std)), channel_mean / channel_std, out=out
    )


def fold_batch_norm(weights: Weights, norm: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the per-channel gain and shift of the batch norm named `norm`."""
    scale, bias, mean, variance = (
        weights[f"{norm}.{suffix}"] for suffix in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + 1e-5)
    return gain, bias - mean * gain


def add_convolution(
    op: Builder, weights: Weights, x: str, name: str, norm: str = "", stride: int = 1
) -> str:
    """Add a bias-free convolution with same padding, folding in the batch norm `norm`, if any."""
    operands = [weights[f"{name}.weight"]]
    if norm:
        gain, shift = fold_batch_norm(weights, norm)
        operands = [operands[0] * gain[:, None, None, None], shift]
    return op("Conv", x, *operands, pads=[operands[0].shape[-1] // 2] * 4, strides=[stride] * 2)


def add_stem(op: Builder, weights: Weights, x: str, name: str, norm: str) -> str:
    """Add the first layers of ResNet and DenseNet, which output stride 4."""
    op.scope = "stem"
    x = op("Relu", add_convolution(op, weights, x, name, norm, stride=2))
    return op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def select_by_prefix(weights: Weights, prefix: str) -> Weights:
    """Return the weights whose names start with `prefix`, with `prefix` removed."""
    return {
        name.removeprefix(prefix): array
        for name, array in weights.items()
        if name.startswith(prefix)
    }
