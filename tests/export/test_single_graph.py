import json
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser
from PIL import Image

import maskrt
from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_placement
from maskrt.core.manifest import Graph, Preprocessing
from maskrt.export.bundling.assembly import describe_tensors, replace_variants
from maskrt.export.deployment import validation
from maskrt.export.deployment.composition import add_model
from maskrt.export.deployment.deepstream import convert_layout
from maskrt.export.deployment.letterbox import add_image_bounds, add_padding_fill
from maskrt.export.deployment.nms import add_nms
from maskrt.export.deployment.single_graph import (
    GraphOptions,
    build_single_graph,
    validate_input_size,
)
from maskrt.export.graph.attach_head import detach_head
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.precision.half import to_half
from maskrt.export.presets.pretrained_heads import attach_pretrained_head
from maskrt.kernels import nms
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.building import ShapeProfile, build_engine
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.darknet import write_darknet
from support.deployment import (
    CLIENT_PATH,
    open_client,
    open_session,
    paste_mask,
)
from support.networks import (
    make_colour_mdnn,
    make_grid_detector,
    make_grid_image,
    make_red_box_image,
)
from support.segmenter import make_image, make_segmenter


def run_graph_nms(boxes, scores, conf, iou, limit):
    op = Builder("nms")
    bounds = op("Identity", [[[0.0, 0.0, 100.0, 100.0]]])
    kept = add_nms(op, "boxes", "scores", scores.shape[1:], bounds, conf, iou, limit)
    inputs = {"boxes": boxes, "scores": scores}
    model = op.make_model(
        "nms",
        [make_value_info(name, np.float32, array.shape) for name, array in inputs.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in kept],
    )
    return dict(zip(kept._fields, open_session(model).run(None, inputs), strict=True))


@settings(max_examples=25)
@given(
    st.integers(0, 1000),
    st.sampled_from([(1, 1), (1, 7), (3, 60), (2, 1500)]),
    st.sampled_from([0, 0.7, 1]),
    st.sampled_from([0, 0.3, 0.6, 1]),
    st.sampled_from([1, 12]),
)
def test_nms_matches_the_kernel(seed, score_shape, conf, iou, limit):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 70, (2, score_shape[1], 2))
    boxes = np.dstack([corners, corners + rng.uniform(5, 30, corners.shape)]).astype(np.float32)
    pair_count = 2 * np.prod(score_shape)
    scores = (rng.permutation(pair_count) / pair_count).reshape(2, *score_shape).astype(np.float32)
    actual = run_graph_nms(boxes, scores, conf, iou, limit)
    for name, expected in nms(boxes, scores, conf, iou, limit)._asdict().items():
        np.testing.assert_array_equal(actual[name], expected, name)


def test_nms_keeps_every_other_box_of_a_chain():
    lefts = np.arange(20) * 3.0
    boxes = np.float32([[[left, 0, left + 10, 10] for left in lefts]])
    kept = run_graph_nms(boxes, np.float32([[np.linspace(0.9, 0.5, 20)]]), 0.25, 0.5, 10)
    assert kept["indices"].tolist() == [list(range(0, 20, 2))]


def test_nms_drops_boxes_without_area_and_clips_the_others():
    invalid = [[5, 5, 5, 9], [9, 9, 5, 5], [np.nan, 0, 9, 9], [120, 0, 130, 9]]
    boxes = np.float32([[*invalid, [-np.inf, -np.inf, np.inf, np.inf], [-5, 90, 20, 110]]])
    kept = run_graph_nms(boxes, np.float32([[np.linspace(0.9, 0.5, 6)]]), 0.25, 0.5, 3)
    assert kept["counts"].tolist() == [2]
    assert kept["boxes"].tolist() == [[[0, 0, 100, 100], [0, 90, 20, 100], [0, 0, 0, 0]]]


def run_letterbox_nodes(batch, spec, pad_value):
    op = Builder("letterbox")
    bounds = add_image_bounds(op, "image", spec, pad_value)
    names = bounds, add_padding_fill(op, "image", bounds, spec)
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in names]
    model = op.make_model("letterbox", [make_value_info("image", np.uint8, batch.shape)], outputs)
    return open_session(model).run(None, {"image": batch})


