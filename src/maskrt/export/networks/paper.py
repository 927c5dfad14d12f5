"""The MDNN paper's two networks. docs/mdnn.md specifies their checkpoint layout."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from maskrt.export.graph.layers import MEAN, STD
from maskrt.export.networks.blocks import DenseBlock, SqueezeExcite

BLOCK_LAYER_COUNTS = 6, 12, 48, 32  # DenseNet-201's


def normalize_image(image: Tensor) -> Tensor:
    """Normalize (B, 3, H, W) RGB in 0..255 with ImageNet's mean and std, for both networks."""
    mean, std = (torch.tensor(values, device=image.device)[:, None, None] for values in (MEAN, STD))
    return (image.float() / 255 - mean) / std


def _make_sequential(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _make_transition(in_channels: int, out_channels: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    return _make_sequential(
        norm=nn.BatchNorm2d(in_channels), relu=nn.ReLU(), conv=convolution, pool=nn.AvgPool2d(2)
    )


class DSN(nn.Module):
    """Counts salient objects: DenseNet-201, under torchvision's names, with seven SE blocks.

    The 4 outputs are the counts 1, 2, 3 and 4 or more. With 5 outputs, the first is the count 0.
    """

    def __init__(self, output_count: int = 4) -> None:
        super().__init__()
        stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.features = _make_sequential(
            conv0=stem, norm0=nn.BatchNorm2d(64), relu0=nn.ReLU(), pool0=nn.MaxPool2d(3, 2, 1)
        )
        add_module = self.features.add_module
        width = 64
        for block, layer_count in enumerate(BLOCK_LAYER_COUNTS, start=1):
            add_module(f"se{2 * block - 1}", SqueezeExcite(width))
            add_module(
                f"denseblock{block}",
                DenseBlock(self._make_dense_layer(width + 32 * n) for n in range(layer_count)),
            )
            width += 32 * layer_count
            if block < len(BLOCK_LAYER_COUNTS):
                add_module(f"se{2 * block}", SqueezeExcite(width))
                add_module(f"transition{block}", _make_transition(width, width // 2))
                width //= 2
        add_module("norm5", nn.BatchNorm2d(width))
        self.classifier = nn.Linear(width, 1000)
        self.count = nn.Linear(1000, output_count)

    @staticmethod
    def _make_dense_layer(in_channels: int) -> nn.Module:
        return _make_sequential(
            norm1=nn.BatchNorm2d(in_channels),
            relu1=nn.ReLU(),
            conv1=nn.Conv2d(in_channels, 128, 1, bias=False),
            norm2=nn.BatchNorm2d(128),
            relu2=nn.ReLU(),
            conv2=nn.Conv2d(128, 32, 3, padding=1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of the counts."""
        return self.count(self.classifier(self.features(x).relu().mean((2, 3))).relu())


class DFCN(nn.Module):
    """Predicts saliency: FC-DenseNet103 with DenseNet's transitions. The minimum side is 32."""

    DOWN = (4, 5, 7, 10, 12)
    BOTTOM = 15
    GROWTH = 16

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 48, 3, padding=1)
        self.down, self.transitions, self.upsample, self.up = (nn.ModuleList() for _ in range(4))
        widths = [48]
        for layer_count in self.DOWN:
            self.down.append(self._make_dense_block(widths[-1], layer_count))
            widths.append(widths[-1] + self.GROWTH * layer_count)
            self.transitions.append(_make_transition(widths[-1], widths[-1]))
        self.bottom = self._make_dense_block(widths[-1], self.BOTTOM)
        new_channels = self.GROWTH * self.BOTTOM
        for layer_count in reversed(self.DOWN):
            width = new_channels + widths.pop()
            self.upsample.append(nn.ConvTranspose2d(new_channels, new_channels, 3, stride=2))
            self.up.append(self._make_dense_block(width, layer_count))
            new_channels = self.GROWTH * layer_count
        self.classifier = nn.Conv2d(width + new_channels, 2, 1)

    def _make_dense_block(self, width: int, layer_count: int) -> nn.Module:
        return DenseBlock(
            _make_sequential(
                norm=nn.BatchNorm2d(in_channels),
                relu=nn.ReLU(),
                conv=nn.Conv2d(in_channels, self.GROWTH, 3, padding=1),
            )
            for in_channels in range(width, width + self.GROWTH * layer_count, self.GROWTH)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits for background and object, and the last block's 256 features."""
        x = self.stem(x)
        skips = []
        for block, transition in zip(self.down, self.transitions, strict=True):
            skips.append(block(x))
            x = transition(skips[-1])
        x = self.bottom(x)
        # Only a block's new channels are upsampled, to size 2n + 1, which covers an odd skip.
        for upsample, block, layer_count in zip(
            self.upsample, self.up, (self.BOTTOM, *self.DOWN[:0:-1]), strict=True
        ):
            skip = skips.pop()
            x = upsample(x[:, -self.GROWTH * layer_count :])[:, :, : skip.shape[2], : skip.shape[3]]
            x = block(torch.cat([x, skip], dim=1))
        return self.classifier(x), x
