import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.core.files import compute_sha256
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.precision.half import to_half
from maskrt.export.presets.definitions import PRESET_DEFINITIONS
from maskrt.export.presets.detr import add_position_embedding
from maskrt.export.presets.head_paths import PRETRAINED_HEADS_DIRECTORY
from maskrt.export.presets.registry import DEFAULT_CONFS, get_preset_names, make_preset
from maskrt.export.presets.yolox import build_yolox_bundle
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from support.darknet import generate_weights
from support.graphs import get_output_types
from support.shared import get_shared_path

IMAGE_PATHS = {path.stem: path for path in sample_photos()}


@pytest.mark.parametrize("size", [[], ["--size", "512x352"]])
def test_exported_preset_segments_the_astronaut(run_cli, published_weights, tmp_path, size):
    run_cli("export", "usd-yolov4-tiny", *size, "-o", tmp_path / "bundle")
    instances = maskrt.load(tmp_path / "bundle")(IMAGE_PATHS["astronaut"])
    assert instances.labels[0] == "person"
    mask = instances.masks.dense()[0]
    assert mask[120, 225] and mask[300, 180]  # her face and her suit
    assert not mask[60, 60] and not mask[60, 340]  # the flag and the wall, inside her box


def test_yolox_nano_segments_the_astronaut_at_any_aspect_ratio(published_weights):
    model = maskrt.load("usd-yolox-nano", "cpu")
    assert model.settings.conf == DEFAULT_CONFS["usd-yolox-nano"] != 0.25
    ends = {
        stage: [name.rpartition("/")[2] for name in model.manifest.stage_ends[stage]]
        for stage in ("backbone", "neck")
    }
    assert ends == {"backbone": ["781", "841", "886"], "neck": ["956", "990", "1024"]}
    for padding in (0, 0), (0, 400), (400, 0):
        image = np.pad(read_image(IMAGE_PATHS["astronaut"]), [*((0, n) for n in padding), (0, 0)])
        instances = model(image)
        mask = instances.masks.dense()[0]
        assert instances.labels[0] == "person" and mask[120, 225] and mask[300, 180]
        assert not mask[60, 60] and not mask[60, 340]


def test_yolox_nano_accepts_another_size_and_rejects_other_weights(tmp_path):
    path = get_shared_path("weights/yolox_nano.onnx")
    model = Model(build_yolox_bundle(path, (320, 512)), "cpu")
    assert model.manifest.preprocessing.width == 512
    assert model(IMAGE_PATHS["astronaut"]).labels[0] == "person"
    network = onnx.load(path)
    kernel = next(c for c in network.graph.initializer if list(c.dims) == [256, 512, 1, 1])
    kernel.raw_data = bytes(len(kernel.raw_data))
    onnx.save(network, tmp_path / "other.onnx")
    with pytest.raises(MaskrtError, match="does not detect the person"):
        build_yolox_bundle(tmp_path / "other.onnx", None)


def test_corrupt_cache_is_rebuilt(published_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path))  # other workers read the session's presets
    expected = maskrt.load("usd-yolov4-tiny")(IMAGE_PATHS["chelsea"]).records()
    (head,) = tmp_path.glob("presets/usd-yolov4-tiny-*/head.onnx")
    head.write_bytes(b"")
    assert maskrt.load("usd-yolov4-tiny")(IMAGE_PATHS["chelsea"]).records() == expected
    assert head.stat().st_size > 0


def test_cached_preset_loads_without_importing_onnx(published_weights):
    maskrt.load("usd-yolov4-tiny", "cpu")
    code = "import sys, maskrt; maskrt.load('usd-yolov4-tiny', 'cpu'); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_preset_loads_although_its_cache_cannot_be_written(
    published_weights, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()  # unlike a mode bit, this also applies to root
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path / "file/cache"))
    assert maskrt.load("usd-yolov4-tiny", "cpu")(IMAGE_PATHS["astronaut"]).labels[0] == "person"


