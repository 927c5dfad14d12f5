"""`bench` and `eval` on detectors that output masks themselves, or follow the aspect ratio."""

import json
from dataclasses import replace

import msgspec
import onnx
import pytest
from PIL import Image

import maskrt
from maskrt.benchmarks.staged import make_staged_model
from maskrt.runtime.model import Model
from support.discs import save_annotations
from support.segmenter import make_image, make_segmenter

FAST_OPTIONS = {"device": "cpu", "runs": 10, "warmup": 0, "cold_start": False, "threads": 1}
IMAGES = [make_image(120, 60), make_image(50, 150)]


def add_stage_ends(bundle):
    nodes = onnx.load_from_string(bundle.graph("detector")).graph.node
    outputs = {node.op_type: tuple(node.output) for node in nodes}
    stage_ends = {"pre": outputs["Div"], "backbone": outputs["AveragePool"], "neck": outputs["Sub"]}
    return replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, stage_ends=stage_ends))


@pytest.mark.parametrize("preprocessing", [{}, {"letterbox": True, "stride": 32}], ids=str)
@pytest.mark.parametrize("kind", ["prototypes", "mask_logits"])
def test_segmenter_is_timed_by_stage_and_scored(kind, preprocessing, tmp_path):
    bundle = add_stage_ends(make_segmenter(kind, **preprocessing))
    bundle.write(tmp_path / ".bundle")
    model = Model(bundle, "cpu")
    staged_model = make_staged_model(model, bundle).model
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        height, width = image.shape[:2]
        content["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": width, "height": height}
        )
        instances = model(image)
        assert staged_model([image])[0].records() == instances.records()
        content["annotations"] += [
            {"image_id": index, "category_id": 1, "segmentation": rle}
            for rle in instances[instances.masks.areas() > 0].masks.rle()
        ]
    annotations = save_annotations(tmp_path, content)
    run = maskrt.bench(tmp_path / ".bundle", tmp_path, annotations, **FAST_OPTIONS)
    assert min(run.stages_ms.values()) > 0 and run.ap_kind == "mask AP" and run.ap > 0.8


def test_class_filter_selects_the_ground_truth(run_cli, red_box_bundle, tmp_path):
    image = Image.new("RGB", (200, 100))
    image.paste("red", (40, 40, 60, 60))
    image.save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("1 .25 .5 .1 .2\n0 .75 .5 .1 .2")
    data = "-m", red_box_bundle, "--images", tmp_path, "--annotations", tmp_path
    for options, expected_ap in ((), 0.5), (("--classes", "wedge"), 1):
        run_cli("eval", *data, *options, "--json", tmp_path / "ap.json")
        metrics = json.loads((tmp_path / "ap.json").read_text())
        assert metrics["box"]["ap50"] == pytest.approx(expected_ap)
    run = maskrt.bench(red_box_bundle, classes=["wedge"], **FAST_OPTIONS | {"cold_start": True})
    assert run.workload.classes == (1,) and run.workload.conf == 0.25


def test_input_size_is_the_one_that_the_network_ran_at(tmp_path):
    bundle = make_segmenter("prototypes", letterbox=True, stride=32)
    bundle.write(tmp_path / "bundle")
    run = maskrt.bench(tmp_path / "bundle", frame_size=(20, 400), **FAST_OPTIONS)
    assert run.input_size == (32, bundle.manifest.preprocessing.width)
    assert bundle.manifest.preprocessing.height > 32
