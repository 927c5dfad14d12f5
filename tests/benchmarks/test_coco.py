import json

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from maskrt.core.files import compute_sha256
from maskrt.media.images import read_image
from support.discs import save_annotations
from support.networks import make_red_box_image
from support.shared import get_shared_path


@pytest.mark.slow
def test_the_preset_meets_its_accuracy_and_pycocotools_agrees(preset_evaluation):
    preset_metrics, records = preset_evaluation
    images = get_shared_path("data/coco/val")
    annotations = get_shared_path("data/coco/val.json")
    assert preset_metrics["box"]["ap"] >= 0.240 and preset_metrics["mask"]["ap"] >= 0.185

    ground_truth = COCO(annotations)
    category_ids = sorted(ground_truth.cats)
    results = {"bbox": [], "segm": []}
    for image in ground_truth.imgs.values():
        for record in records[compute_sha256(read_image(images / image["file_name"]).tobytes())]:
            left, top, right, bottom = record["box"]
            base = {
                "image_id": image["id"],
                "category_id": category_ids[record["class_id"]],
                "score": record["score"],
            }
            results["bbox"].append(base | {"bbox": [left, top, right - left, bottom - top]})
            results["segm"].append(base | {"segmentation": record["mask"]})
    for name, kind in (("box", "bbox"), ("mask", "segm")):
        reference = COCOeval(ground_truth, ground_truth.loadRes(results[kind]), kind)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert list(preset_metrics[name].values()) == pytest.approx(reference.stats[:6], abs=1e-6)


@pytest.fixture
def evaluate_annotations(run_cli, red_box_bundle, tmp_path):
    """Return a function that evaluates the red box bundle on one object and one blank image."""
    Image.fromarray(make_red_box_image(96, 128, (10, 20, 90, 90))).save(tmp_path / "a.png")
    Image.new("RGB", (128, 96)).save(tmp_path / "b.png")

    def evaluate_annotations(*annotations, report="ap.json", status=0):
        content = {
            "images": [
                {"id": name, "file_name": f"{name}.png", "width": 128, "height": 96}
                for name in "ab"
            ],
            "categories": [{"id": 0, "name": "triangle"}],
            "annotations": [
                {"id": 0, "category_id": 0, "bbox": [10, 20, 80, 70]} | annotation
                for annotation in annotations
            ],
        }
        data = (
            "--images",
            tmp_path,
            "--annotations",
            save_annotations(tmp_path, content),
            "--map",
            "triangle=wedge",
        )
        run_cli("eval", "-m", red_box_bundle, *data, "--json", tmp_path / report, status=status)
        return json.loads((tmp_path / report).read_text())

    return evaluate_annotations


WEDGE = {"image_id": "a", "segmentation": [[10, 20, 90, 90, 10, 90]]}


def test_ap_has_expected_values(evaluate_annotations):
    assert evaluate_annotations(WEDGE)["mask"]["ap"] == pytest.approx(1)
    assert (
        evaluate_annotations(WEDGE | {"segmentation": [[10, 20, 90, 90, 90, 20]]})["mask"]["ap"]
        == 0
    )
    half_recall = evaluate_annotations(WEDGE, {"image_id": "b"})
    assert [half_recall["box"]["ap"], half_recall["mask"]["ap"]] == pytest.approx([51 / 101] * 2)
    boxes_only = evaluate_annotations({"image_id": "a"})
    assert boxes_only["mask"] is None and boxes_only["box"]["ap"] == pytest.approx(1)


def test_yolo_labels_are_evaluated_like_coco_annotations(run_cli, red_box_bundle, tmp_path):
    Image.fromarray(make_red_box_image(100, 100, (10, 20, 90, 90))).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("1 0.1 0.2 0.9 0.9 0.1 0.9\n")
    data = "--images", tmp_path, "--annotations", tmp_path
    run_cli("eval", "-m", red_box_bundle, *data, "--json", tmp_path / "ap.json")
    metrics = json.loads((tmp_path / "ap.json").read_text())
    assert metrics["mask"]["ap50"] == pytest.approx(1) and metrics["settings"]["conf"] == 0.005


def test_report_does_not_overwrite_unrelated_file(evaluate_annotations):
    assert "annotations" in evaluate_annotations(WEDGE, report="set.json", status=1)
