"""Small ONNX models with other exporters' input and output contracts, built without PyTorch."""

import numpy as np
import onnx
import onnxruntime

from maskrt.export.graph.builder import Builder, make_value_info

SIZE = 96, 128
# Two objects, in input pixels. The first's mask is left of x = 32, the second's is above y = 60.
BOXES = np.array([[8.0, 20, 56, 52], [72, 36, 120, 76]])
SCORES = np.array([0.95, 0.88])
CLASS_IDS = np.array([2, 0])
CLASS_COUNT = 3
COEFFICIENTS = np.array([[-2.0, 0, 0.5], [0, -3, -0.5]])


def make_prototypes():
    y, x = (np.indices((SIZE[0] // 4, SIZE[1] // 4)) + 0.5) * 4
    return np.stack([x - 32, y - 60, np.zeros_like(x)])


def make_expected_masks():
    masks = np.zeros((2, *SIZE), bool)
    masks[0, 20:52, 8:32] = masks[1, 36:60, 72:120] = True
    return masks


def convert_to_cxcywh(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def make_cells(size=SIZE):
    """Return x, y and stride of each cell at strides 8, 16 and 32."""
    return np.array(
        [
            (x, y, stride)
            for stride in (8, 16, 32)
            for y, x in np.ndindex(size[0] // stride, size[1] // stride)
        ]
    )


def make_candidates(anchor_count=1, duplicate_count=3):
    """Return xyxy boxes, class scores and coefficients, with weaker duplicates of each object."""
    cells = np.tile(make_cells(), (anchor_count, 1))
    centres = (cells[:, :2] + 0.5) * cells[:, 2:]
    boxes = np.hstack([centres - 4, centres + 4])
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.001, 0.01, (len(cells), CLASS_COUNT))
    coefficients = rng.normal(size=(len(cells), 3))
    for copy in range(duplicate_count + 1):
        rows = np.array([40, 200]) + copy
        boxes[rows], coefficients[rows] = BOXES + copy / 2, COEFFICIENTS
        scores[rows, CLASS_IDS] = SCORES - copy / 50
    return boxes, scores, coefficients


def add_constant_outputs(op, arrays):
    """Add tensors that hold `arrays`, and depend on `images` as a network's outputs do."""
    features = op("Conv", "images", np.zeros((1, 3, 1, 1)), strides=[32, 32])
    zero = op("ReduceMean", features, keepdims=0)
    for name, values in arrays.items():
        if values.dtype.kind == "f":
            op("Add", values[None], zero, out=name)
        else:
            op("Add", values[None], op("Cast", zero, to=onnx.TensorProto.INT64), out=name)


def write_model(path, op, output_names, size=SIZE, inputs=(), opset=17, metadata=None):
    image = make_value_info("images", np.float32, [1, 3, *size])
    outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
    model = op.make_model("generated", [image, *inputs], outputs)
    model.opset_import[0].version = opset
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def write_constant_model(path, arrays, **options):
    op = Builder("net")
    add_constant_outputs(op, arrays)
    return write_model(path, op, arrays, **options)


def add_random_convolution(op, rng, x, shape, stride=1):
    kernel = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
    pads = [shape[-1] // 2] * 4
    return op("Conv", x, kernel, rng.normal(size=shape[0]), pads=pads, strides=[stride] * 2)


def add_silu(op, x):
    return op("Mul", x, op("Sigmoid", x))


def write_yolox(path, size=SIZE, is_decoded=False):
    """YOLOX's Focus layer and output, around seeded convolutions, for BGR in 0..255."""
    op, rng = Builder("net"), np.random.default_rng(0)
    parts = [
        op("Slice", op("Slice", "images", [y], [2**62], [2], [2]), [x], [2**62], [3], [2])
        for y, x in ((0, 0), (1, 0), (0, 1), (1, 1))
    ]
    x = add_random_convolution(op, rng, op("Concat", *parts, axis=1), (8, 12, 3, 3))
    x = add_random_convolution(op, rng, op("Mul", x, 0.01), (8, 8, 3, 3), stride=2)
    levels = []
    for _ in range(3):
        x = add_random_convolution(op, rng, add_silu(op, x), (8, 8, 3, 3), stride=2)
        boxes, logits = (add_random_convolution(op, rng, x, (4, 8, 1, 1)) for _ in range(2))
        level = op("Concat", op("Mul", boxes, 0.3), op("Sigmoid", logits), axis=1)
        levels.append(op("Reshape", level, [1, 5 + CLASS_COUNT, -1]))
    rows = op("Transpose", op("Concat", *levels, axis=2), perm=[0, 2, 1])
    if is_decoded:
        cells = make_cells(size).astype(float)
        xy, wh, rest = (op("Slice", rows, [a], [b], [2]) for a, b in ((0, 2), (2, 4), (4, 99)))
        xy, wh = (op("Mul", v, cells[:, 2:]) for v in (op("Add", xy, cells[:, :2]), op("Exp", wh)))
        rows = op("Concat", xy, wh, rest, axis=2)
    return write_model(path, op, [rows], size, opset=11)


def run_onnx(model, **inputs):
    """`model` is a path or a serialised model."""
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source).run(None, inputs)
