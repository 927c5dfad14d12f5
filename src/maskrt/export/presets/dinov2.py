"""Builds DINOv2-S, the frozen trunk of `mdnn` and of the large portable head, without PyTorch."""

import math

import numpy as np
import onnx

from maskrt.core.manifest import Origin, Preprocessing, SalientSettings, Tap
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.graph.layers import MEAN, STD, Weights, add_normalization, select_by_prefix
from maskrt.export.presets.downloads import HubFile
from maskrt.runtime.bundle import Bundle

DINOV2_WEIGHTS = HubFile(
    "facebook/dinov2-small",
    "model.safetensors",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
WORKING_SIDE = 336  # the input size of the CRF and the clustering
LABELS = ("object",)
DECODER_END = "decoded"  # in the heads' graph, the decoder's last map
TAPPED_LAYERS = 4, 8, 10, 12  # counted from 1
PATCH_SIDE = 14
_HEAD_WIDTH = 64


def build_trunk_bundle(
    weights: Weights, salient: SalientSettings, origin: Origin, side: int = WORKING_SIDE
) -> Bundle:
    """Return a bundle of the trunk and its tap. It cannot run until heads are attached.

    The transformer reads the image at half of `side`, which must be a multiple of 28.
    """
    grid_side = side // 2 // PATCH_SIDE
    width = weights["embeddings.cls_token"].shape[-1]
    op = Builder("pre")
    image = op("Cast", "image", to=onnx.TensorProto.FLOAT)
    image = op("AveragePool", image, kernel_shape=[2, 2], strides=[2, 2])
    x = add_normalization(op, image, MEAN, STD, "normalised")
    patches = op("Transpose", add_patch_features(op, weights, x, grid_side), perm=[0, 2, 1])
    patches = op("Reshape", patches, [0, 0, grid_side, grid_side], out="patch_features")
    tap = Tap("patches", patches, 2 * PATCH_SIDE, grid_side, grid_side, width * len(TAPPED_LAYERS))
    image_info = make_value_info("image", np.uint8, ["batch", 3, side, side])
    return assemble(
        {"trunk": op.make_model("dinov2", [image_info], [])},
        pipeline="mdnn",
        labels=LABELS,
        preprocessing=Preprocessing(height=side, width=side),
        taps=(tap,),
        stage_ends={"pre": ("normalised",), "backbone": (patches,), "neck": (DECODER_END,)},
        origins=(origin,),
        salient=salient,
    )


def add_patch_features(op: Builder, weights: Weights, image: str, grid_side: int) -> str:
    """Return the tapped tokens of a normalized `image`, as (batch, grid_side², channels)."""
    width = weights["embeddings.cls_token"].shape[-1]
    x = _add_embedding(op, select_by_prefix(weights, "embeddings."), image, grid_side)
    tapped_tokens = []
    for layer in range(max(TAPPED_LAYERS)):
        op.scope = f"encoder.layer.{layer}"
        x = _add_layer(op, select_by_prefix(weights, f"{op.scope}."), x)
        if layer + 1 in TAPPED_LAYERS:  # normalized, because the layers' scales differ greatly
            tapped_tokens.append(op("LayerNormalization", x, np.ones(width), np.zeros(width)))
    op.scope = "taps"
    return op("Slice", op("Concat", *tapped_tokens, axis=2), [1], [1 + grid_side**2], [1])


def _add_embedding(op: Builder, weights: Weights, image: str, grid_side: int) -> str:
    """Return the class token and the patches' tokens, as (batch, 1 + grid_side², width)."""
    op.scope = "embeddings"
    projection = select_by_prefix(weights, "patch_embeddings.projection.")
    x = op("Conv", image, projection["weight"], projection["bias"], strides=[PATCH_SIDE] * 2)
    x = op("Transpose", op("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    class_position, positions = np.split(weights["position_embeddings"][0], [1])
    side = math.isqrt(len(positions))
    matrix = _make_bicubic_matrix(side, grid_side)
    rows = (matrix @ positions.reshape(side, -1)).reshape(grid_side, side, -1)
    positions = (matrix @ rows).reshape(grid_side**2, -1)
    offsets = np.concatenate([weights["cls_token"][0] + class_position, positions])
    return op("Add", op("Pad", x, [0, 1, 0, 0, 0, 0]), offsets)


def _make_bicubic_matrix(source_size: int, target_size: int) -> np.ndarray:
    """Return the (target, source) weights of PyTorch's bicubic interpolation."""
    centres = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    indices = np.arange(-2, source_size + 2)
    d = np.abs(centres[:, None] - indices)
    kernel = np.select(
        [d < 1, d < 2], [(1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2]
    )
    return kernel @ np.eye(source_size)[indices.clip(0, source_size - 1)]


def _add_layer(op: Builder, weights: Weights, x: str) -> str:
    def add_norm(tokens: str, name: str) -> str:
        gain, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return op("LayerNormalization", tokens, gain, shift, epsilon=1e-6)

    def add_linear(
        tokens: str, name: str, gain: np.ndarray | float = 1, shift: np.ndarray | None = None
    ) -> str:
        """`shift` is a constant that is added to `tokens` first."""
        matrix, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        bias = bias if shift is None else bias + matrix @ shift
        return op("Add", op("MatMul", tokens, matrix.T * gain), bias * gain)

    def split_heads(tokens: str, permutation: list[int]) -> str:
        return op("Transpose", op("Reshape", tokens, [0, 0, -1, _HEAD_WIDTH]), perm=permutation)

    y = add_norm(x, "norm1")
    queries = add_linear(y, "attention.attention.query", _HEAD_WIDTH**-0.5)
    # The softmax cancels the keys' bias, and the values' bias moves into the next layer.
    keys, values = (
        op("MatMul", y, weights[f"attention.attention.{name}.weight"].T)
        for name in ("key", "value")
    )
    logits = op("MatMul", split_heads(queries, [0, 2, 1, 3]), split_heads(keys, [0, 2, 3, 1]))
    y = op("MatMul", op("Softmax", logits, axis=-1), split_heads(values, [0, 2, 1, 3]))
    y = op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
    value_bias = weights["attention.attention.value.bias"]
    y = add_linear(y, "attention.output.dense", weights["layer_scale1.lambda1"], value_bias)
    x = op("Add", x, y)
    y = add_linear(add_norm(x, "norm2"), "mlp.fc1")
    # GELU, in the form that engines fuse.
    y = op("Mul", op("Mul", y, op("Add", op("Erf", op("Div", y, math.sqrt(2))), 1.0)), 0.5)
    return op("Add", x, add_linear(y, "mlp.fc2", weights["layer_scale2.lambda1"]))
