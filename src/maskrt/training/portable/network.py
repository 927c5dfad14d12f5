"""The portable head's network: a U-Net from a crop around a box to mask logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskrt.export.graph.layers import MEAN, STD
from maskrt.export.networks.blocks import make_conv_block
from maskrt.training.portable.encoders import (
    Encoder,
    Weights,
    build_efficientnet,
    build_mobilenet_v4,
)

CONTEXT = 1.25  # a crop's side divided by its box's side
CLASS_COUNT = 81  # index 0 is an unknown class; COCO's 80 follow in the order of their IDs


@dataclass(frozen=True)
class Variant:
    encoder_repository: str
    encoder_sha256: str
    build_encoder: Callable[[Weights], Encoder]
    encoder_channels: tuple[int, int, int, int]  # at strides 4, 8, 16 and 32
    decoder_channels: tuple[int, int, int]  # at strides 4, 8 and 16
    decoder_depth: int  # 3×3 convolutions at each of those strides
    crop_size: int
    batch_size: int
    frequency_count: int  # of the DCT dictionary, along each axis


VARIANTS = {
    "small": Variant(
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
        build_mobilenet_v4,
        encoder_channels=(32, 64, 96, 128),
        decoder_channels=(16, 48, 80),
        decoder_depth=1,
        crop_size=128,
        batch_size=512,
        frequency_count=16,
    ),
    "medium": Variant(
        "timm/efficientnet_b0.ra_in1k",
        "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
        build_efficientnet,
        encoder_channels=(24, 40, 112, 192),
        decoder_channels=(32, 64, 128),
        decoder_depth=2,
        crop_size=160,
        batch_size=256,
        frequency_count=24,
    ),
}


class PortableNetwork(nn.Module):
    def __init__(self, variant: Variant, encoder_weights: Weights) -> None:
        super().__init__()
        self.crop_size = variant.crop_size
        self.encoder = nn.ModuleList(variant.build_encoder(encoder_weights))
        encoder4, encoder8, encoder16, encoder32 = variant.encoder_channels
        decoder4, decoder8, decoder16 = variant.decoder_channels
        # Convolutions are translation invariant, so this is what locates the box in the crop.
        grid_size = variant.crop_size // 8
        self.position_embedding = nn.Parameter(torch.zeros(1, encoder8, grid_size, grid_size))
        self.class_embedding = nn.Embedding(CLASS_COUNT, encoder8 + encoder16)
        nn.init.zeros_(self.class_embedding.weight)
        self._embedding_widths = [encoder8, encoder16]

        def build_level(channels: int, *output_layers: nn.Module) -> nn.Module:
            layers = [make_conv_block(channels, channels) for _ in range(variant.decoder_depth)]
            return nn.Sequential(*layers, *output_layers)

        upsample = nn.Upsample(scale_factor=2)
        self.lateral4 = make_conv_block(encoder4, decoder4, 1)
        self.lateral8 = make_conv_block(encoder8, decoder8, 1)
        self.lateral16 = make_conv_block(encoder16, decoder16, 1)
        self.decode32 = nn.Sequential(make_conv_block(encoder32, decoder16), upsample)
        self.decode16 = build_level(decoder16, make_conv_block(decoder16, decoder8, 1), upsample)
        self.decode8 = build_level(decoder8, make_conv_block(decoder8, decoder4, 1), upsample)
        self.decode4 = build_level(decoder4, nn.Conv2d(decoder4, 4, 1), nn.PixelShuffle(2))
        mean, std = (torch.tensor(values).reshape(3, 1, 1) for values in (MEAN, STD))
        self.pixel_scale = nn.Buffer(1 / (255 * std), persistent=False)
        self.pixel_offset = nn.Buffer(mean / std, persistent=False)

    def forward(self, crops: Tensor, class_indices: Tensor) -> Tensor:
        """(N, 3, S, S) RGB in 0..255 and (N,) indices, to (N, 1, S/2, S/2) logits of the crop."""
        embedding = self.class_embedding(class_indices)[:, :, None, None]
        class8, class16 = embedding.split(self._embedding_widths, dim=1)
        features4 = self.encoder[0](crops * self.pixel_scale - self.pixel_offset)
        features8 = self.encoder[1](features4)
        dtype = features8.dtype  # under autocast, FP32 embeddings would widen the residual stream
        features8 = features8 + self.position_embedding.to(dtype) + class8.to(dtype)
        features16 = self.encoder[2](features8) + class16.to(dtype)
        decoded = self.decode32(self.encoder[3](features16))
        decoded = self.decode16(self.lateral16(features16) + decoded)
        decoded = self.decode8(self.lateral8(features8) + decoded)
        return self.decode4(self.lateral4(features4) + decoded)
