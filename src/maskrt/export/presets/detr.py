"""Builds a detector from DETR-ResNet-50's published weights, without PyTorch.

Carion and others, End-to-End Object Detection with Transformers, arXiv 2005.12872.
"""

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import MAX_INPUT_SIDE, Origin, Preprocessing, Tap
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.graph.layers import (
    MEAN,
    STD,
    Weights,
    add_convolution,
    add_normalization,
    add_stem,
    select_by_prefix,
)
from maskrt.export.importers.decoding_nodes import add_xyxy_conversion
from maskrt.export.presets.coco_labels import COCO_CATEGORY_IDS, COCO_LABELS
from maskrt.runtime.bundle import Bundle

# Over photos of the usual aspect ratios, this averages as many pixels as 640x640.
DEFAULT_SIZE = 768, 768
_RESNET_BLOCK_COUNTS = (3, 4, 6, 3)
_LAYER_COUNT = 6
_HEAD_COUNT = 8
_WIDTH = 256
_STRIDE = 32


def build_detr_bundle(
    weights: Weights, origin: Origin, size: tuple[int, int] | None = None
) -> Bundle:
    """Return a bundle without a mask head. `size` is the largest input's (height, width)."""
    height, width = size or DEFAULT_SIZE
    if not all(0 < side <= MAX_INPUT_SIDE and side % _STRIDE == 0 for side in (height, width)):
        raise MaskrtError(
            f"the input size is {width}x{height}; a side must be a multiple of {_STRIDE}, "
            f"up to {MAX_INPUT_SIDE}"
        )
    op = Builder("pre")
    x = add_normalization(
        op, op("Cast", "image", to=onnx.TensorProto.FLOAT), MEAN, STD, "normalised"
    )
    x, taps = _add_resnet(
        op, select_by_prefix(weights, "model.backbone.conv_encoder.model."), x, height, width
    )
    transformer = _TransformerBuilder(op, weights)
    position_embedding = add_position_embedding(op, max(height, width) // _STRIDE)
    memory = transformer.add_encoder(x, position_embedding)
    objects = transformer.add_decoder(memory, position_embedding)

    op.scope = "predict"
    probabilities = op(
        "Softmax", transformer.add_linear(objects, "class_labels_classifier"), axis=-1
    )
    for index in range(3):
        objects = transformer.add_linear(objects, f"bbox_predictor.layers.{index}")
        objects = op("Relu" if index < 2 else "Sigmoid", objects)
    sides = op("Cast", op("Gather", op("Shape", "image"), [3, 2, 3, 2]), to=onnx.TensorProto.FLOAT)
    op.scope = "decode"
    op(
        "Gather",
        op("Transpose", probabilities, perm=[0, 2, 1]),
        COCO_CATEGORY_IDS,
        axis=1,
        out="scores",
    )
    op("Mul", add_xyxy_conversion(op, objects), sides, out="boxes")
    query_count = len(weights["model.query_position_embeddings.weight"])
    outputs = [
        make_value_info("boxes", np.float32, ["batch", query_count, 4]),
        make_value_info("scores", np.float32, ["batch", len(COCO_CATEGORY_IDS), query_count]),
    ]
    image = make_value_info("image", np.uint8, ["batch", 3, "height", "width"])
    return assemble(
        {"detector": op.make_model("detr", [image], outputs)},
        pipeline="usd",
        labels=COCO_LABELS,
        preprocessing=Preprocessing(height=height, width=width, stride=_STRIDE),
        nms=False,
        taps=taps,
        stage_ends={"pre": ("normalised",), "backbone": (x,), "neck": (memory,)},
        origins=(origin,),
    )


def _add_resnet(
    op: Builder, weights: Weights, x: str, height: int, width: int
) -> tuple[str, tuple[Tap, ...]]:
    x = add_stem(op, weights, x, "conv1", "bn1")
    taps = []
    for stage, block_count in enumerate(_RESNET_BLOCK_COUNTS, start=1):
        for block in range(block_count):
            prefix = op.scope = f"layer{stage}.{block}"
            block_stride = 2 if stage > 1 and block == 0 else 1
            y = op("Relu", add_convolution(op, weights, x, f"{prefix}.conv1", f"{prefix}.bn1"))
            if (
                block_stride == 2
            ):  # the last map at its stride, and half as wide as the stage's output
                stride = 2**stage
                channels = len(weights[f"{prefix}.conv1.weight"])
                taps.append(
                    Tap(f"map{stride}", y, stride, height // stride, width // stride, channels)
                )
            y = op(
                "Relu",
                add_convolution(op, weights, y, f"{prefix}.conv2", f"{prefix}.bn2", block_stride),
            )
            y = add_convolution(op, weights, y, f"{prefix}.conv3", f"{prefix}.bn3")
            if block == 0:
                x = add_convolution(
                    op, weights, x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", block_stride
                )
            x = op("Relu", op("Add", y, x))
    return x, tuple(taps)


def add_position_embedding(op: Builder, max_cell_count: int) -> str:
    """Return the sinusoidal embedding of each cell's row and column, as (cells, width)."""
    op.scope = "positions"
    channels = np.arange(_WIDTH // 2)
    periods = 10000 ** (channels // 2 * 4 / _WIDTH)
    counts = np.arange(1, max_cell_count + 1)
    angles = (2 * np.pi * counts / counts[:, None])[..., None] / periods
    # table[n - 1, i] is the embedding of cell i on an axis of n cells.
    table = np.where(channels % 2, np.cos(angles), np.sin(angles))

    def embed_axis(axis: int, values: np.ndarray) -> str:
        count = op("Div", op("Gather", op("Shape", "image"), [axis]), [_STRIDE])
        return op("Slice", op("Gather", values, op("Sub", count, [1])), [0], count, [1])

    rows = embed_axis(2, np.dstack([table, 0 * table]))
    columns = embed_axis(3, np.dstack([0 * table, table]))
    cells = op("Add", op("Transpose", rows, perm=[1, 0, 2]), columns)
    return op("Reshape", cells, [-1, _WIDTH])


class _TransformerBuilder:
    """Adds the transformer's nodes. Tensors are (batch, tokens, width)."""

    def __init__(self, op: Builder, weights: Weights) -> None:
        self.op = op
        self.weights = weights

    def add_encoder(self, x: str, position_embedding: str) -> str:
        op = self.op
        op.scope = "encoder"
        x = op("Conv", x, *self._get_weight_and_bias("model.input_projection"))
        x = op("Transpose", op("Reshape", x, [0, _WIDTH, -1]), perm=[0, 2, 1])
        for layer in range(_LAYER_COUNT):
            prefix = op.scope = f"model.encoder.layers.{layer}"
            embedded = op("Add", x, position_embedding)
            x = self._add_feed_forward(
                self._add_attention(x, embedded, embedded, x, f"{prefix}.self_attn"), prefix
            )
        return x

    def add_decoder(self, memory: str, position_embedding: str) -> str:
        op = self.op
        queries = self.weights["model.query_position_embeddings.weight"]
        op.scope = "decoder"
        keys = op("Add", memory, position_embedding)
        # Queries start at zero. Multiplying a slice of `memory` by zero sets their batch size.
        x = op("Mul", op("Slice", memory, [0], [1], [1]), np.zeros((len(queries), 1)))
        for layer in range(_LAYER_COUNT):
            prefix = op.scope = f"model.decoder.layers.{layer}"
            embedded = op("Add", x, queries)
            x = self._add_attention(x, embedded, embedded, x, f"{prefix}.self_attn")
            x = self._add_attention(
                x, op("Add", x, queries), keys, memory, f"{prefix}.encoder_attn"
            )
            x = self._add_feed_forward(x, prefix)
        return self._add_layer_norm(x, "model.decoder.layernorm")

    def add_linear(self, x: str, name: str, gain: float = 1) -> str:
        matrix, bias = self._get_weight_and_bias(name)
        return self.op("Add", self.op("MatMul", x, matrix.T * gain), bias * gain)

    def _add_attention(self, x: str, queries: str, keys: str, values: str, name: str) -> str:
        op = self.op

        def project_heads(
            tokens: str, projection: str, permutation: list[int], gain: float = 1
        ) -> str:
            tokens = self.add_linear(tokens, f"{name}.{projection}_proj", gain)
            return op("Transpose", op("Reshape", tokens, [0, 0, _HEAD_COUNT, -1]), perm=permutation)

        query_heads = project_heads(queries, "q", [0, 2, 1, 3], (_WIDTH // _HEAD_COUNT) ** -0.5)
        attention_weights = op(
            "Softmax", op("MatMul", query_heads, project_heads(keys, "k", [0, 2, 3, 1])), axis=-1
        )
        attended = op("MatMul", attention_weights, project_heads(values, "v", [0, 2, 1, 3]))
        attended = op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, _WIDTH])
        return self._add_layer_norm(
            op("Add", x, self.add_linear(attended, f"{name}.out_proj")), f"{name}_layer_norm"
        )

    def _add_feed_forward(self, x: str, prefix: str) -> str:
        hidden = self.op("Relu", self.add_linear(x, f"{prefix}.fc1"))
        return self._add_layer_norm(
            self.op("Add", x, self.add_linear(hidden, f"{prefix}.fc2")),
            f"{prefix}.final_layer_norm",
        )

    def _add_layer_norm(self, x: str, name: str) -> str:
        return self.op("LayerNormalization", x, *self._get_weight_and_bias(name))

    def _get_weight_and_bias(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
