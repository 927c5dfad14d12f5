"""Loading an ONNX file directly, class names files, relabelling and `export --hf`."""

import json

import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.api import open_bundle
from maskrt.export.importers import onnx_detector
from maskrt.export.importers.class_names import read_class_names
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from support.generated_models import (
    BOXES,
    SIZE,
    convert_to_cxcywh,
    make_candidates,
    make_expected_masks,
    make_prototypes,
    write_constant_model,
)

IMAGE = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
METADATA = {"names": "{0: 'cat', 1: 'dog', 2: 'owl'}"}


def write_yolov8(path, has_masks=True, score_gain=1, **options):
    boxes, scores, coefficients = make_candidates()
    columns = [convert_to_cxcywh(boxes), scores * score_gain, coefficients][: 2 + has_masks]
    arrays = {"output0": np.hstack(columns).T} | (
        {"output1": make_prototypes()} if has_masks else {}
    )
    return write_constant_model(path, arrays, **{"metadata": METADATA} | options)


def test_segmenter_is_imported_once(tmp_path, monkeypatch):
    path = write_yolov8(tmp_path / "my model.ONNX")
    instances = maskrt.load(path, "cpu")(IMAGE)
    assert instances.labels == ["owl", "cat"]
    np.testing.assert_array_equal(instances.masks.dense(), make_expected_masks())
    monkeypatch.delattr(onnx_detector, "import_detector")
    assert open_bundle(str(path)).manifest.is_segmenter


def test_detector_gets_the_portable_head(tmp_path):
    instances = maskrt.load(write_yolov8(tmp_path / "net.onnx", has_masks=False), "cpu")(IMAGE)
    np.testing.assert_allclose(instances.boxes, BOXES, atol=1e-3)
    assert len(instances.masks) == 2


def test_new_external_weights_are_imported_again(tmp_path):
    graph_bytes, best_scores = set(), []
    for score_gain in 1, 0.5:
        path = write_yolov8(tmp_path / "net.onnx", score_gain=score_gain)
        (tmp_path / "net.data").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.data")
        graph_bytes.add(path.read_bytes())
        best_scores.append(maskrt.load(path, "cpu")(IMAGE).scores[0])
    assert len(graph_bytes) == 1 and best_scores == pytest.approx([0.95, 0.475])


def test_dynamic_size_comes_from_the_metadata_or_needs_export(tmp_path):
    path = write_yolov8(tmp_path / "net.onnx", size=("h", "w"))
    with pytest.raises(MaskrtError, match=r"--size\. Such options belong to `maskrt export --onnx"):
        open_bundle(path)
    write_yolov8(path, size=("h", "w"), metadata={"imgsz": "[96, 128]"})
    preprocessing = open_bundle(path).manifest.preprocessing
    assert (preprocessing.height, preprocessing.width) == SIZE


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"<html>", "as ONNX"), (b"", "no graph")]
)
def test_unreadable_onnx_file(content, message, tmp_path):
    if content is not None:
        (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(MaskrtError, match=message):
        open_bundle(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("data.yaml", "\ufeffpath: x\r\nnames:\r\n  1: no\r\n  0: '007'\r\n"),
        ("data.YML", "nc: 2\nnames: [007, no]  # two\n"),
        ("config.json", '\ufeff{"id2label": {"1": "no", "0": "007"}, "d_model": 256}'),
        ("names.json", '["007", "no"]'),
    ],
)
def test_class_names_files(file_name, text, tmp_path):
    (tmp_path / file_name).write_bytes(text.encode())
    assert read_class_names(tmp_path / file_name, 2) == ("007", "no")


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("data.yaml", "names: {1: a, 2: b}", "no name for class 0"),
        ("data.yaml", "nc: 2", "has 0 names"),
        ("config.json", '{"d_model": 256}', "with `id2label`"),
    ],
)
def test_invalid_class_names_files(file_name, text, message, tmp_path):
    (tmp_path / file_name).write_text(text)
    with pytest.raises(MaskrtError, match=message):
        read_class_names(tmp_path / file_name, 2)


def test_relabelling_keeps_the_graphs_and_the_precision(run_cli, tmp_path):
    path = write_yolov8(tmp_path / "net.onnx")
    assert "has its own masks" in run_cli(
        "export", path, "--head=none", "-o", tmp_path / "a", status=2
    )
    run_cli("export", path, "--precision=fp16", "-o", tmp_path / "a")
    (tmp_path / "data.yaml").write_text("names: [x, y, z]")
    run_cli("export", tmp_path / "a", "--names", tmp_path / "data.yaml", "-o", tmp_path / "b")
    old, new = Bundle.read(tmp_path / "a"), Bundle.read(tmp_path / "b")
    assert (new.manifest.labels, new.manifest.precision) == (("x", "y", "z"), "fp16")
    assert new.files == old.files


@pytest.mark.slow
def test_hugging_face_model_keeps_its_preprocessing_and_labels(run_cli, tmp_path):
    torch = pytest.importorskip("torch")
    from support.detectors import Detr

    torch.manual_seed(0)
    detector = Detr().net.eval()
    detector.config.id2label = {0: "disc", 1: "wedge"}
    detector.save_pretrained(tmp_path / "model")
    processor = {
        "image_processor_type": "DetrImageProcessor",
        "size": {"height": SIZE[0], "width": SIZE[1]},
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.2, 0.3, 0.4],
    }
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    run_cli("export", "--hf", tmp_path / "model", "--head=none", "-o", tmp_path / "bundle")
    model = Model(Bundle.read(tmp_path / "bundle"), "cpu")
    pixels = (IMAGE / 255 - processor["image_mean"]) / processor["image_std"]
    with torch.no_grad():
        logits = detector(torch.tensor(pixels).float().permute(2, 0, 1)[None]).logits
    scores = model.pipeline.infer([IMAGE])["scores"].transpose(0, 2, 1)
    np.testing.assert_allclose(scores, logits.softmax(2)[..., :-1], atol=1e-4)
    assert model.labels == ("disc", "wedge") and model.manifest.conf > 0.5
    output = run_cli("export", "--hf", tmp_path, "-o", tmp_path / "other", status=1)
    assert "as a Transformers object detector" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("best.pt", "format=onnx"),
        ("bundle/detector.onnx", "pass the bundle's directory"),
    ],
)
def test_error_for_another_kind_of_file_names_the_next_step(name, message, tmp_path):
    onnx_detector.import_detector(write_yolov8(tmp_path / "a.onnx")).write(tmp_path / "bundle")
    (tmp_path / name).touch()
    with pytest.raises(MaskrtError, match=message):
        open_bundle(tmp_path / name)
