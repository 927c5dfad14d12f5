"""Selects the feature maps of an imported detector that a fitted head may read."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Tap
from maskrt.export.importers.input_format import UNIT_RANGE
from maskrt.export.importers.onnx_model import MODEL_PREFIX, WINDOW_OPERATORS, ImportedModel

_TAP_STRIDES = 4, 8, 16, 32
_UPSAMPLING_OPERATORS = ("Resize", "ConvTranspose")


def resolve_taps(model: ImportedModel, requested_names: Sequence[str]) -> tuple[Tap, ...]:
    """Return the taps for `requested_names`, or else the default ones."""
    nodes = model.graph.node
    if requested_names:
        _, shapes = model.run_sample(UNIT_RANGE, (), requested_names)
    else:
        names = [node.input[0] for node in nodes if node.op_type in WINDOW_OPERATORS]
        shapes = {name: model.shapes[name] for name in names if name in model.shapes}
    strides = {}
    for name, shape in shapes.items():
        if len(shape) == 4 and shape[0] == 1 and min(shape) > 0:
            stride = 2 ** max(round(np.log2(max(model.size) / max(shape[2:]))), 0)
            if np.abs(np.array(model.size) / stride - shape[2:]).max() < 1:  # it covers the input
                strides[name] = stride
        if requested_names and name not in strides:
            raise MaskrtError(
                f"{name} has shape {shape}; a tap is a (B, C, H, W) map of the whole input"
            )
    source_names = sorted(
        strides if requested_names else _select_tap_sources(nodes, strides), key=strides.__getitem__
    )
    taps = []
    for index, name in enumerate(source_names):
        _, channels, height, width = shapes[name]
        taps.append(Tap(f"map{index}", MODEL_PREFIX + name, strides[name], height, width, channels))
    return tuple(taps)


def _select_tap_sources(nodes: Sequence[onnx.NodeProto], strides: dict[str, int]) -> list[str]:
    """At each stride, select the maps that the backbone and the neck downsample next.

    They hold all features of their stride. If no map is downsampled, select the stride's last map.
    """
    downsampled: dict[int, dict[bool, str]] = defaultdict(dict)
    in_neck = False
    for node in nodes:
        in_neck |= node.op_type in _UPSAMPLING_OPERATORS and bool(downsampled)
        node_strides = next(
            (attribute.ints for attribute in node.attribute if attribute.name == "strides"), [1]
        )
        if node.op_type in WINDOW_OPERATORS and max(node_strides) > 1 and node.input[0] in strides:
            downsampled[strides[node.input[0]]][in_neck] = node.input[0]
    last_map = {stride: name for name, stride in strides.items()}
    selected = (
        downsampled[stride].values() or [last_map[stride]]
        for stride in _TAP_STRIDES
        if stride in last_map
    )
    return list(dict.fromkeys(name for names in selected for name in names))
