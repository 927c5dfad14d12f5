"""Detectors that output their own masks, against dense resampling with SciPy."""

import numpy as np
import onnx
import pytest
from scipy import ndimage

from maskrt import MaskrtError
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.runtime.loading import check_gpu_model
from maskrt.runtime.model import Model
from maskrt.runtime.settings import ENGINES, Settings
from support.fake_gpu import provide_engine
from support.segmenter import CANDIDATE_COUNT, HEIGHT, WIDTH, make_image, make_segmenter

IMAGES = [make_image(*size) for size in [(333, 217), (90, 301), (40, 13), (1, 1)]]


def assert_masks_match_dense_resampling(bundle, image, instances):
    arrays, _, (placement,) = Model(bundle, "cpu").pipeline.detect([image])
    if "prototypes" in arrays:
        maps = np.einsum("ma,mhw->ahw", arrays["coefficients"][0], arrays["prototypes"][0])
    else:
        maps = arrays["mask_logits"][0]
    y, x = np.indices(image.shape[:2]) + 0.5
    rows = (placement.top + y * placement.height / image.shape[0]) / 2 - 0.5
    columns = (placement.left + x * placement.width / image.shape[1]) / 2 - 0.5
    assert len(instances) > 4
    for score, window, mask in zip(
        instances.scores, instances.masks.windows, instances.masks.dense(), strict=True
    ):
        candidate = np.abs(arrays["scores"][0, 0] - score).argmin()
        logits = ndimage.map_coordinates(maps[candidate], [rows, columns], order=1, mode="nearest")
        is_inside = (x > window[0]) & (x < window[2]) & (y > window[1]) & (y < window[3])
        is_clear = np.abs(logits) > 2e-3  # a GPU's convolution has 10 bits of mantissa
        np.testing.assert_array_equal(mask[is_clear], (is_inside & (logits > 0))[is_clear])
    assert np.abs(instances.masks.windows - instances.boxes).max() <= 1


@pytest.mark.parametrize(
    ("kind", "preprocessing"),
    [
        ("prototypes", {"letterbox": True, "pad_value": 114}),
        ("prototypes", {"letterbox": True, "anchor": "top_left"}),
        ("mask_logits", {}),
    ],
)
def test_masks_match_dense_resampling(device, monkeypatch, kind, preprocessing):
    monkeypatch.setattr("maskrt.kernels.cuda.batch.INITIAL_WORD_COUNT", 8)
    engine = provide_engine("onnxruntime", device, monkeypatch) if device.name == "cuda" else None
    bundle = make_segmenter(kind, **preprocessing)
    model = Model(bundle, device.name, Settings(iou=1, batch_size=3, engine=engine))
    assert model.gives_masks and bundle.manifest.format_version == 2
    for image, instances in zip(IMAGES, model(IMAGES), strict=True):
        assert_masks_match_dense_resampling(bundle, image, instances)


@pytest.mark.parametrize("engine", ENGINES)
def test_segmenter_frame_is_captured(gpu, monkeypatch, engine):
    bundle = make_segmenter("prototypes")
    model = Model(bundle, "cuda", Settings(engine=provide_engine(engine, gpu, monkeypatch)))
    assert model.pipeline.runner.is_captured
    # NMS removes overlapping boxes at a low `iou`, and none at 1.
    assert len(model(IMAGES[2], iou=0.1)) < len(model(IMAGES[2])) <= CANDIDATE_COUNT
    instances = model(IMAGES[2], iou=1)
    assert len(instances) == CANDIDATE_COUNT
    assert_masks_match_dense_resampling(bundle, IMAGES[2], instances)


@pytest.mark.parametrize("anchor", ["centre", "top_left"])
def test_stride_removes_padding_whatever_else_is_in_the_batch(anchor):
    bundle = make_segmenter("prototypes", letterbox=True, anchor=anchor, stride=32)
    model = Model(bundle, "cpu", Settings(iou=1, batch_size=8))
    sizes = [model.pipeline.prepare([image]).shape[2:] for image in IMAGES]
    assert sizes == [(160, 96), (32, 96), (160, 64), (96, 96)]
    expected = [model(image) for image in IMAGES]
    for image, instances in zip(IMAGES, expected, strict=True):
        assert_masks_match_dense_resampling(bundle, image, instances)
    assert [item.records() for item in model(IMAGES * 2)] == [
        item.records() for item in expected
    ] * 2


@pytest.mark.parametrize("engine", ENGINES)
def test_gpu_runs_a_stride_bundle_at_its_full_size(gpu, monkeypatch, engine):
    settings = Settings(iou=1, engine=provide_engine(engine, gpu, monkeypatch))
    bundle = make_segmenter("prototypes", letterbox=True, stride=32)
    model = Model(bundle, "cuda", settings)
    assert check_gpu_model(model, bundle, IMAGES[1:3]).status == "passed"
    assert model.pipeline.runner.is_captured and model.manifest == bundle.manifest
    static_bundle = make_segmenter("prototypes", letterbox=True)
    assert_masks_match_dense_resampling(static_bundle, IMAGES[2], model(IMAGES[2]))


@pytest.mark.parametrize(
    ("declared_size", "expected_size"),
    [(["height", "width"], (32, 96)), ([HEIGHT, WIDTH], (HEIGHT, WIDTH))],
)
def test_head_of_a_stride_bundle_samples_its_own_boxes(declared_size, expected_size):
    """The head fills a box if the input is bright at the box's centre."""
    op = Builder("head")
    centres = op("Sub", op("MatMul", "kept_boxes", np.tile(np.eye(2), (2, 1))), 1.0)
    pixels = op("Cast", "image", to=onnx.TensorProto.FLOAT)
    samples = op("GridSample", pixels, op("Unsqueeze", centres, [2]))
    op("Sub", op("ReduceMean", samples, [1], keepdims=0), 100.0, out="kept_coefficients")
    inputs = [
        make_value_info("image", np.uint8, ["batch", 3, *declared_size]),
        make_value_info("kept_boxes", np.float32, ["batch", "kept", 4]),
    ]
    outputs = [make_value_info("kept_coefficients", np.float32, ["batch", "kept", 1])]
    source = make_segmenter("prototypes", letterbox=True, stride=32)
    graphs = {
        "detector": onnx.load_from_string(source.graph("detector")),
        "head": op.make_model("head", inputs, outputs),
    }
    fields = {"labels": ("thing",), "preprocessing": source.manifest.preprocessing}
    model = Model(assemble(graphs, np.ones((1, 2, 2)), pipeline="usd", **fields), "cpu")
    image = np.zeros((200, 800, 3), np.uint8)
    image[:, :400] = 200
    instances = model(image, iou=1)
    x, y = (instances.boxes[:, :2] + instances.boxes[:, 2:]).T / 2
    is_bright, is_clear = x < 400, (abs(x - 400) > 9) & (abs(y - 100) < 91)
    assert model.pipeline.prepare([image]).shape[2:] == expected_size
    assert set(is_bright[is_clear]) == {False, True}
    np.testing.assert_array_equal((instances.masks.areas() > 0)[is_clear], is_bright[is_clear])


def test_coefficients_must_match_the_prototypes():
    with pytest.raises(MaskrtError, match=r"coefficients of shape \(1, 6, 24\)"):
        Model(make_segmenter("prototypes", coefficient_count=5), "cpu")(IMAGES[0])
