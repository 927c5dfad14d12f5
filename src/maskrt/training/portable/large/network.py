"""The large portable head's decoder. It corrects the small head's mask with DINOv2's features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.export.networks.blocks import make_conv_block, upsample_2x
from maskrt.export.networks.probes import drop_channels
from maskrt.export.presets.large_head import CROP_SIZE, GRID_SIDE, PATCH_CHANNELS
from maskrt.training.portable.network import CLASS_COUNT

STYLE_COUNT = 3
_WIDTH, _SKIP_WIDTH, _HEAD_WIDTH = 128, 64, 32
_DEPTH = 2
_CHANNEL_DROPOUT = 0.15
_RESIDUAL_GAIN = 0.6  # of the small head's logits, which are overconfident on new images


class Features(NamedTuple):
    """The outputs of the frozen networks for N crops, with channels last."""

    crops: Tensor  # RGB in 0..255
    logits: Tensor  # the small head's, averaged with those of the mirrored crop
    features4: Tensor  # the small head's decoder at stride 4
    features8: Tensor
    patches: Tensor  # DINOv2's


FEATURE_SHAPES = {
    "crops": (CROP_SIZE, CROP_SIZE, 3),
    "logits": (CROP_SIZE // 4, CROP_SIZE // 4, 1),
    "features4": (CROP_SIZE // 4, CROP_SIZE // 4, 16),
    "features8": (CROP_SIZE // 8, CROP_SIZE // 8, 48),
    "patches": (GRID_SIDE, GRID_SIDE, PATCH_CHANNELS),
}


class _TransformerBlock(nn.Module):
    """A depthwise convolution, self-attention and a perceptron, on (N, H, W, C) tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.convolve(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        heads = self.project(x).flatten(1, 2).unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2)
        queries, keys, values = heads.chunk(3, dim=1)
        attended = (queries @ keys.mT * _HEAD_WIDTH**-0.5).softmax(-1) @ values
        x = x + self.merge(attended.transpose(1, 2).flatten(2).unflatten(1, x.shape[1:3]))
        return x + self.perceptron(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels4, channels8 = FEATURE_SHAPES["features4"][2], FEATURE_SHAPES["features8"][2]
        self.position_embedding = nn.Parameter(0.3 * torch.randn(GRID_SIDE, GRID_SIDE, _WIDTH))
        self.class_embedding = nn.Embedding(CLASS_COUNT, _WIDTH)
        # Data sets outline objects differently, so each has an embedding that absorbs that bias.
        self.style_embedding = nn.Embedding(STYLE_COUNT, _WIDTH)
        nn.init.zeros_(self.class_embedding.weight)
        nn.init.zeros_(self.style_embedding.weight)
        self.project = nn.Linear(PATCH_CHANNELS, _WIDTH + _SKIP_WIDTH)
        self.embed_mask = nn.Conv2d(1, _WIDTH, 4, stride=4)
        self.lateral16 = nn.Conv2d(channels8, _WIDTH, 2, stride=2)
        self.lateral8 = nn.Conv2d(channels8, 48, 1)
        self.lateral4 = nn.Conv2d(channels4, 16, 1)
        self.encode4 = make_conv_block(14, 16, stride=2)
        self.encode8 = make_conv_block(16, 48, stride=2)
        self.transformer = nn.Sequential(
            *(_TransformerBlock(_WIDTH) for _ in range(_DEPTH)), nn.LayerNorm(_WIDTH)
        )
        self.expand = nn.Sequential(nn.Conv2d(_WIDTH + _SKIP_WIDTH, 4 * 48, 1), nn.PixelShuffle(2))
        self.decode8 = nn.Sequential(
            nn.BatchNorm2d(48), nn.ReLU(), make_conv_block(48, 48), make_conv_block(48, 32)
        )
        self.narrow8 = nn.Conv2d(32, 16, 1)
        self.predict8 = nn.Sequential(nn.Conv2d(32, 4, 3, padding=1), nn.PixelShuffle(2))
        self.predict4 = nn.Sequential(
            make_conv_block(16, 16), nn.Conv2d(16, 4, 1), nn.PixelShuffle(2)
        )

    def forward(self, features: Features, class_indices: Tensor, styles: Tensor) -> Tensor:
        """Return (N, 1, S/2, S/2) logits for crops of side S. `patches` must be standardized."""
        crops, logits, features4, features8 = (x.permute(0, 3, 1, 2) for x in features[:4])
        patches = features.patches
        if self.training:
            patches = drop_channels(patches, _CHANNEL_DROPOUT)
        mask = (logits / 3).tanh()
        tokens, skip = self.project(patches).split([_WIDTH, _SKIP_WIDTH], dim=-1)
        condition = self.class_embedding(class_indices) + self.style_embedding(styles)
        tokens = tokens + self.position_embedding + condition[:, None, None]
        tokens = tokens + (self.embed_mask(mask) + self.lateral16(features8)).permute(0, 2, 3, 1)
        x16 = torch.cat([self.transformer(tokens), skip], dim=-1).permute(0, 3, 1, 2)
        pixels = functional.pixel_unshuffle((crops - 128) / 64, 2)
        x2 = torch.cat([pixels, upsample_2x(torch.cat([mask, logits / 6], dim=1))], dim=1)
        x4 = self.encode4(x2) + self.lateral4(features4)
        x8 = self.decode8(self.expand(x16) + self.encode8(x4) + self.lateral8(features8))
        coarse_logits = self.predict8(x8) + _RESIDUAL_GAIN * logits
        return upsample_2x(coarse_logits) + self.predict4(upsample_2x(self.narrow8(x8)) + x4)
