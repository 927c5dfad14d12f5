"""The `mdnn` preset's heads: the object count, saliency, and for each pixel its object's box.

The frozen trunk gives semantic features on a coarse grid. A small encoder of the image supplies the
edges, and a densely connected decoder combines the two.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.core.manifest import Tap
from maskrt.export.networks.blocks import DenseBlock, SqueezeExcite, make_conv_block, upsample_2x
from maskrt.export.networks.probes import Probe, Reducer, drop_channels, fold_projections
from maskrt.export.networks.to_onnx import to_onnx
from maskrt.export.presets.dinov2 import DECODER_END

COUNT_CLASSES = 5  # 0, 1, 2, 3, 4+
BOX_STRIDE = 4
# Of the three levels, by their approximate stride in the working image.
_WIDTHS = {4: 16, 8: 32, 16: 64}
_CONTEXT_WIDTH = 192
_MAX_RANK = 768
_MAX_CACHED_VALUES = 1 << 17  # of one tap in one view


class SalientOutputs(NamedTuple):
    counts: Tensor  # (B, 5) logits
    saliency: Tensor  # (B, 1, H, W) logits
    # (B, 4, H / 4, W / 4) normalized distances to the object's left, top, right and bottom
    distances: Tensor
    decoded: Tensor  # the decoder's last map


def get_heads_side(image_side: int) -> int:
    """Return the side at which the heads read an image of `image_side`."""
    return image_side // 14 * 8


def _make_stage(width: int, growth: int, dilations: Sequence[int], out_channels: int) -> nn.Module:
    layers = (
        make_conv_block(width + index * growth, growth, dilation=dilation)
        for index, dilation in enumerate(dilations)
    )
    bottleneck = make_conv_block(width + len(dilations) * growth, out_channels, size=1)
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), DenseBlock(layers), bottleneck)


def _resize(x: Tensor, side: int) -> Tensor:
    return x if x.shape[-1] == side else functional.interpolate(x, side, mode="bilinear")


class _SelfAttention(nn.Module):
    """Lets each cell gather the positions of the cells that are on the same object."""

    positions: Tensor

    def __init__(self, width: int, side: int, head_count: int = 4) -> None:
        super().__init__()
        self.head_count = head_count
        centres = compute_corner_grid(side)[0][:2].flatten(1).T
        angles = torch.cat([centres * torch.pi * frequency for frequency in (1, 2, 4)], dim=1)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], dim=1), False)
        self.embed = nn.Linear(self.positions.shape[1], width)
        self.norm = nn.LayerNorm(width)
        self.project = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head_norm = nn.LayerNorm(width // head_count)  # keeps the logits bounded
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x.flatten(2).mT) + self.embed(self.positions)
        queries, keys, values = (
            project(tokens).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for project in self.project
        )
        logits = self.head_norm(queries) @ self.head_norm(keys).mT * keys.shape[-1] ** -0.5
        attended = (logits.softmax(-1) @ values).transpose(1, 2).flatten(2)
        return x + self.merge(attended).mT.unflatten(2, x.shape[2:])


class SalientHeads(nn.Module):
    """The trunk's last tap is the context. Any earlier ones join the decoder at their stride."""

    @staticmethod
    def select_probes(taps: Sequence[Tap]) -> list[Probe]:
        widths = [*(_WIDTHS[tap.stride] for tap in taps[:-1]), _CONTEXT_WIDTH]
        return [
            Probe(
                tap,
                tap.height,
                min(tap.channels, _MAX_RANK, _MAX_CACHED_VALUES // tap.height**2),
                width,
            )
            for tap, width in zip(taps, widths, strict=True)
        ]

    def __init__(self, probes: Sequence[Probe]) -> None:
        super().__init__()
        self.probes = probes
        self.project = nn.ModuleList(
            nn.Linear(probe.rank, probe.width, bias=False) for probe in probes
        )
        self.encode = nn.ModuleList(
            make_conv_block(*widths, stride=2) for widths in pairwise([3, *_WIDTHS.values()])
        )
        self.context = nn.Sequential(
            _SelfAttention(_CONTEXT_WIDTH, probes[-1].grid),
            _make_stage(_CONTEXT_WIDTH, 64, (1,), _CONTEXT_WIDTH),
            _SelfAttention(_CONTEXT_WIDTH, probes[-1].grid),
        )
        # Each cell is decoded to 2×2 cells, because its features also describe its layout.
        self.expand = nn.Sequential(nn.Conv2d(2 * _CONTEXT_WIDTH, 4 * 64, 1), nn.PixelShuffle(2))
        self.at16 = _make_stage(64, 32, (1, 2, 1), 32)
        self.at8 = _make_stage(32, 16, (1,), 16)
        self.at4 = make_conv_block(16, 16, size=1)
        self.saliency16 = nn.Sequential(nn.Conv2d(32, 4, 3, padding=1), nn.PixelShuffle(2))
        self.saliency4 = nn.Sequential(nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
        self.reach16 = nn.Conv2d(32, 4, 3, padding=1)
        self.reach8 = nn.Conv2d(16, 4, 1)
        self.count = nn.Sequential(
            make_conv_block(32, 32, stride=2),
            SqueezeExcite(32, 4),
            make_conv_block(32, 64, stride=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, COUNT_CLASSES),
        )

    def forward(self, image: Tensor, samples: Sequence[Tensor]) -> SalientOutputs:
        """`image` is in 0..255 at `get_heads_side`, and `samples` has each tap's features."""
        if self.training:
            samples = [drop_channels(x, 0.1) for x in samples]
        return self.predict_outputs(
            image, [project(x) for project, x in zip(self.project, samples, strict=True)]
        )

    def predict_outputs(self, image: Tensor, projected: Sequence[Tensor]) -> SalientOutputs:
        *finer_maps, coarse_map = (x.permute(0, 3, 1, 2) for x in projected)
        x = (image - 128) * (1 / 64)
        skips = {}
        for stride, encode in zip(_WIDTHS, self.encode, strict=True):
            x = skips[stride] = encode(x)
        for probe, finer_map in zip(self.probes, finer_maps, strict=False):
            skip = skips[probe.tap.stride]
            skips[probe.tap.stride] = skip + _resize(finer_map, skip.shape[-1])
        context = self.expand(torch.cat([self.context(coarse_map), coarse_map], dim=1))
        x16 = self.at16(skips[16] + _resize(context, skips[16].shape[-1]))
        x8 = self.at8(skips[8] + upsample_2x(x16))
        x4 = self.at4(skips[4] + upsample_2x(x8))
        saliency = self.saliency4(x4) + functional.interpolate(
            self.saliency16(x16), scale_factor=4, mode="bilinear"
        )
        # In FP32, because box sizes are sensitive to rounding in the distances.
        distances = upsample_2x(self.reach16(x16).float()) + self.reach8(x8)
        return SalientOutputs(self.count(x16), saliency, 0.25 * functional.softplus(distances), x4)


def compute_corner_grid(side: int) -> tuple[Tensor, Tensor]:
    """Return `centres` and `signs`, so that each cell's box is `centres + signs * distances`."""
    steps = (torch.arange(side) + 0.5) / side
    signs = torch.arange(4) // 2 * 2.0 - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy") * 2), signs[:, None, None]


class ExportableSalientHeads(nn.Module):
    """The heads on the trunk's whole maps, with the outputs that the MDNN pipeline reads."""

    def __init__(self, heads: SalientHeads, reducers: Sequence[Reducer], side: int) -> None:
        super().__init__()
        self.heads = heads
        self.side = side
        self.matrices, self.offsets = fold_projections(reducers, heads.project)

    def forward(self, image: Tensor, *maps: Tensor) -> tuple[Tensor, ...]:
        tap_inputs = zip(maps, self.matrices, self.offsets, strict=True)
        counts, saliency, distances, decoded = self.heads.predict_outputs(
            _resize(image.float(), get_heads_side(self.side)),
            [x @ matrix + offset for x, matrix, offset in tap_inputs],
        )
        centres, signs = compute_corner_grid(distances.shape[-1])
        boxes = _resize(100 * (centres + signs * distances), self.side)
        return counts.softmax(dim=1), _resize(saliency, self.side).sigmoid(), boxes, decoded

    def export_graph(self) -> onnx.ModelProto:
        generator = torch.Generator().manual_seed(0)
        image_shape = 2, 3, self.side, self.side
        inputs = {"image": torch.randint(256, image_shape, generator=generator, dtype=torch.uint8)}
        for tap in (probe.tap for probe in self.heads.probes):
            shape = 2, tap.height, tap.width, tap.channels
            inputs[tap.name] = 0.1 * torch.rand(shape, generator=generator)
        dynamic_axes = {name: {0: "batch"} for name in inputs}
        model = to_onnx(self, inputs, dynamic_axes, ["counts", "saliency", "features", DECODER_END])
        del model.graph.output[-1]  # it was an output only to get its name
        return model
