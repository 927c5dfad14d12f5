import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import maskrt
from support.outputs import (
    count_lines,
    read_output_files,
    read_result_lines,
    start_segment_process,
    write_image,
)
from support.rtsp import wait_until


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_writes_a_line_and_an_overlay(run_segment, red_box_bundle, tmp_path):
    source = write_image(tmp_path / "in" / "猫 é.PNG")
    run_segment(source.parent, source)
    (line,) = read_result_lines(tmp_path / "out")
    (instance,) = line.pop("instances")
    assert line.pop("fingerprint")
    assert line == {
        "source": str(source),
        "frame": 0,
        "width": 128,
        "height": 96,
        "overlay": "猫 é.overlay.jpg",
    }
    np.testing.assert_array_equal(
        coco_mask.decode(instance.pop("mask")), maskrt.load(red_box_bundle)(source).masks.dense()[0]
    )
    assert instance == {"label": "wedge", "class_id": 1, "score": 0.9, "box": [10, 20, 50, 61]}
    overlay = np.array(Image.open(tmp_path / "out" / line["overlay"]))
    assert overlay[52, 18, 2] > 50 > overlay[28, 42, 2]  # the tint is in the wedge only


def test_invalid_file_is_reported_and_others_are_segmented(run_segment, tmp_path):
    directory = write_image(tmp_path / "in" / "a.png").parent
    (directory / "b.png").write_bytes(write_image(directory / "c.png").read_bytes()[:100])
    (directory / "._c.png").write_text("a Mac's note")
    (directory / "notes.txt").write_text("not an image")
    (directory / "d.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    output = run_segment(directory, tmp_path / "absent.jpg", status=1)
    assert "b.png" in output and "absent.jpg" in output and "3 of 5 images" in output
    assert [Path(line["source"]).name for line in read_result_lines(tmp_path / "out")] == [
        "a.png",
        "c.png",
    ]


def test_inputs_with_the_same_stem_get_distinct_overlays(run_segment, tmp_path):
    for name in ("one/a.png", "one/a.bmp", "one/A.tif", "one/deep/a.png", "two/a.png"):
        write_image(tmp_path / name)
    run_segment(tmp_path / "one", tmp_path / "two")
    names = [line["overlay"] for line in read_result_lines(tmp_path / "out")]
    assert len({name.casefold() for name in names}) == 5
    assert all((tmp_path / "out" / name).is_file() for name in names)


def test_nothing_overwrites_an_input(run_segment, tmp_path):
    inputs = write_image(tmp_path / "a.jpg"), write_image(tmp_path / "a.overlay.jpg", right=90)
    before = [path.read_bytes() for path in inputs]
    for _ in range(2):
        run_segment(tmp_path, inputs[1], output_directory=tmp_path)
    assert [path.read_bytes() for path in inputs] == before
    assert sorted(line["source"] for line in read_result_lines(tmp_path)) == sorted(
        map(str, inputs)
    )
    overlay_path = tmp_path / read_result_lines(tmp_path)[0]["overlay"]
    before = overlay_path.read_bytes()
    run_segment(write_image(inputs[0], right=99), overlay_path, output_directory=tmp_path)
    assert overlay_path.read_bytes() == before


def test_a_second_run_keeps_other_results_and_replaces_its_own(run_segment, tmp_path):
    output_directory = tmp_path / "out"
    run_segment(write_image(tmp_path / "one/a.png"), write_image(tmp_path / "one/b.png"))
    with (output_directory / "results.jsonl").open("a") as file:
        file.write('{"source":"cut off by a cra')
    run_segment(
        write_image(tmp_path / "two/a.png", right=60), write_image(tmp_path / "one/b.png", right=70)
    )
    actual = [
        (line["overlay"], line["instances"][0]["box"][2])
        for line in read_result_lines(output_directory)
    ]
    assert actual == [("a.overlay.jpg", 50), ("a-2.overlay.jpg", 60), ("b.overlay.jpg", 70)]
    assert len(list(output_directory.glob("*.jpg"))) == 3


def test_unrelated_results_file_and_locked_directory_are_rejected(run_segment, tmp_path):
    source = write_image(tmp_path / "a.png")
    results = tmp_path / "results.jsonl"
    results.write_text('{"mine": 1}')
    assert "not a maskrt result" in run_segment(source, output_directory=tmp_path, status=1)
    assert results.read_text() == '{"mine": 1}'
    with FileLock(tmp_path / ".maskrt.lock"):
        assert "another maskrt" in run_segment(source, output_directory=tmp_path, status=1)


def test_errors_are_one_line(run_segment, tmp_path):
    assert run_segment(tmp_path, status=1).startswith(f"Error: {tmp_path} contains no images")
    source = write_image(tmp_path / "a.png")
    assert (
        run_segment(source, output_directory=source, status=1)
        .splitlines()[-1]
        .startswith("Error: ")
    )


def test_cli_import_loads_no_numpy_onnxruntime_or_pillow():
    code = "import sys, maskrt.cli; print({'numpy', 'onnxruntime', 'PIL'} & set(sys.modules))"
    source = Path(maskrt.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=source) == "set()\n"


def test_segmenting_images_does_not_import_pyav(red_box_bundle, tmp_path):
    code = "import sys; sys.modules['av'] = None; from maskrt.cli import main; main()"
    arguments = (
        "segment",
        write_image(tmp_path / "a.png"),
        "-m",
        red_box_bundle,
        "-o",
        tmp_path / "out",
    )
    subprocess.check_call(
        [sys.executable, "-c", code, *arguments], cwd=Path(maskrt.__file__).parents[1]
    )
    assert len(read_result_lines(tmp_path / "out")) == 1


def test_cutouts_and_label_maps(run_segment, red_box_bundle, tmp_path):
    source = write_image(tmp_path / "a.png")
    output_directory = tmp_path
    run_segment(
        source, "--cutouts", "--label-maps", "--conf", 0.05, output_directory=output_directory
    )
    wedge, decoy = maskrt.load(red_box_bundle, conf=0.05)(source).masks.dense()
    np.testing.assert_array_equal(
        Image.open(output_directory / "a.labels.png"), np.where(wedge, 1, 2 * decoy)
    )
    cutout, canvas = (
        Image.open(output_directory / "a.cutouts/1.png"),
        Image.new("RGBA", wedge.shape[::-1]),
    )
    canvas.paste(cutout, tuple(map(int, cutout.info["offset"].split(","))))
    is_visible = np.array(canvas)[..., 3] > 127
    assert (is_visible & wedge).sum() / (is_visible | wedge).sum() > 0.9
    assert (np.array(canvas)[is_visible, :3] == [255, 0, 0]).all()

    # Rerun on the directory: outputs are not read as inputs, and the stale cut-out is deleted.
    run_segment(
        tmp_path, "--cutouts", "--label-maps", "--overwrite", output_directory=output_directory
    )
    assert [line["cutouts"] for line in read_result_lines(output_directory)] == ["a.cutouts"]
    assert [path.name for path in (output_directory / "a.cutouts").iterdir()] == ["1.png"]


def test_second_run_processes_only_new_inputs_and_missing_outputs(run_segment, tmp_path):
    directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    for name in "abc":
        write_image(directory / f"{name}.png")
    run_segment(directory)
    before = read_output_files(output_directory)
    assert "Images: 0. Already done: 3" in run_segment(directory, "--threads", 1, "--batch-size", 2)
    assert read_output_files(output_directory) == before
    (output_directory / "b.overlay.jpg").unlink()
    assert "Already done: 3" in run_segment(directory, "--no-overlays")
    write_image(directory / "d.png")
    assert "Images: 2. Already done: 2" in run_segment(directory)
    assert "Images: 4." in run_segment(directory, "--no-overlays", "--label-maps")
    assert all(
        (output_directory / line[key]).exists()
        for line in read_result_lines(output_directory)
        for key in ("overlay", "label_map")
    )
    assert len(read_result_lines(output_directory)) == 4


def test_changed_image_with_same_size_and_mtime_is_reprocessed(run_segment, tmp_path):
    source = write_image(tmp_path / "a.bmp")
    run_segment(source, "--cutouts")
    before = source.stat()
    os.utime(write_image(source, right=70), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    run_segment(source)
    assert [line["instances"][0]["box"][2] for line in read_result_lines(tmp_path / "out")] == [70]
    assert set(read_output_files(tmp_path / "out")) == {
        "results.jsonl",
        "a.overlay.jpg",
    }  # no old cut-out


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_stopped_resumes_to_the_same_results(
    run_segment, red_box_bundle, tmp_path, stop_signal
):
    for index in range(300):
        write_image(tmp_path / "in" / f"{index}.png", right=20 + index % 100)
    output_directory = tmp_path / "resumed"
    with start_segment_process(
        tmp_path / "in", "-m", red_box_bundle, "-o", output_directory
    ) as process:
        wait_until(lambda: count_lines(output_directory) > 10)
        process.send_signal(stop_signal)
        output = process.communicate()[0]
    assert stop_signal == signal.SIGKILL or "again to resume" in output
    assert count_lines(output_directory) < 300 and "Already done" in run_segment(
        tmp_path / "in", output_directory=output_directory
    )
    run_segment(tmp_path / "in")
    resumed = read_output_files(output_directory)
    uninterrupted = read_output_files(tmp_path / "out")
    assert sorted(resumed.pop("results.jsonl").split()) == sorted(
        uninterrupted.pop("results.jsonl").split()
    )
    assert resumed == uninterrupted


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_a_name_that_is_not_utf8(run_segment, tmp_path):
    source = write_image(tmp_path / "in" / os.fsdecode(b"caf\xe9.png"))
    run_segment(source.parent, "--coco")
    assert "Already done: 1" in run_segment(source.parent)
    assert read_result_lines(tmp_path / "out")[0]["source"] == str(source)


def write_ground_truth(path, size=(128, 96)):
    """The wedges of in/a.png and in/deep/a.png, with arbitrary ids."""
    right_edges = {"a.png": 50, "deep\\a.png": 90}
    ground_truth = {
        "info": {},
        "categories": [{"id": 7, "name": "Wedge"}],
        "images": [
            {"id": right, "file_name": name, "width": size[0], "height": size[1]}
            for name, right in right_edges.items()
        ],
        "annotations": [
            {
                "id": right,
                "image_id": right,
                "category_id": 7,
                "iscrowd": 0,
                "area": 1000,
                "bbox": [10, 20, right - 10, 41],
                "segmentation": [[10, 20, 10, 61, right, 61]],
            }
            for right in right_edges.values()
        ],
    }
    for name, right in right_edges.items():
        write_image(path.parent / "in" / name.replace("\\", "/"), right)
    path.write_text(json.dumps(ground_truth))
    return path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_results_score_in_pycocotools(run_segment, tmp_path):
    ground_truth = write_ground_truth(tmp_path / "truth.json")
    results = tmp_path / "out" / "coco-results.json"
    run_segment(write_image(tmp_path / "other.png"), tmp_path / "in" / "a.png", "--conf", 0.05)
    assert "'decoy': 2" in run_segment(tmp_path / "in", "--coco-ids", ground_truth, "--conf", 0.05)
    for kind in ("bbox", "segm"):
        evaluator = COCOeval(COCO(ground_truth), COCO(ground_truth).loadRes(str(results)), kind)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert evaluator.stats[0] > 0.95

    run_segment(tmp_path / "in", "--coco", "--overwrite")
    ids = COCO(tmp_path / "out" / "coco-ids.json")
    actual = ids.loadRes(str(results)).dataset["annotations"]
    assert [
        (ids.imgs[a["image_id"]]["file_name"], ids.cats[a["category_id"]]["name"], a["bbox"][2])
        for a in actual
    ] == [(str(tmp_path / "in/a.png"), "wedge", 40), (str(tmp_path / "in/deep/a.png"), "wedge", 80)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_mask_results_are_classed_by_mask_area(run_segment, tmp_path):
    """The 40x41 box is medium, and the wedge within it is small (under 32x32 pixels)."""
    ground_truth = write_ground_truth(tmp_path / "truth.json")
    run_segment(tmp_path / "in" / "a.png", "--coco-ids", ground_truth)
    (box_result,), (mask_result,) = (
        COCO(ground_truth).loadRes(str(tmp_path / "out" / name)).dataset["annotations"]
        for name in ("coco-results.json", "coco-results-masks.json")
    )
    assert box_result["area"] == 40 * 41
    assert mask_result["area"] == coco_mask.decode(box_result["segmentation"]).sum() < 32 * 32


def test_coco_ids_match_a_name_below_a_linked_directory(run_segment, tmp_path):
    ground_truth = write_ground_truth(tmp_path / "truth.json")
    (tmp_path / "in/deep").symlink_to((tmp_path / "in/deep").rename(tmp_path / "storage"))
    run_segment(tmp_path / "in", "--coco-ids", ground_truth)
    results = json.loads((tmp_path / "out/coco-results.json").read_text())
    assert [(result["image_id"], result["bbox"][2]) for result in results] == [(50, 40), (90, 80)]


def test_coco_export_rejects_ambiguous_ids_and_existing_user_files(run_segment, tmp_path):
    ground_truth = write_ground_truth(tmp_path / "truth.json", (96, 128))
    directory = tmp_path / "in"
    assert "found 0" in run_segment(
        write_image(tmp_path / "b.png"), "--coco-ids", ground_truth, status=1
    )
    assert "fit one image" in run_segment(
        directory, write_image(tmp_path / "a.png"), "--coco-ids", ground_truth, status=1
    )
    assert not (tmp_path / "out").exists()
    assert "as annotated" in run_segment(directory, "--coco-ids", ground_truth, status=1)
    user_file = tmp_path / "out" / "coco-results.json"
    assert not user_file.exists()
    user_file.write_text("[]")
    assert (
        "not maskrt's" in run_segment(directory, "--coco", status=1)
        and user_file.read_text() == "[]"
    )


@pytest.mark.parametrize(
    ("size", "expected_size"), [((300_000, 1), (65_500, 1)), ((2, 131_000), (1, 65_500))]
)
def test_overlay_is_downscaled_to_the_jpeg_size_limit(
    size, expected_size, run_cli, red_box_bundle, tmp_path
):
    Image.new("L", size).save(tmp_path / "strip.png")
    run_cli("segment", tmp_path / "strip.png", "-m", red_box_bundle, "-o", tmp_path / "out")
    assert Image.open(tmp_path / "out/strip.overlay.jpg").size == expected_size
