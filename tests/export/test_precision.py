import numpy as np
import onnx
import pytest
from PIL import Image

import maskrt
from maskrt import Instances, MaskrtError
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.precision import int8, set_precision
from maskrt.export.precision.half import to_half
from maskrt.export.precision.ranges import measure_ranges
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.accuracy_check import compare_results
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import SEVEN_BIT_TAG, CpuEngine
from support.darknet import SMALL_CFG, write_darknet
from support.shared import get_shared_path

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def build_modified_detector(directory, modify, cfg=SMALL_CFG):
    """Build a small detector. `modify` edits its convolutions' weights and biases in place."""
    bundle = import_darknet(**write_darknet(directory, cfg))
    model = onnx.load_from_string(bundle.graph("detector"))
    constants = {constant.name: constant for constant in model.graph.initializer}
    names = [node.input[1:] for node in model.graph.node if node.op_type == "Conv"]
    arrays = [
        [onnx.numpy_helper.to_array(constants[name]).copy() for name in pair] for pair in names
    ]
    modify(arrays)
    for name, array in zip(
        np.ravel(names), (array for pair in arrays for array in pair), strict=True
    ):
        constants[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    fields = {
        name: getattr(bundle.manifest, name) for name in ("pipeline", "labels", "preprocessing")
    }
    return assemble({"detector": model}, **fields)


def make_rescaler(layer, factor, channels=slice(None)):
    """Scale a leaky layer up and the next one down, which leaves the FP32 outputs unchanged."""

    def modify(arrays):
        for array in arrays[layer]:
            array[channels] *= factor
        arrays[layer + 1][0][:, channels] /= factor

    return modify


@pytest.fixture
def calibration_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(12):
        Image.fromarray(read_image(sample_photos()[index % 4])[10 * index :, 15 * index :]).save(
            tmp_path / f"images/{index}.jpg"
        )
    return tmp_path / "images"


def test_fp16_converts_convolutions_and_leaves_decoding_in_fp32(tmp_path):
    bundle = set_precision(import_darknet(**write_darknet(tmp_path)), "fp16")
    model = onnx.shape_inference.infer_shapes(
        onnx.load_from_string(bundle.graph("detector", "gpu")), check_type=True, strict_mode=True
    )
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*model.graph.value_info, *model.graph.output)
    }
    assert {
        types[node.output[0]]
        for node in model.graph.node
        if node.op_type in ("Conv", "Div", "MaxPool")
    } == {HALF}
    assert {
        types[node.output[0]] for node in model.graph.node if node.name.startswith("decode")
    } == {FLOAT}
    image = {"image": np.random.default_rng(0).integers(0, 256, (2, 3, 64, 64), np.uint8)}
    fp32_scores, fp16_scores = (
        CpuEngine(bundle.graph("detector", form))(image)["scores"] for form in ("cpu", "gpu")
    )
    assert (
        0 < np.abs(fp32_scores - fp16_scores).max() < 5e-3
        and bundle.manifest.checks[0].status == "passed"
    )


def test_fp16_overflow_is_rejected_although_the_cpu_computes_in_fp32(tmp_path):
    bundle = build_modified_detector(tmp_path, make_rescaler(2, 2e5))
    model = onnx.load_from_string(bundle.graph("detector"))
    image = {"image": np.full((1, 3, 64, 64), 255, np.uint8)}
    assert not np.isfinite(
        CpuEngine(to_half(model, simulate=True).SerializeToString(), optimise=False)(image)[
            "scores"
        ]
    ).all()
    assert set_precision(bundle).manifest.checks[0].status == "passed"
    with pytest.raises(MaskrtError, match=r"layer3/Conv.* reaches .*65,504"):
        set_precision(bundle, "fp16")


def test_status_is_unverified_without_detections(tmp_path):
    bundle = build_modified_detector(tmp_path, lambda arrays: arrays[-1][1].fill(-20))
    assert [
        set_precision(bundle, precision).manifest.checks[0].status for precision in ("fp32", "fp16")
    ] == ["unverified"] * 2


def test_int8_keeps_sensitive_layer_in_float(tmp_path, calibration_directory):
    extra_layer = "[convolutional]\nfilters=16\nsize=3\npad=1\nactivation=leaky\n\n"
    cfg = SMALL_CFG.replace("[maxpool]", 3 * extra_layer + "[maxpool]")
    bundle = set_precision(
        build_modified_detector(tmp_path, make_rescaler(2, 500, slice(1)), cfg),
        "int8",
        calibration_directory,
    )
    assert "layer3" in {name.split("/")[0] for name in bundle.manifest.float_layers}
    assert len(bundle.manifest.float_layers) <= 3 and {
        check.status for check in bundle.manifest.checks
    } == {"passed"}


@pytest.mark.parametrize("max_weight", [64, 127])
def test_int8_sums_do_not_saturate(tmp_path, monkeypatch, max_weight):
    """Equal weights on a white image are the worst case. Released bundles have untagged 8 bits."""
    if max_weight == 127:
        monkeypatch.setattr(int8, "_MAX_CPU_WEIGHT", 127)
        monkeypatch.setattr(int8, "SEVEN_BIT_TAG", "")

    def fill_first_kernels(arrays):
        for kernel, _ in arrays[:2]:
            kernel.fill(1 / kernel[0].size)

    graph = build_modified_detector(tmp_path, fill_first_kernels).graph("detector")
    model, image = onnx.load_from_string(graph), np.full((1, 3, 64, 64), 255, np.uint8)
    ranges = measure_ranges(model, int8.find_calibration_tensors(model), [image])
    quantized = int8.quantize_for_cpu(model, int8.find_quantizable_layers(model), ranges)
    kernels = [c for c in quantized.graph.initializer if c.name.endswith("input1/integers")]
    assert max(np.abs(onnx.numpy_helper.to_array(c)).max() for c in kernels) == max_weight
    graph = quantized.SerializeToString()
    assert (SEVEN_BIT_TAG.encode() in graph) == (max_weight == 64)
    # Without optimization, Q/DQ pairs are computed in float.
    fused, exact = (CpuEngine(graph, optimise=flag)({"image": image}) for flag in (True, False))
    np.testing.assert_allclose(fused["scores"], exact["scores"], atol=3e-3)


