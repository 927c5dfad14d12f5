"""Which nodes FP16 and INT8 convert, on graphs with the structure of common detectors."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from maskrt import MaskrtError
from maskrt.benchmarks.graph_partition import assign_stages, partition_graph
from maskrt.core.manifest import Preprocessing
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.precision import int8
from maskrt.export.precision.half import check_overflow, to_half
from maskrt.export.precision.ranges import measure_ranges
from maskrt.runtime.engines.building import ShapeProfile, build_engine
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from support.graphs import get_output_types

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
WIDTH = 16
TOKEN_COUNT = 64
BIN_COUNT = 8


class DetectorBuilder(Builder):
    """Seeded layers. The scope of each node names the type that it is expected to have."""

    def __init__(self):
        super().__init__("half")
        self.random = np.random.default_rng(0)

    def add_stem(self):
        pixels = self("Mul", self("Cast", "image", to=FLOAT), 1 / 255)
        return self.add_convolution(pixels, 3, WIDTH, size=4)

    def add_convolution(self, x, input_width, output_width, size=1, out=None):
        shape = output_width, input_width, size, size
        weights = self.random.normal(0, input_width**-0.5 / size, shape)
        return self("Conv", x, weights, strides=[size, size], out=out)

    def add_linear(self, x, input_width=WIDTH, output_width=WIDTH):
        weights = self.random.normal(0, input_width**-0.5, (input_width, output_width))
        return self("MatMul", x, weights)

    def add_attention(self, x, gain=1.0, mask=0.0):
        queries, keys = (self("Mul", self.add_linear(x), gain) for _ in range(2))
        logits = self("MatMul", queries, self("Transpose", keys, perm=[0, 2, 1]), out="logits")
        masked = self("Add", logits, np.tile([0, mask], TOKEN_COUNT // 2), out="masked")
        return self("Add", x, self("MatMul", self("Softmax", masked, axis=2), x))

    def add_tokens(self, x):
        return self("Transpose", self("Reshape", x, [0, WIDTH, -1]), perm=[0, 2, 1])

    def build_model(self):
        outputs = [
            make_value_info("boxes", np.float32, ["batch", TOKEN_COUNT, 4]),
            make_value_info("scores", np.float32, ["batch", 2, TOKEN_COUNT]),
        ]
        return self.make_model(
            "detector", [make_value_info("image", np.uint8, ["batch", 3, 32, 32])], outputs
        )


def build_yolo11(**attention_options):
    """Split, attention on one half, and a DFL head."""
    op = DetectorBuilder()
    x = op.add_convolution(op.add_stem(), WIDTH, 2 * WIDTH)
    op("Split", op("Mul", x, op("Sigmoid", x)), [WIDTH, WIDTH], axis=1, out="first")
    op.nodes[-1].output.append("second")
    x = op(
        "Transpose", op.add_attention(op.add_tokens("second"), **attention_options), perm=[0, 2, 1]
    )
    x = op("Concat", "first", op("Reshape", x, op("Shape", "second")), axis=1, out="backbone")
    x = op.add_convolution(x, 2 * WIDTH, WIDTH, out="neck")
    bins = op.add_convolution(x, WIDTH, 4 * BIN_COUNT, out="bins")
    logits = op.add_convolution(x, WIDTH, 2, out="class_logits")
    op.scope = "float"
    op("Sigmoid", op("Reshape", logits, [0, 2, -1]), out="scores")
    bins = op("Transpose", op("Reshape", bins, [0, 4, BIN_COUNT, -1]), perm=[0, 2, 1, 3])
    centers = np.arange(BIN_COUNT, dtype=float).reshape(1, -1, 1, 1)
    distances = op("Conv", op("Softmax", bins, axis=1), centers, out="dfl")
    distances = op("Transpose", op("Reshape", distances, [0, 4, -1]), perm=[0, 2, 1])
    boxes = op("Add", distances, op.random.uniform(0, 600, (TOKEN_COUNT, 4)))
    to_corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    op("MatMul", boxes, to_corners, out="boxes")
    return op.build_model()


def build_rtdetr():
    """Boxes that are decoded inside the network, set its sampling grid and are then refined."""
    op = DetectorBuilder()
    features = op.add_stem()
    x = op("Add", op.add_tokens(features), op.random.normal(size=(TOKEN_COUNT, WIDTH)))
    x = op(
        "LayerNormalization", op.add_attention(x), np.ones(WIDTH), np.zeros(WIDTH), out="backbone"
    )
    deltas = op.add_linear(x, output_width=4)
    offsets = op.add_linear(x, output_width=2)
    op.scope = "float"
    proposals = op("Add", deltas, op.random.normal(size=(TOKEN_COUNT, 4)))
    queries = op.add_linear(op("Sigmoid", proposals), input_width=4)
    grid = op("Add", op("Mul", offsets, 0.1), op.random.uniform(-1, 1, (TOKEN_COUNT, 2)))
    sampled = op.add_tokens(op("GridSample", features, op("Unsqueeze", grid, [2])))
    x = op("Add", queries, sampled)
    op.scope = "half"
    x = op("Relu", op.add_linear(x), out="neck")
    deltas = op.add_linear(x, output_width=4)
    logits = op.add_linear(x, output_width=2)
    op.scope = "float"
    op("Mul", op("Sigmoid", op("Add", proposals, deltas)), 640.0, out="boxes")
    op("Transpose", op("Sigmoid", logits), perm=[0, 2, 1], out="scores")
    return op.build_model()


def run_graph(model, inputs=None):
    return CpuEngine(model.SerializeToString(), 1, optimise=False)(inputs or {"image": IMAGES})


@pytest.mark.parametrize(("build", "cast_count"), [(build_yolo11, 3), (build_rtdetr, 7)])
def test_fp16_covers_the_network_and_leaves_box_decoding_in_fp32(build, cast_count):
    model = build()
    half = to_half(model)
    types = get_output_types(half)
    for node in model.graph.node:
        if node.op_type != "Shape":
            assert types[node.name] == (HALF if node.name.startswith("half") else FLOAT), node.name
    assert sum(node.op_type == "Cast" for node in half.graph.node) == cast_count
    expected = run_graph(model)
    for converted in (half, to_half(model, simulate=True)):
        actual = run_graph(converted)
        assert 0 < np.abs(actual["scores"] - expected["scores"]).max() < 5e-3
        assert np.abs(actual["boxes"] - expected["boxes"]).max() < 1


@pytest.mark.parametrize("build", [build_yolo11, build_rtdetr])
def test_fp16_graphs_and_their_stages_run_and_build(build):
    model = build()
    half = to_half(model)
    stages = assign_stages(model, {"backbone": ["backbone"], "neck": ["neck"]})
    subgraphs = partition_graph(half, stages, len(IMAGES), on_gpu=True)
    assert list(subgraphs) == ["backbone", "neck", "head"]
    tensors = {"image": IMAGES}
    for subgraph in subgraphs.values():
        tensors |= run_graph(subgraph, tensors)
    np.testing.assert_allclose(tensors["boxes"], run_graph(half)["boxes"], atol=1)
    trt = pytest.importorskip("tensorrt_rtx")
    bundle = assemble(
        {"detector": half}, pipeline="usd", labels=("a", "b"), preprocessing=Preprocessing(32, 32)
    )
    graph = bundle.manifest.graphs["detector"]
    assert build_engine(trt, bundle.graph("detector"), graph, ShapeProfile((1, 2, 2), 1), None)


def test_overflow_in_attention_logits_is_rejected():
    check_overflow(build_yolo11(), "detector", [IMAGES])
    with pytest.raises(MaskrtError, match=r"half/MatMul_\d+ in the detector .* 'logits'"):
        check_overflow(build_yolo11(gain=1e3), "detector", [IMAGES])


def test_overflow_in_an_fp32_input_of_a_layer_is_rejected():
    op = DetectorBuilder()
    x = op("Exp", op("Add", op("Sigmoid", op.add_tokens(op.add_stem())), 12.0), out="large")
    op("MatMul", x, np.full((WIDTH, 4), 1e-4), out="boxes")
    op("Transpose", op("MatMul", x, np.full((WIDTH, 2), 1e-4)), perm=[0, 2, 1], out="scores")
    with pytest.raises(MaskrtError, match="'large'"):
        check_overflow(op.build_model(), "detector", [IMAGES])


@pytest.mark.parametrize("options", [{"mask": -3e38}, {"gain": 1e-9}])
def test_a_constant_outside_the_fp16_range_keeps_its_node_in_fp32(options):
    model = build_yolo11(**options)
    check_overflow(model, "detector", [IMAGES])
    constants = [onnx.numpy_helper.to_array(c) for c in to_half(model).graph.initializer]
    assert any(np.float32(*options.values()) in c for c in constants if c.dtype == np.float32)


def test_int8_quantizes_neither_the_dfl_convolution_nor_the_predicting_ones():
    model = build_yolo11()
    convolutions = {node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    assert convolutions - set(int8.find_quantizable_layers(model)) == {
        "bins",
        "class_logits",
        "dfl",
    }


@pytest.mark.parametrize("quantize", [int8.quantize_for_cpu, int8.quantize_for_tensorrt])
def test_int8_quantizes_the_weight_matrices_of_a_transformer(quantize):
    op = DetectorBuilder()
    pixels = op("Sub", op("Cast", "image", to=FLOAT), 128.0)
    tokens = op.add_tokens(op.add_convolution(pixels, 3, WIDTH, size=4))
    # The columns differ in magnitude, so scales along the wrong axis would round most to zero.
    gains = np.geomspace(1e-3, 1, 2 * WIDTH)
    wide = op("MatMul", tokens, op.random.normal(size=(WIDTH, 2 * WIDTH)) * gains, out="wide")
    hidden = op("Div", wide, gains)
    op("Identity", op.add_linear(hidden, 2 * WIDTH, 4), out="boxes")
    op("Transpose", op.add_linear(hidden, 2 * WIDTH, 2), perm=[0, 2, 1], out="scores")
    model = op.build_model()
    assert int8.find_quantizable_layers(model) == ["wide"]
    ranges = measure_ranges(model, int8.find_calibration_tensors(model), [IMAGES])
    expected, actual = (
        CpuEngine(graph.SerializeToString())({"image": IMAGES})["scores"]
        for graph in (model, quantize(model, {"wide"}, ranges))
    )
    assert 1e-4 < np.std(actual - expected) / np.std(expected) < 0.03
