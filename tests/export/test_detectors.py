"""Imports ONNX and Darknet detectors, then fits heads, segments and builds engines."""

import json

import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.layout_matching import match_layout
from maskrt.export.importers.onnx_detector import import_detector
from maskrt.export.importers.output_layouts import Network
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.building import ShapeProfile, build_engine
from maskrt.runtime.model import Model
from support.darknet import write_darknet
from support.discs import write_dataset
from support.shared import get_shared_path

torch = pytest.importorskip("torch")
from support.detectors import SIZE, write_detector

IMAGES = list(np.random.default_rng(0).integers(0, 256, (2, *SIZE, 3), np.uint8))
NAMES = "disc", "wedge"


@pytest.fixture(scope="module")
def disc_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("discs")
    write_dataset(directory, 4)
    return directory


def run_detector(bundle):
    tensors = Model(bundle, "cpu").pipeline.infer(IMAGES)
    return tensors["boxes"], tensors["scores"].transpose(0, 2, 1)


def assert_matches_reference(bundle, net):
    with torch.no_grad():
        expected_outputs = net.compute_expected(
            torch.tensor(np.array(IMAGES)).permute(0, 3, 1, 2) / 255
        )
    for actual, expected, tolerance in zip(
        run_detector(bundle), expected_outputs, (5e-3, 1e-4), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def fit_segment_and_build(run, disc_dataset, directory):
    """Return the fitted bundle."""
    options = "--views", 1, "--epochs", 1, "--dictionary", "dct", "--atoms", 9
    data = "--images", disc_dataset, "--annotations", disc_dataset / "set.json"
    run("fit", directory / "portable", *data, *options, "-o", directory / "fitted")
    run(
        "segment",
        disc_dataset / "0.png",
        "-m",
        directory / "fitted",
        "--conf",
        0,
        "-o",
        directory / "out",
    )
    instances = json.loads((directory / "out/results.jsonl").read_text())["instances"]
    assert instances and all(instance["mask"]["size"] == [90, 120] for instance in instances)
    bundle = Bundle.read(directory / "fitted")
    trt = pytest.importorskip("tensorrt_rtx")
    for role, graph in bundle.manifest.graphs.items():
        assert (
            len(build_engine(trt, bundle.graph(role), graph, ShapeProfile((1, 1, 1), 10), None))
            > 1000
        )
    return bundle


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "yolo26", "detr", "fcos"])
def test_each_layout_is_detected_and_fitting_preserves_its_boxes(
    layout, run_cli, disc_dataset, tmp_path
):
    net = write_detector(tmp_path / "net.onnx", layout, names=NAMES)
    output = run_cli("export", "--onnx", tmp_path / "net.onnx", "-o", tmp_path / "portable")
    assert f"--layout {layout} " in output and "Stride 4: --tap" in output
    model = maskrt.load(tmp_path / "portable", conf=0)
    assert model.labels == NAMES and model(IMAGES[0]).masks.areas().max() > 0
    assert model.manifest.nms == (layout not in ("yolo26", "detr"))
    assert_matches_reference(fit_segment_and_build(run_cli, disc_dataset, tmp_path), net)


