"""`bench` and `eval` reject invalid annotations before they load a model."""

import pytest
from PIL import Image

from maskrt import api
from maskrt.benchmarks import harness
from support.discs import save_annotations, write_dataset
from support.stages import build_staged_detector


@pytest.fixture(autouse=True)
def forbid_loading(monkeypatch):
    for module in (api, harness):
        monkeypatch.setattr(module, "load_model", lambda *_: pytest.fail("a model was loaded"))


def corrupt_every_mask(content, directory):
    for annotation in content["annotations"]:
        annotation["segmentation"] = [[1, 2, 3]]


@pytest.mark.parametrize("command", ["bench", "eval"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content, _: content["categories"][0].update(name="cone"), "no label for 'cone'"),
        (lambda content, _: content["annotations"][-1].update(bbox=[1, 2]), "no bbox"),
        (lambda content, _: content["images"][-1].update(width=60), "resized"),
        (lambda _, directory: (directory / "2.png").write_text("text"), "cannot read"),
        (corrupt_every_mask, "every segmentation"),
    ],
)
def test_invalid_annotations_are_rejected(
    command, corrupt, message, run_cli, red_box_bundle, tmp_path
):
    content = write_dataset(tmp_path, 3)
    corrupt(content, tmp_path)
    data = "--images", tmp_path, "--annotations", save_annotations(tmp_path, content)
    assert message in run_cli(command, "-m", red_box_bundle, *data, "--map", "disc=decoy", status=1)


@pytest.mark.parametrize("command", ["bench", "eval"])
def test_mask_of_another_size_is_rejected(command, run_cli, red_box_bundle, tmp_path):
    for name, size in ("images", (20, 10)), ("masks", (10, 20)):
        (tmp_path / name).mkdir()
        Image.new("L", size).save(tmp_path / name / "a.png")
    data = "--images", tmp_path / "images", "--annotations", tmp_path / "masks"
    assert "its mask is 10x20" in run_cli(command, "-m", red_box_bundle, *data, status=1)


def test_bench_checks_the_labels_of_every_model_first(run_cli, red_box_bundle, tmp_path):
    write_dataset(tmp_path, 3)
    build_staged_detector(tmp_path).write(tmp_path / "other")
    data = "--images", tmp_path, "--annotations", tmp_path / "set.json"
    models = "-m", red_box_bundle, "-m", tmp_path / "other"
    assert "no label for 'decoy'" in run_cli(
        "bench", *models, *data, "--map", "disc=decoy", status=1
    )
