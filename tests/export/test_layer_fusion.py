"""A fused graph computes what the original one does."""

import numpy as np
import onnx
import pytest

from maskrt.export.graph.builder import Builder
from maskrt.export.graph.traversal import find_required_nodes
from maskrt.export.importers.layer_fusion import fuse_box_distribution, fuse_prototype_upsampling
from support.generated_models import add_random_convolution, add_silu, run_onnx, write_model

PIXELS = np.random.default_rng(0).normal(size=(1, 3, 5, 7)).astype(np.float32)


def fuse_and_compare(path, fuse):
    """Return the operators that the fused graph's output depends on."""
    model = onnx.load(path)
    fuse(model.graph)
    (actual,), (expected,) = (run_onnx(m, images=PIXELS) for m in (model.SerializeToString(), path))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    return {node.op_type for node in find_required_nodes(model.graph.node, ["out"])[0]}


@pytest.mark.parametrize(
    ("opset", "axis", "is_fused"),
    [(12, 3, True), (17, 1, True), (18, 1, True), (12, 1, False), (18, 2, False)],
)
def test_box_distribution(opset, axis, is_fused, tmp_path):
    op, rng = Builder("net"), np.random.default_rng(0)
    logits = op("Mul", add_random_convolution(op, rng, "images", (64, 3, 1, 1)), 50.0)
    x = op("Transpose", op("Reshape", logits, [1, 4, 16, -1]), perm=[0, 2, 1, 3])
    if axis == 3:  # as PyTorch exports a softmax over axis 1 before opset 13
        x = op("Softmax", op("Transpose", x, perm=[0, 3, 2, 1]), axis=3)
        x = op("Transpose", x, perm=[0, 3, 2, 1])
    else:
        x = op("Softmax", x, axis=axis)
    op("Conv", x, np.arange(16.0).reshape(1, 16, 1, 1), out="out")
    path = write_model(tmp_path / "net.onnx", op, ["out"], PIXELS.shape[2:], opset=opset)
    operators = fuse_and_compare(path, lambda graph: fuse_box_distribution(graph, opset))
    assert ("Softmax" not in operators) == is_fused


@pytest.mark.parametrize(
    ("upsampling", "last_kernel_side", "is_fused"),
    [("transposed", 1, True), ("nearest", 1, True), ("linear", 1, False), ("transposed", 3, False)],
)
def test_prototype_upsampling(upsampling, last_kernel_side, is_fused, tmp_path):
    op, rng = Builder("net"), np.random.default_rng(0)
    x = add_silu(op, add_random_convolution(op, rng, "images", (5, 3, 3, 3)))
    if upsampling == "transposed":
        x = op(
            "ConvTranspose", x, rng.normal(size=(5, 5, 2, 2)), rng.normal(size=5), strides=[2, 2]
        )
    else:
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x = op("Resize", x, "", [1.0, 1, 2, 2], mode=upsampling, **modes)
    x = op("LeakyRelu", add_random_convolution(op, rng, x, (6, 5, 3, 3)), alpha=0.2)
    x = add_random_convolution(op, rng, x, (4, 6, last_kernel_side, last_kernel_side))
    op("Mul", x, op("Sigmoid", x), out="out")
    path = write_model(tmp_path / "net.onnx", op, ["out"], PIXELS.shape[2:])
    operators = fuse_and_compare(path, lambda graph: fuse_prototype_upsampling(graph, "out"))
    assert ("DepthToSpace" in operators) == is_fused
