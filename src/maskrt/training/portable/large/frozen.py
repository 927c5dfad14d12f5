"""The large portable head's frozen part: crops, and what the small head and DINOv2 make of them."""

import copy

import numpy as np
import onnx

from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.graph.traversal import find_descendants
from maskrt.export.presets.head_paths import PORTABLE_HEAD
from maskrt.export.presets.large_head import PATCHES, RAW_CROPS
from maskrt.export.presets.pretrained_heads import load_pretrained_head
from maskrt.training.portable.large.network import FEATURE_SHAPES

# The small head's tensors.
_CROPS, _LOGITS, _FEATURES4, _FEATURES8 = "_unsafe_view_3", "conv2d_53", "add_987", "add_946"


def make_feature_graph() -> onnx.ModelProto:
    """Return a graph from `image` and `kept_boxes` to `Features`, with `PATCHES` still an input."""
    small = onnx.compose.add_prefix(
        load_pretrained_head(PORTABLE_HEAD)[0], "small/", rename_inputs=False
    ).graph
    crops, logits = f"small/{_CROPS}", f"small/{_LOGITS}"
    op = Builder("mirrored")
    op.nodes += small.node
    op.constants += small.initializer

    def add_mirror(maps: str, out: str | None = None) -> str:
        return op("Slice", maps, [-1], [np.iinfo(np.int32).min], [3], [-1], out=out)

    # A second copy of the network, with the same weights, reads the mirrored crops.
    add_mirror(op("Identity", crops, out=RAW_CROPS), out=f"mirrored/{crops}")
    renamed = find_descendants(small.node, [crops])
    for node in map(copy.deepcopy, small.node):
        if not renamed.isdisjoint(node.input):
            node.name = f"mirrored/{node.name}"
            for names in (node.input, node.output):
                names[:] = [f"mirrored/{name}" if name in renamed else name for name in names]
            op.nodes.append(node)
    maps = {
        "crops": RAW_CROPS,
        "logits": op("Mul", op("Add", logits, add_mirror(f"mirrored/{logits}")), 0.5),
        "features4": f"small/{_FEATURES4}",
        "features8": f"small/{_FEATURES8}",
    }
    for name, source in maps.items():
        op("Transpose", source, perm=[0, 2, 3, 1], out=name)
    op.remove_unused(set(maps))
    outputs = {
        name: make_value_info(name, np.float32, ["crop", *shape])
        for name, shape in FEATURE_SHAPES.items()
    }
    return op.make_model("large_head", [*small.input, outputs[PATCHES]], list(outputs.values()))