@pytest.mark.parametrize("anchor", ["centre", "top_left"])
def test_the_graph_locates_and_refills_the_padding(anchor):
    spec = Preprocessing(24, 32, letterbox=True, pad_value=114, anchor=anchor)
    sizes = (24, 32), (23, 32), (9, 32), (1, 32), (24, 10), (24, 31)
    placements = [compute_placement(size, spec) for size in sizes]
    batch = np.zeros((len(sizes), 3, 24, 32), np.uint8)
    for image, (left, top, width, height) in zip(batch, placements, strict=True):
        image[:, top : top + height, left : left + width] = 1
    bounds, filled = run_letterbox_nodes(batch, spec, 0)
    assert bounds[:, 0].tolist() == [[x, y, x + w, y + h] for x, y, w, h in placements]
    np.testing.assert_array_equal(filled, np.where(batch, 1, 114))


@pytest.mark.parametrize("anchor", ["centre", "top_left"])
def test_a_background_of_the_pad_value_is_not_padding(anchor):
    spec = Preprocessing(24, 32, letterbox=True, pad_value=114, anchor=anchor)
    batch = np.full((2, 3, 24, 32), 114, np.uint8)
    batch[0, 1, 5:9, 7:12] = 0
    assert run_letterbox_nodes(batch, spec, 114)[0].tolist() == [[[0, 0, 32, 24]]] * 2


def replace_preprocessing(bundle, **fields):
    preprocessing = msgspec.structs.replace(bundle.manifest.preprocessing, **fields)
    manifest = msgspec.structs.replace(bundle.manifest, preprocessing=preprocessing)
    return Bundle(manifest, bundle.files)


def assert_matches(client, model, images):
    for image, actual, expected in zip(images, client.segment(images), model(images), strict=True):
        assert [instance.class_id for instance in actual] == expected.class_ids.tolist()
        for instance, other in zip(actual, expected, strict=True):
            assert instance.score == pytest.approx(other.scores[0], abs=0.01)
            np.testing.assert_allclose(instance.box, other.boxes[0], atol=0.01)
            first, second = paste_mask(instance, image.shape[:2]), other.masks.dense()[0]
            assert (first ^ second).sum() <= 0.03 * (first | second).sum() + 1


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_matches_the_bundle_on_batches(device):
    bundle = make_grid_detector()
    graph = build_single_graph(bundle, GraphOptions(max_instances=8, device=device))
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    client = open_client(graph)
    model = Model(bundle, "cpu", Settings(max_instances=8, threads=1))
    for counts in ([0], [3], [5, 0, 30]):
        images = [make_grid_image(count, 240, 320, seed=count) for count in counts]
        assert_matches(client, model, images)
        outputs = client.session.run(None, {"image": np.stack(list(map(client.resize, images)))})
        assert outputs[0].tolist() == [min(count, 8) for count in counts]
        for array, declared in zip(outputs[1:], client.session.get_outputs()[1:], strict=True):
            assert array.shape == (len(counts), *declared.shape[1:])
            assert not any(rows[count:].any() for rows, count in zip(array, counts, strict=True))
        assert 0 <= outputs[-1].min() <= outputs[-1].max() <= 1


@pytest.mark.parametrize(
    "rule", [{}, {"anchor": "top_left", "pad_value": 114}, {"rounding": "nearest"}], ids=str
)
def test_metadata_describes_the_letterbox(rule, red_box_bundle):
    bundle = replace_preprocessing(Bundle.read(red_box_bundle), letterbox=True, **rule)
    client = open_client(build_single_graph(bundle, GraphOptions(max_instances=2)))
    assert client.labels == ["decoy", "wedge"]
    images = [make_red_box_image(*size, (20, 30, 110, 90)) for size in ((101, 256), (300, 137))]
    assert_matches(client, Model(bundle, "cpu", Settings(threads=1)), images)


@pytest.mark.parametrize(("kind", "device"), [("prototypes", "auto"), ("mask_logits", "cuda")])
def test_matches_a_segmenter_whose_boxes_extend_into_the_padding(kind, device):
    bundle = make_segmenter(kind, letterbox=True)
    options = GraphOptions(max_instances=32, device=device)
    graph = build_single_graph(bundle, options)
    onnx.checker.check_model(graph, full_check=True)
    images = [make_image(90, 200), make_image(150, 130)]
    assert_matches(open_client(graph), Model(bundle, "cpu", Settings(threads=1)), images)


def test_the_head_sees_boxes_clipped_to_the_image():
    bundle = make_grid_detector(letterbox=True)
    client = open_client(build_single_graph(bundle, GraphOptions(max_instances=30)))
    image = make_grid_image(40, 210, 320)
    counts, boxes, *_ = client.session.run(None, {"image": client.resize(image)[None]})
    _, top, _, height = client.compute_placement(210, 320)
    y_values = boxes[0, : counts[0], 1::2]
    assert (y_values.min(), y_values.max()) == (top, top + height)