def test_pretrained_heads_do_not_exceed_25_mb():
    assert 0 < sum(path.stat().st_size for path in PRETRAINED_HEADS_DIRECTORY.glob("*/*")) <= 25e6


@pytest.mark.slow
def test_detr_segments_the_astronaut_and_builds(run_cli, tmp_path):
    run_cli("export", "usd-detr", "--size", "416x352", "-o", tmp_path / "bundle")
    instances = maskrt.load(tmp_path / "bundle")(IMAGE_PATHS["astronaut"])
    mask = instances.masks.dense()[0]
    assert instances.labels[0] == "person" and mask[120, 225] and mask[300, 180]
    assert not mask[60, 60] and not mask[60, 340]
    pytest.importorskip("tensorrt_rtx")
    run_cli("build", tmp_path / "bundle", "--rtx")
    assert max(path.stat().st_size for path in (tmp_path / "bundle").glob("engines/*.engine")) > 1e8


@pytest.mark.slow
def test_detr_in_fp16_converts_its_transformer_with_few_casts():
    model = to_half(onnx.load_from_string(make_preset("usd-detr").graph("detector")))
    types = get_output_types(model)
    nodes = model.graph.node
    products = [types[node.name] for node in nodes if node.op_type in ("Gemm", "MatMul")]
    assert products.count(onnx.TensorProto.FLOAT16) >= 0.8 * len(products) > 100
    assert {types[node.name] for node in nodes if node.name.startswith("decode/")} == {
        onnx.TensorProto.FLOAT
    }
    # One for each input and output, and one each for the position embedding and the image's size.
    assert sum(node.op_type == "Cast" for node in nodes) == 3 + len(model.graph.output)


@pytest.mark.parametrize(("rows", "columns"), [(1, 5), (5, 3), (5, 5)])
def test_detr_position_embedding_follows_the_input_size(rows, columns):
    op = Builder()
    output = make_value_info(add_position_embedding(op, 5), np.float32, ["cells", 256])
    image = make_value_info("image", np.uint8, [1, 3, "height", "width"])
    engine = CpuEngine(op.make_model("positions", [image], [output]).SerializeToString())
    actual = engine({"image": np.zeros((1, 3, 32 * rows, 32 * columns), np.uint8)})[output.name]
    expected = [
        [
            function(2 * np.pi * position / 10000 ** (pair / 64))
            for position in ((row + 1) / rows, (column + 1) / columns)
            for pair in range(64)
            for function in (np.sin, np.cos)
        ]
        for row, column in np.ndindex(rows, columns)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_yolov4_preset_runs_with_seeded_weights(run_cli, tmp_path, monkeypatch):
    cfg = shutil.copy(get_shared_path("darknet/yolov4.cfg"), tmp_path)
    shutil.copy(get_shared_path("weights/coco.names"), tmp_path)
    (tmp_path / "yolov4.weights").write_bytes(weights := generate_weights(Path(cfg).read_text()))
    monkeypatch.setenv("MASKRT_WEIGHTS", str(tmp_path))
    arguments = "export", "usd-yolov4", "--size", 128, "-o", tmp_path / "bundle"
    assert "is not the published file" in run_cli(*arguments, status=1)
    definition = PRESET_DEFINITIONS["usd-yolov4"]
    seeded_file = replace(definition.weights, sha256=compute_sha256(weights))
    monkeypatch.setitem(PRESET_DEFINITIONS, "usd-yolov4", replace(definition, weights=seeded_file))
    run_cli(*arguments)
    model = maskrt.load(tmp_path / "bundle", max_instances=5)
    instances = model(IMAGE_PATHS["coffee"])
    assert len(model.labels) == 80 and len(instances) == 5 and instances.masks.areas().max() > 0
    assert "portable" in model.manifest.origins[-1].source


def test_every_preset_has_a_definition():
    assert sorted(PRESET_DEFINITIONS) == get_preset_names()
