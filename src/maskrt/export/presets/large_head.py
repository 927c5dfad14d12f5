"""Completes the large portable head. The package stores all of it except its DINOv2 trunk."""

import onnx

from maskrt.export.graph.builder import Builder
from maskrt.export.graph.layers import MEAN, STD, Weights, add_normalization
from maskrt.export.presets.dinov2 import PATCH_SIDE, add_patch_features

CROP_SIZE = 128
GRID_SIDE = 8
PATCH_CHANNELS = 1536
# In the stored graph: the (N, 3, S, S) tensor that the trunk reads, and the input that it replaces.
RAW_CROPS, PATCHES = "raw_crops", "patches"


def insert_trunk(head: onnx.ModelProto, weights: Weights) -> None:
    """Compute `head`'s input `PATCHES` from its tensor `RAW_CROPS`, in place."""
    op = Builder("trunk")
    scale = GRID_SIDE * PATCH_SIDE / CROP_SIZE
    x = op("Resize", RAW_CROPS, "", [1, 1, scale, scale], mode="linear")
    x = add_normalization(op, x, MEAN, STD, "trunk/normalised")
    x = add_patch_features(op, weights, x, GRID_SIDE)
    op("Reshape", x, [0, GRID_SIDE, GRID_SIDE, PATCH_CHANNELS], out=PATCHES)
    graph = head.graph
    graph.input.remove(next(value for value in graph.input if value.name == PATCHES))
    index = next(i for i, node in enumerate(graph.node) if RAW_CROPS in node.output)
    for node in reversed(op.nodes):
        graph.node.insert(index + 1, node)
    graph.initializer.extend(op.constants)
