"""Mask heads, which predict shape coefficients from the features in a box.

A head trains on cached samples of each tap. For export, a wrapper module adds the sampling.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.core.manifest import Tap
from maskrt.export.networks.blocks import make_conv_block
from maskrt.export.networks.box_sampling import sample_boxes
from maskrt.export.networks.probes import Probe, Reducer, drop_channels, fold_projections
from maskrt.export.networks.to_onnx import to_onnx

FINE, MIDDLE, COARSE = 32, 16, 8  # samples along a box's side

GridSamples = dict[int, Tensor]  # by grid size, as (N, width, grid, grid)


class Head(nn.Module):
    SHAPE_SIZE: int  # the side of the dictionary's atoms

    def __init__(self, probes: Sequence[Probe], class_count: int, width: int) -> None:
        super().__init__()
        self.probes = probes
        self.dropout = 0.3  # of channels; without it, the head overfits a few thousand masks
        self.project = nn.ModuleList(
            nn.Linear(probe.rank, probe.width, bias=False) for probe in probes
        )
        # The zero embedding means "any class". Classes absent from the training set keep it.
        self.classes = nn.Parameter(torch.zeros(class_count, width))
        self.geometry = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, samples: Sequence[Tensor], box_sides: Tensor, class_ids: Tensor) -> Tensor:
        """Return `predict`'s output for (N, grid, grid, rank) `samples` of each probe."""
        sums: GridSamples = {}
        for probe, project, x in zip(self.probes, self.project, samples, strict=True):
            x = project(drop_channels(x, self.dropout) if self.training else x).permute(0, 3, 1, 2)
            sums[probe.grid] = sums[probe.grid] + x if probe.grid in sums else x
        return self.predict(sums, self.embed_context(box_sides, class_ids))

    def predict(self, samples: GridSamples, context: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, predictions: Tensor) -> Tensor:
        """Convert `predict`'s output to coefficients."""
        return predictions

    def embed_context(self, box_sides: Tensor, class_ids: Tensor) -> Tensor:
        """Return the sum of the class and box size embeddings, as (N, width, 1, 1).

        `box_sides` is in input pixels, which do not depend on the input's height and width.
        """
        class_embedding = functional.embedding(class_ids, self.classes)
        if self.training:
            class_embedding = class_embedding * (torch.rand_like(class_embedding[:, :1]) > 0.15)
        return (class_embedding + self.geometry((box_sides + 4).log() - 4))[:, :, None, None]


class BoxHead(Head):
    """A small U-Net predicts the box's mask logits, which are projected on the dictionary."""

    SHAPE_SIZE = FINE

    @staticmethod
    def get_widths(width: int) -> dict[int, int]:
        """Return the channel count at each grid size. CPU kernels compute blocks of 8 channels."""
        return {FINE: 8 * max(width // 24, 1), MIDDLE: width, COARSE: 2 * width}

    @classmethod
    def select_probes(cls, taps: Sequence[Tap], width: int) -> list[Probe]:
        """Select the three finest strides. Coarser maps are slower and increase overfitting."""
        grids = dict(
            zip(sorted({tap.stride for tap in taps}), (FINE, MIDDLE, COARSE), strict=False)
        )
        ranks, widths = {FINE: 20, MIDDLE: 48, COARSE: 96}, cls.get_widths(width)
        selected = [(tap, grids[tap.stride]) for tap in taps if tap.stride in grids]
        return [
            Probe(tap, grid, min(ranks[grid], tap.channels), widths[grid]) for tap, grid in selected
        ]

    def __init__(
        self, probes: Sequence[Probe], class_count: int, dictionary: np.ndarray, width: int
    ) -> None:
        fine, middle, coarse = self.get_widths(width).values()
        super().__init__(probes, class_count, coarse)
        self.position = nn.Parameter(0.2 * torch.randn(1, coarse, COARSE, COARSE))
        self.norms = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())
            for channels in (fine, middle, coarse)
        )
        self.down_fine = nn.Conv2d(fine, middle, 2, 2)
        self.down_middle = nn.Conv2d(middle, coarse, 2, 2)
        self.coarse = make_conv_block(coarse, coarse)
        self.whole = nn.Sequential(
            make_conv_block(coarse, coarse, stride=2),
            make_conv_block(coarse, coarse),
            make_conv_block(coarse, coarse),
            nn.Upsample(scale_factor=2),
        )
        self.up_coarse = nn.Sequential(
            make_conv_block(coarse, coarse),
            nn.Conv2d(coarse, middle, 1),
            nn.Upsample(scale_factor=2),
        )
        self.up_middle = nn.Sequential(
            make_conv_block(middle, middle),
            nn.Conv2d(middle, fine, 1),
            nn.Upsample(scale_factor=2),
        )
        self.output = nn.Sequential(make_conv_block(fine, fine), nn.Conv2d(fine, 1, 3, padding=1))
        self.encoder = nn.Buffer(torch.linalg.pinv(torch.from_numpy(dictionary).flatten(1)))

    def predict(self, samples: GridSamples, context: Tensor) -> Tensor:
        """Return (N, FINE, FINE) logits."""

        def add_samples(x: Tensor, grid: int) -> Tensor:
            return x + samples[grid] if grid in samples else x

        fine = self.norms[0](samples[FINE])
        middle = self.norms[1](add_samples(self.down_fine(fine), MIDDLE))
        x = add_samples(self.down_middle(middle), COARSE) + (self.position + context).to(fine.dtype)
        x = self.coarse(self.norms[2](x))
        x = self.up_coarse(x + self.whole(x))
        return self.output(fine + self.up_middle(middle + x))[:, 0]

    def encode(self, predictions: Tensor) -> Tensor:
        return (predictions.flatten(1) / 2).tanh() @ self.encoder