def test_size_gives_the_input_of_the_frames_aspect_ratio(run_cli, tmp_path):
    make_segmenter("prototypes", letterbox=True, stride=32).write(tmp_path / "bundle")
    model = maskrt.load(tmp_path / "bundle", "cpu", threads=1)
    image = make_image(60, 96)  # at scale 1, where OpenCV and maskrt cannot round differently
    height, width = model.pipeline.prepare([image]).shape[2:]
    assert height < model.manifest.preprocessing.height
    options = f"--size={width}x{height}", "--max-instances=32"
    run_cli("export", tmp_path / "bundle", "--single-graph", *options, "-o", tmp_path / "a.onnx")
    assert_matches(open_client(tmp_path / "a.onnx"), model, [image])


def test_a_bundle_without_a_head_has_no_masks_output():
    graph = build_single_graph(detach_head(make_grid_detector(), ()), GraphOptions(max_instances=1))
    assert [value.name for value in graph.graph.output] == [
        "counts",
        "boxes",
        "scores",
        "class_ids",
    ]


def test_size_must_be_a_multiple_of_the_stride():
    preprocessing = Preprocessing(40, 40, stride=8)
    validate_input_size(preprocessing, (24, 40))
    for size in (20, 40), (48, 40), (0, 8):
        with pytest.raises(MaskrtError, match="multiples of 8 up to 40x40"):
            validate_input_size(preprocessing, size)


def test_add_model_converts_the_opset_and_renames_inside_subgraphs():
    model = parser.parse_model("""
        <ir_version: 7, opset_import: ["": 11]> old (float[2] x) => (float[1, 2] y) {
            flag = Constant<value = bool {1}>()
            z = If(flag) <then_branch = a () => (float[2] p) { p = Neg(x) },
                          else_branch = b () => (float[2] q) { q = Abs(x) }>
            y = Unsqueeze<axes = [0]>(z)
        }""")
    op = Builder()
    name = add_model(op, model, "old", {"x": "input"}, 18)["y"]
    inputs = [make_value_info("input", np.float32, [2])]
    joined = op.make_model("joined", inputs, [make_value_info(name, np.float32, [1, 2])])
    assert open_session(joined).run(None, {"input": np.float32([1, 2])})[0].tolist() == [[-1, -2]]