@pytest.mark.parametrize("shape", [(5, 7, 3, 3), (4, 50, 1, 1), (3, 1, 5)])
def test_kernel_rounding_errors_cancel(shape):
    kernel = np.random.default_rng(0).normal(0, 20, shape)
    rounded = int8.round_kernel(kernel)
    errors = (rounded - kernel).reshape(*shape[:2], -1)
    assert (rounded % 1 == 0).all() and np.abs(errors).max() < 1
    assert np.abs(errors.sum(2)).max() < 1 and np.abs(errors.sum((1, 2))).max() <= 0.5
    np.testing.assert_array_equal(int8.round_kernel(rounded), rounded)


def test_int8_quantizes_every_output_of_a_split():
    op, rng = Builder(), np.random.default_rng(0)
    x = op("Mul", op("Cast", "image", to=FLOAT), 1 / 255)
    x = op("Conv", x, rng.normal(size=(8, 3, 1, 1)))
    op.nodes.append(onnx.helper.make_node("Split", [x], ["a", "b"], axis=1, num_outputs=2))
    x = op("Concat", "a", op("Conv", "b", rng.normal(size=(4, 4, 1, 1))), axis=1)
    x = op("Conv", x, rng.normal(size=(4, 8, 1, 1)))
    op("Conv", x, rng.normal(size=(2, 4, 1, 1)), out="scores")
    image = rng.integers(0, 256, (1, 3, 8, 8), np.uint8)
    inputs = [make_value_info("image", np.uint8, image.shape)]
    model = op.make_model("split", inputs, [make_value_info("scores", np.float32, [1, 2, 8, 8])])
    ranges = measure_ranges(model, int8.find_calibration_tensors(model), [image])
    quantized = int8.quantize_for_cpu(model, int8.find_quantizable_layers(model), ranges)
    expected, actual = (
        CpuEngine(graph.SerializeToString())({"image": image})["scores"]
        for graph in (model, quantized)
    )
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


def test_int8_requires_calibration_images(run_cli, tmp_path, calibration_directory):
    darknet_options = [f"--{name}={path}" for name, path in write_darknet(tmp_path).items()]
    arguments = "export", *darknet_options, "--precision", "int8", "-o", tmp_path / "b"
    assert "--calibration" in run_cli(*arguments, status=1)
    assert "at least 8 images" in run_cli(
        *arguments, "--calibration", calibration_directory / "0.jpg", status=1
    )
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_the_int8_preset_keeps_its_accuracy(run_cli, evaluate_on_coco, preset_metrics, tmp_path):
    output = run_cli(
        "export",
        "usd-yolov4-tiny",
        "--precision",
        "int8",
        "--calibration",
        get_shared_path("data/coco/train"),
        "-o",
        tmp_path / "b",
    )
    bundle = Bundle.read(tmp_path / "b")
    assert (
        output.count("passed") == len(bundle.manifest.checks) == 2
        and bundle.manifest.precision == "int8"
    )
    model = onnx.load_from_string(bundle.graph("detector", "gpu"))
    zero_points = [
        onnx.numpy_helper.to_array(constant)
        for constant in model.graph.initializer
        if constant.name.endswith("/zero")
    ]
    assert len(zero_points) > len(
        int8.find_quantizable_layers(onnx.load_from_string(bundle.graph("detector")))
    )
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)
    int8_ap = evaluate_on_coco(tmp_path / "b", tmp_path / "metrics.json")["mask"]["ap"]
    assert preset_metrics["mask"]["ap"] != int8_ap >= preset_metrics["mask"]["ap"] - 0.007
    run_cli("export", tmp_path / "b", "-o", tmp_path / "back")
    assert maskrt.load(tmp_path / "back").manifest.files.keys() == {
        "detector.onnx",
        "head.onnx",
        "dictionary.npy",
    }


@pytest.mark.parametrize(
    ("boxes", "scores", "status"),
    [
        ([[0, 0, 50, 50]], [0.88], "passed"),  # the missing box was just above the threshold
        ([], [], "failed"),
        ([[0, 0, 50, 40]], [0.9], "failed"),
        ([[0, 0, 50, 50]], [0.6], "failed"),
        ([[0, 0, 50, 50], [0, 60, 9, 90]], [0.9, 0.8], "failed"),
    ],
)
def test_accuracy_check_statuses(boxes, scores, status):
    def make_results(boxes, scores):
        return [Instances((99, 99), np.reshape(boxes, (-1, 4)), scores, [0] * len(scores), ("a",))]

    assert (
        compare_results(
            "",
            make_results([[0, 0, 50, 50], [60, 60, 90, 90]], [0.9, 0.26]),
            make_results(boxes, scores),
        ).status
        == status
    )


def test_different_last_instance_passes_at_max_instances():
    expected, actual = (
        [Instances((99, 99), [[0, 0, 9, 9], box], [0.95, 0.8], [0, 0], ("a",))]
        for box in ([20, 0, 29, 9], [40, 0, 49, 9])
    )
    assert (
        compare_results("", expected, actual, max_instances=2).status,
        compare_results("", expected, actual).status,
    ) == (
        "passed",
        "failed",
    )
