"""ImageNet encoders, built from the tensors of timm's checkpoints.

Layer shapes come from the tensors, so training needs neither timm nor torchvision.
"""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from maskrt.export.networks.blocks import SqueezeExcite

Weights = Mapping[str, Tensor]
Encoder = list[nn.Sequential]  # the stages that end at strides 4, 8, 16 and 32


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class SiluSqueezeExcite(SqueezeExcite):
    def forward(self, features: Tensor) -> Tensor:
        pooled = features.mean((2, 3), keepdim=True)
        return features * self.excite(nn.functional.silu(self.squeeze(pooled))).sigmoid()


def build_mobilenet_v4(weights: Weights) -> Encoder:
    """MobileNetV4-Conv-S, without its last 1×1 convolution."""

    def load_plain_block(prefix: str, stride: int) -> nn.Module:
        return _load_conv(weights, f"{prefix}.conv", f"{prefix}.bn1", nn.ReLU, stride)

    def load_bottleneck(prefix: str, stride: int) -> nn.Module:
        parts = (
            (f"{prefix}.dw_start", nn.Identity, 1),
            (f"{prefix}.pw_exp", nn.ReLU, 1),
            (f"{prefix}.dw_mid", nn.ReLU, stride),
            (f"{prefix}.pw_proj", nn.Identity, 1),
        )
        layers = [
            _load_conv(weights, f"{name}.conv", f"{name}.bn", activation, layer_stride)
            for name, activation, layer_stride in parts
            if f"{name}.conv.weight" in weights  # either depthwise convolution is optional
        ]
        return Residual(*layers) if stride == 1 else nn.Sequential(*layers)

    stem = _load_conv(weights, "conv_stem", "bn1", nn.ReLU, stride=2)
    return [
        nn.Sequential(stem, *_load_group(weights, 0, 2, load_plain_block)),
        nn.Sequential(*_load_group(weights, 1, 2, load_plain_block)),
        nn.Sequential(*_load_group(weights, 2, 2, load_bottleneck)),
        nn.Sequential(*_load_group(weights, 3, 2, load_bottleneck)),
    ]


def build_efficientnet(weights: Weights) -> Encoder:
    """EfficientNet-B0, without its last block and 1×1 convolution."""

    def load_block(prefix: str, stride: int) -> nn.Module:
        def load_layer(
            conv: str, norm: str, activation: type[nn.Module], layer_stride: int = 1
        ) -> nn.Module:
            names = f"{prefix}.{conv}", f"{prefix}.{norm}"
            return _load_conv(weights, *names, activation, layer_stride)

        gate = _load_squeeze_excite(weights, f"{prefix}.se")
        if f"{prefix}.conv_pwl.weight" not in weights:  # the first block has no expansion
            depthwise = load_layer("conv_dw", "bn1", nn.SiLU)
            return nn.Sequential(depthwise, gate, load_layer("conv_pw", "bn2", nn.Identity))
        layers = [
            load_layer("conv_pw", "bn1", nn.SiLU),
            load_layer("conv_dw", "bn2", nn.SiLU, stride),
            gate,
            load_layer("conv_pwl", "bn3", nn.Identity),
        ]
        return nn.Sequential(*layers) if prefix.endswith(".0") else Residual(*layers)

    groups = [
        _load_group(weights, index, stride, load_block)
        for index, stride in enumerate((1, 2, 2, 2, 1, 2))
    ]
    stem = _load_conv(weights, "conv_stem", "bn1", nn.SiLU, stride=2)
    return [
        nn.Sequential(stem, *groups[0], *groups[1]),
        nn.Sequential(*groups[2]),
        nn.Sequential(*groups[3], *groups[4]),
        nn.Sequential(*groups[5]),
    ]


def _load_group(
    weights: Weights, group_index: int, stride: int, load_block: Callable[[str, int], nn.Module]
) -> list[nn.Module]:
    """The blocks under `blocks.{group_index}`. `stride` applies to the first."""
    prefix = f"blocks.{group_index}."
    block_count = len({name.split(".")[2] for name in weights if name.startswith(prefix)})
    return [load_block(f"{prefix}{index}", 1 if index else stride) for index in range(block_count)]


def _load_conv(
    weights: Weights, conv_name: str, norm_name: str, activation: type[nn.Module], stride: int = 1
) -> nn.Module:
    kernel = weights[f"{conv_name}.weight"]
    output_channels, group_channels, size, _ = kernel.shape
    groups = output_channels if group_channels == 1 else 1
    conv = nn.Conv2d(
        group_channels * groups, output_channels, size, stride, size // 2, groups=groups, bias=False
    )
    conv.load_state_dict({"weight": kernel})
    norm = nn.BatchNorm2d(output_channels)
    norm.load_state_dict({key: weights[f"{norm_name}.{key}"] for key in norm.state_dict()})
    return nn.Sequential(conv, norm, activation())


def _load_squeeze_excite(weights: Weights, prefix: str) -> nn.Module:
    reduced_channels, channels = weights[f"{prefix}.conv_reduce.weight"].shape[:2]
    gate = SiluSqueezeExcite(channels, channels // reduced_channels)
    for layer, name in ((gate.squeeze, "conv_reduce"), (gate.excite, "conv_expand")):
        layer.load_state_dict(
            {key: weights[f"{prefix}.{name}.{key}"] for key in layer.state_dict()}
        )
    return gate