def test_add_model_rejects_custom_operators():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>
        custom (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }""")
    with pytest.raises(MaskrtError, match=r"custom operator com\.microsoft\.Gelu"):
        add_model(Builder(), model, "detector", {"x": "x"}, 18)


def test_the_accuracy_check_rejects_wrong_masks(monkeypatch):
    def build_with_inverted_masks(*arguments):
        model = build_single_graph(*arguments)
        (node,) = (node for node in model.graph.node if node.op_type == "HardSigmoid")
        node.attribute[0].f *= -1
        return model

    arguments = make_grid_detector(), GraphOptions(0.9, max_instances=8), [make_grid_image(6)]
    validation.build_checked_graph(*arguments)
    monkeypatch.setattr(validation, "build_single_graph", build_with_inverted_masks)
    with pytest.raises(MaskrtError, match=r"The single graph in FP32: failed.*--mask-size"):
        validation.build_checked_graph(*arguments)


def test_export_writes_a_graph_that_the_example_runs(run_cli, red_box_bundle, tmp_path):
    path = tmp_path / "models/model.onnx"
    arguments = "export", red_box_bundle, "--single-graph", "--max-instances", 4, "-o", path
    run_cli(*arguments)
    written = path.read_bytes()
    assert "pass --overwrite" in run_cli(*arguments, "--conf", 0.05, status=1)
    assert path.read_bytes() == written
    run_cli(*arguments, "--conf", 0.05, "--mask-size", 40, "--overwrite")
    session = open_session(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["conf"]) == 0.05
    assert session.get_outputs()[-1].shape == ["batch", 4, 40, 40]
    Image.fromarray(make_red_box_image(96, 128, (8, 8, 48, 48))).save(tmp_path / "a.png")
    command = [sys.executable, CLIENT_PATH, path, tmp_path / "a.png"]
    output = subprocess.check_output(command, text=True)
    expected = maskrt.load(red_box_bundle, "cpu", conf=0.05)(tmp_path / "a.png").labels
    assert (
        [line.partition(":")[0] for line in output.splitlines()] == expected == ["wedge", "decoy"]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("mdnn-bundle --single-graph -o a.onnx", 1, "Use --triton DIR"),
        ("mdnn-bundle --deepstream a", 1, "Use --triton DIR"),
        ("usd --head none --deepstream a", 1, "--head portable"),
        ("8-bit --single-graph --device cpu -o a.onnx", 1, "quantise it again"),
        ("usd --single-graph", 2, "Missing option '-o'"),
        ("usd --single-graph --triton a", 2, "only one of"),
        ("usd --triton a -o b", 2, "omit -o"),
        ("usd -o a --conf 0.5", 2, "--conf applies only with"),
        ("usd --deepstream a --device cpu", 2, "does not apply"),
        ("usd --deepstream a --triton-backend tensorrt", 2, "only with --triton"),
        ("usd --single-graph -o a.onnx --max-instances 301", 1, "from 1 to 300, got 301"),
        ("usd --single-graph -o a.onnx --conf 25", 1, "conf must be"),
        ("usd --single-graph -o a.onnx --size 32", 1, "fixed at 40x40"),
        ("usd --single-graph -o usd --overwrite", 1, "is a directory"),
        ("usd --single-graph -o usd/detector.onnx --overwrite", 1, "is an input"),
        ("usd --triton usd/detector.onnx", 1, "not a writable directory"),
    ],
)
def test_invalid_arguments_write_nothing(
    arguments, status, message, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_grid_detector().write("usd")
    make_colour_mdnn().write("mdnn-bundle")
    replace_variants(make_grid_detector(), "int8", {}).write("8-bit")
    assert message in run_cli("export", *arguments.split(), status=status)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["8-bit", "mdnn-bundle", "usd"]
    Bundle.read("usd")


def build_with_rtx(model):
    trt = pytest.importorskip("tensorrt_rtx")
    graph = Graph("model.onnx", describe_tensors(model.graph.input), ())
    return build_engine(trt, model.SerializeToString(), graph, ShapeProfile((1, 1, 4), 1), None)


@pytest.mark.parametrize("kind", ["prototypes", "mask_logits"])
def test_tensorrt_rtx_builds_a_segmenter(kind):
    options = GraphOptions(max_instances=2, has_black_padding=kind == "prototypes")
    assert build_with_rtx(build_single_graph(make_segmenter(kind, letterbox=True), options))


@pytest.fixture(scope="module")
def darknet_bundle(tmp_path_factory):
    """A small convolutional detector with the portable head."""
    return attach_pretrained_head(import_darknet(**write_darknet(tmp_path_factory.mktemp("net"))))


@pytest.mark.parametrize(
    ("precision", "is_for_deepstream"), [("fp32", False), ("fp16", False), ("fp16", True)]
)
def test_tensorrt_rtx_builds_a_detector(precision, is_for_deepstream, darknet_bundle):
    bundle = darknet_bundle
    if precision == "fp16":
        detector = to_half(onnx.load_from_string(bundle.graph("detector")))
        bundle = replace_variants(bundle, "fp16", {"gpu": {"detector": detector}})
    options = GraphOptions(max_instances=2, device="cuda" if is_for_deepstream else "auto")
    model = build_single_graph(bundle, options)
    types = {constant.data_type for constant in model.graph.initializer}
    assert (onnx.TensorProto.FLOAT16 in types) == (precision == "fp16")
    if is_for_deepstream:
        model = convert_layout(model, len(bundle.manifest.labels))
    assert build_with_rtx(model)


def test_int8_selects_the_variant_for_the_device(run_cli, tmp_path):
    import_darknet(**write_darknet(tmp_path)).write(tmp_path / "fp32")
    (tmp_path / "images").mkdir()
    for index in range(8):
        pixels = read_image(sample_photos()[index % 4])[10 * index :: 3, 15 * index :: 3]
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.jpg")
    calibration = "--calibration", tmp_path / "images"
    run_cli("export", tmp_path / "fp32", "--precision=int8", *calibration, "-o", tmp_path / "int8")
    for device, source, is_unsigned in (
        ("cpu", [tmp_path / "int8"], True),  # the bundle keeps its precision
        ("cuda", [tmp_path / "fp32", "--precision=int8"], False),
    ):
        path = tmp_path / f"{device}.onnx"
        options = "--single-graph", "--max-instances=4", "--device", device, "-o", path
        assert "single graph in INT8" in run_cli("export", *source, *calibration, *options)
        types = {constant.data_type for constant in onnx.load(path).graph.initializer}
        assert onnx.TensorProto.INT8 in types
        assert (onnx.TensorProto.UINT8 in types) == is_unsigned