@pytest.mark.slow
def test_fitting_preserves_yolov3_boxes(run_cli, disc_dataset, tmp_path):
    # The published layers, with one eighth of the filters.
    lines = (
        get_shared_path("darknet/yolov3.cfg")
        .read_text()
        .replace("filters=255", "filters=168")
        .split("\n")
    )
    cfg = "\n".join(f"filters={int(x[8:]) // 8}" if x.startswith("filters=") else x for x in lines)
    files = write_darknet(tmp_path, cfg.replace("classes=80", "classes=2"))
    run_cli(
        "export",
        *(f"--{k}={v}" for k, v in files.items()),
        "--size=128x96",
        "-o",
        tmp_path / "portable",
    )
    original_outputs = run_detector(Bundle.read(tmp_path / "portable"))
    for actual, expected in zip(
        run_detector(fit_segment_and_build(run_cli, disc_dataset, tmp_path)),
        original_outputs,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("layout", ["yolov5", "yolo26", "rtdetr"])
def test_opset_11_matches_reference(layout, tmp_path):
    net = write_detector(tmp_path / "net.onnx", layout, opset=11, names=NAMES)
    assert_matches_reference(import_detector(tmp_path / "net.onnx"), net)


def test_taps_default_to_backbone_and_neck_and_can_be_overridden(tmp_path):
    write_detector(path := tmp_path / "net.onnx", "yolov8")
    taps = import_detector(path).manifest.taps
    assert [(tap.stride, tap.channels) for tap in taps] == [(4, 12), (8, 16), (8, 20), (16, 24)]
    name = taps[2].source.removeprefix("net/")
    manifest = import_detector(path, taps=[name], neck_ends=[name]).manifest
    assert [(tap.stride, tap.height, tap.width) for tap in manifest.taps] == [(8, 12, 16)]
    assert manifest.stage_ends["neck"] == (taps[2].source,)
    with pytest.raises(MaskrtError, match="a tap is a"):
        import_detector(path, taps=[onnx.load(path).graph.output[0].name])
    with pytest.raises(MaskrtError, match="no tensor named nope"):
        import_detector(path, taps=["nope"])


def test_options_that_cannot_be_inferred_are_required(tmp_path):
    net = write_detector(path := tmp_path / "net.onnx", "xyxy")
    with pytest.raises(MaskrtError, match="pass --mean"):
        import_detector(path)
    assert_matches_reference(import_detector(path, std=(1, 1, 1)), net)
    with pytest.raises(MaskrtError, match="128x96 only"):
        import_detector(path, size=(64, 64))
    write_detector(path, "yolo26")
    with pytest.raises(MaskrtError, match="pass --names"):
        import_detector(path)
    write_detector(path, "yolov8", names="abc")
    with pytest.raises(MaskrtError, match="names 3 classes, but read as yolov8 it has 2"):
        import_detector(path)


def test_graph_with_nms_is_rejected_unless_truncated(tmp_path):
    net = write_detector(path := tmp_path / "net.onnx", "xyxy")
    model = onnx.load(path)
    op = Builder("after")
    boxes, scores = (output.name for output in model.graph.output)
    op("NonMaxSuppression", boxes, op("Transpose", scores, perm=[0, 2, 1]), [5], out="picked")
    model.graph.node.extend(op.nodes)
    model.graph.initializer.extend(op.constants)
    del model.graph.output[:]
    model.graph.output.append(make_value_info("picked", np.int64, ["k", 3]))
    onnx.save(model, path)
    with pytest.raises(MaskrtError, match="without NMS"):
        import_detector(path)
    bundle = import_detector(path, tensors=[boxes, scores], std=(1, 1, 1))
    assert_matches_reference(bundle, net)
    assert b"NonMaxSuppression" not in bundle.graph("detector")


def make_outputs(**arrays):
    return {name: array[None].astype(np.float32) for name, array in arrays.items()}


def test_ambiguous_outputs_report_all_matching_layouts():
    rng = np.random.default_rng(0)
    # With one anchor per cell, the fifth column may be objectness or the first class.
    rows = make_outputs(out=rng.random((240, 7)) * [128, 96, 30, 30, 1, 1, 1])
    with pytest.raises(MaskrtError, match="--layout yolov5 --tensor out; or --layout yolov8"):
        match_layout(rows, Network(SIZE), None, ordered=False)
    assert match_layout(rows, Network(SIZE), "yolov8", ordered=False).name == "yolov8"
    # With one class, the logits and the centreness have the same shape.
    arrays = rng.random((256 + 1, 4)), rng.normal(size=(257, 1)), rng.normal(size=(257, 1))
    with pytest.raises(MaskrtError, match="--tensor a --tensor b --tensor c; or"):
        match_layout(
            make_outputs(**dict(zip("abc", arrays, strict=True))),
            Network(SIZE),
            None,
            ordered=False,
        )
    named_outputs = make_outputs(
        **dict(zip(["bbox_regression", "bbox_ctrness", "cls_logits"], arrays, strict=True))
    )
    match = match_layout(named_outputs, Network(SIZE), None, ordered=False)
    assert [output.name for output in match.outputs][1:] == ["cls_logits", "bbox_ctrness"]


@pytest.mark.parametrize(
    ("shift", "layout"), [([0, 0, 9], "detr"), ([-5, -5, -5], "detr-sigmoid"), ([3, 3, 3], None)]
)
def test_detr_variants_are_distinguished_by_their_logits(shift, layout):
    rng = np.random.default_rng(0)
    results = make_outputs(boxes=rng.random((100, 4)), logits=rng.normal(shift, size=(100, 3)))
    if layout:
        assert match_layout(results, Network(SIZE), None, ordered=False).name == layout
    else:
        with pytest.raises(MaskrtError, match="several layouts"):
            match_layout(results, Network(SIZE), None, ordered=False)
