"""A small detector that outputs its own masks, and images for it."""

import numpy as np
import onnx

from maskrt.core.manifest import Preprocessing
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info

CANDIDATE_COUNT = 24
PROTOTYPE_COUNT = 6
HEIGHT, WIDTH = 160, 96


def make_segmenter(kind, coefficient_count=PROTOTYPE_COUNT, **preprocessing):
    """Fixed boxes, some partly in the padding. The maps depend on the pixels, at a stride of 2."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(-0.1, 0.7, (CANDIDATE_COUNT, 2))
    fractions = np.hstack([corners, corners + rng.uniform(0.01, 0.6, corners.shape)])
    fractions[:, 2:] = fractions[:, 2:].clip(0.05)
    fractions[0] = 0, 0, 1, 1
    op = Builder("segmenter")
    pixels = op("Div", op("Cast", "image", to=onnx.TensorProto.FLOAT), 255.0)
    cells = op("Sub", op("AveragePool", pixels, kernel_shape=[2, 2], strides=[2, 2]), 0.4)
    mean = op("Reshape", op("ReduceMean", pixels, [1, 2, 3]), [-1, 1, 1])
    zero = op("Mul", mean, 0.0)
    size = op("Cast", op("Gather", op("Shape", "image"), [3, 2, 3, 2]), to=onnx.TensorProto.FLOAT)
    op("Add", zero, op("Mul", size, fractions), out="boxes")
    op("Add", zero, np.linspace(0.9, 0.3, CANDIDATE_COUNT)[None], out="scores")
    is_dynamic = "stride" in preprocessing
    map_size = ["rows", "columns"] if is_dynamic else [HEIGHT // 2, WIDTH // 2]
    shapes = {"boxes": [CANDIDATE_COUNT, 4], "scores": [1, CANDIDATE_COUNT]}
    shapes[kind] = [PROTOTYPE_COUNT if kind == "prototypes" else CANDIDATE_COUNT, *map_size]
    op("Conv", cells, rng.normal(size=(shapes[kind][0], 3, 1, 1)), out=kind)
    if kind == "prototypes":
        shapes["coefficients"] = [coefficient_count, CANDIDATE_COUNT]
        op("Add", mean, rng.normal(size=shapes["coefficients"]), out="coefficients")
    input_size = ["height", "width"] if is_dynamic else [HEIGHT, WIDTH]
    detector = op.make_model(
        "segmenter",
        [make_value_info("image", np.uint8, ["batch", 3, *input_size])],
        [make_value_info(name, np.float32, ["batch", *shape]) for name, shape in shapes.items()],
    )
    spec = Preprocessing(HEIGHT, WIDTH, **preprocessing)
    return assemble({"detector": detector}, pipeline="usd", labels=("thing",), preprocessing=spec)


def make_image(height, width):
    cells = np.random.default_rng(height).integers(0, 256, (9, 9, 3), np.uint8)
    return cells[np.arange(height) * 9 // height][:, np.arange(width) * 9 // width]
