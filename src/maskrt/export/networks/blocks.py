"""Layers that several networks use."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional


def make_conv_block(
    in_channels: int, out_channels: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Module:
    """Return a convolution followed by batch norm and ReLU."""
    layer = nn.Conv2d(
        in_channels, out_channels, size, stride, size // 2 * dilation, dilation, bias=False
    )
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU())


def upsample_2x(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


class DenseBlock(nn.ModuleDict):
    """Each layer reads the input and all earlier outputs. The block concatenates them all."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__(
            {f"denselayer{number}": layer for number, layer in enumerate(layers, start=1)}
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.values():
            x = torch.cat([x, layer(x)], dim=1)
        return x


class SqueezeExcite(nn.Module):
    """Scales each channel by a factor that is computed from the globally pooled map."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, channels // reduction, 1)
        self.excite = nn.Conv2d(channels // reduction, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
