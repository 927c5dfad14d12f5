"""Joins trained decoders and the frozen graph into the head that the package stores."""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.networks.blocks import upsample_2x
from maskrt.export.networks.to_onnx import to_onnx
from maskrt.export.presets.large_head import CROP_SIZE
from maskrt.training.cache import STEPS_PER_UNIT
from maskrt.training.portable.large.examples import OFFICIAL_STYLE
from maskrt.training.portable.large.frozen import make_feature_graph
from maskrt.training.portable.large.network import FEATURE_SHAPES, Decoder, Features
from maskrt.training.portable.network import CLASS_COUNT
from maskrt.training.portable.onnx_export import compute_projection

FREQUENCY_COUNT = 24
# Of the mean of the logits, chosen on held-back objects.
_SMALL_HEAD_WEIGHT, _LOGIT_BIAS = 0.3, 0.3
_MAX_PATCH_VALUE = 127 / STEPS_PER_UNIT  # as in the cache


class Ensemble(nn.Module):
    """Averages the decoders, which cost little beside DINOv2, and applies the DCT."""

    def __init__(self, decoders: Sequence[Decoder], patch_mean: Tensor, patch_std: Tensor) -> None:
        super().__init__()
        self.decoders = nn.ModuleList(decoders)
        self.patch_mean, self.patch_scale = nn.Buffer(patch_mean), nn.Buffer(1 / patch_std)
        self.projection = nn.Buffer(compute_projection(CROP_SIZE // 2, FREQUENCY_COUNT))

    def forward(self, class_indices: Tensor, *maps: Tensor) -> Tensor:
        features = Features(*maps)
        patches = (features.patches - self.patch_mean) * self.patch_scale
        features = features._replace(patches=patches.clamp(-_MAX_PATCH_VALUE, _MAX_PATCH_VALUE))
        logits = _SMALL_HEAD_WEIGHT * upsample_2x(features.logits.permute(0, 3, 1, 2)) + _LOGIT_BIAS
        decoder_weight = (1 - _SMALL_HEAD_WEIGHT) / len(self.decoders)
        for decoder in self.decoders:
            styles = torch.tensor([OFFICIAL_STYLE])
            logits = logits + decoder_weight * decoder(features, class_indices, styles)
        return (self.projection @ (logits / 2).tanh() @ self.projection.T).flatten(1)


def export_large_head(ensemble: Ensemble) -> onnx.ModelProto:
    """Return the head without its trunk, which `insert_trunk` adds."""
    generator = torch.Generator().manual_seed(0)
    inputs = {"class_indices": torch.randint(CLASS_COUNT, (3,), generator=generator).int()}
    for name, shape in FEATURE_SHAPES.items():
        inputs[name] = torch.randn(3, *shape, generator=generator)
    dynamic_axes = {name: {0: "crop"} for name in inputs}
    decoders = to_onnx(ensemble, inputs, dynamic_axes, ["coefficients"]).graph
    frozen = make_feature_graph().graph
    op = Builder("boxes")
    op.nodes += frozen.node
    op.constants += [*frozen.initializer, *decoders.initializer]
    op("Reshape", "kept_classes", [-1], out="class_indices")
    op.nodes += decoders.node
    atom_count = FREQUENCY_COUNT**2
    output_shape = op("Concat", op("Shape", "kept_classes"), [atom_count], axis=0)
    op("Reshape", "coefficients", output_shape, out="kept_coefficients")
    classes = make_value_info("kept_classes", np.int32, ["batch", "kept"])
    output = make_value_info("kept_coefficients", np.float32, ["batch", "kept", atom_count])
    return op.make_model("large_head", [*frozen.input, classes], [output])