class CellHead(Head):
    """The paper's head: it predicts coefficients from the cell at the object's centre."""

    SHAPE_SIZE = 64

    @classmethod
    def select_probes(cls, taps: Sequence[Tap], width: int) -> list[Probe]:
        coarsest = max(tap.stride for tap in taps)
        coarse_taps = [tap for tap in taps if 4 * tap.stride >= coarsest]
        return [Probe(tap, 1, min(tap.channels, 256), 8 * width) for tap in coarse_taps]

    def __init__(
        self, probes: Sequence[Probe], class_count: int, dictionary: np.ndarray, width: int
    ) -> None:
        width = probes[0].width
        super().__init__(probes, class_count, width)
        hidden = nn.BatchNorm2d(width), nn.ReLU(), make_conv_block(width, width, size=1)
        self.regress = nn.Sequential(*hidden, nn.Conv2d(width, len(dictionary), 1), nn.Flatten())

    def predict(self, samples: GridSamples, context: Tensor) -> Tensor:
        """Return (N, atoms) coefficients."""
        return self.regress(samples[1] + context)


HEADS: dict[str, type[BoxHead] | type[CellHead]] = {"box": BoxHead, "cell": CellHead}


class ExportableHead(nn.Module):
    """A head that reads whole maps.

    Projections and sums commute with sampling, so each stride is projected and then sampled once.
    """

    def __init__(self, head: Head, reducers: Sequence[Reducer]) -> None:
        super().__init__()
        self.head = head
        self.matrices, self.offsets = fold_projections(reducers, head.project)

    def forward(self, boxes: Tensor, class_ids: Tensor, *maps: Tensor) -> Tensor:
        probes = self.head.probes
        projected: dict[tuple[int, int], Tensor] = {}
        for probe, x, matrix, offset in zip(probes, maps, self.matrices, self.offsets, strict=True):
            key, x = (probe.tap.stride, probe.grid), x @ matrix + offset
            projected[key] = projected[key] + x if key in projected else x
        samples: GridSamples = {}
        for (_, grid), x in projected.items():
            x = sample_boxes(x, boxes, grid)
            samples[grid] = samples[grid] + x if grid in samples else x
        map_size = torch.stack([torch.scalar_tensor(size) for size in maps[0].shape[2:0:-1]])
        box_sides = (boxes[..., 2:] - boxes[..., :2]) * map_size * probes[0].tap.stride
        context = self.head.embed_context(box_sides.flatten(0, 1), class_ids.flatten())
        coefficients = self.head.encode(self.head.predict(samples, context))
        return coefficients.reshape(*boxes.shape[:2], coefficients.shape[1])

    def export_graph(self) -> onnx.ModelProto:
        generator = torch.Generator().manual_seed(0)
        corners = torch.rand(2, 3, 2, 2, generator=generator).sort(dim=2).values
        inputs = {
            "kept_boxes": corners.flatten(2),
            "kept_classes": torch.zeros(2, 3, dtype=torch.int32),
        }
        dynamic_axes = {name: {0: "batch", 1: "kept"} for name in inputs}
        for tap in (probe.tap for probe in self.head.probes):
            inputs[tap.name] = torch.randn(2, 5, 7, tap.channels, generator=generator)
            dynamic_axes[tap.name] = {0: "batch", 1: f"height{tap.stride}", 2: f"width{tap.stride}"}
        return to_onnx(self, inputs, dynamic_axes, ["kept_coefficients"])
