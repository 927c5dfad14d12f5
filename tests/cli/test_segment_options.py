"""--classes, --mask-format, --track and --frame-stride, with resuming and progress."""

import io
import json
from dataclasses import replace

import av
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from tqdm import tqdm

import maskrt
from maskrt.jobs import coco_results, video_progress
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import Source
from maskrt.runtime import stream_scheduler
from support.clips import decode_with_opencv, infer_frame_index, write_clip
from support.outputs import count_lines, read_output_files, read_result_lines, write_image
from support.rtsp import wait_until


def get_track_ids(directory):
    return [line["instances"][0]["track_id"] for line in read_result_lines(directory)]


def test_classes_filter_images_and_videos_and_resume_by_name_or_id(
    run_segment, output_directory, tmp_path
):
    inputs = write_image(tmp_path / "a.png"), write_clip(tmp_path / "a.mp4", 2), "--conf", 0.05
    assert "did you mean 'decoy'" in run_segment(*inputs, "--classes", "decoi", status=1)
    assert not output_directory.exists()
    run_segment(*inputs, "--classes", "decoy")
    lines = read_result_lines(output_directory)
    assert [[i["label"] for i in line["instances"]] for line in lines] == [["decoy"]] * 3
    assert "Already done: 2" in run_segment(*inputs, "--classes", "0,Decoy")
    assert "--classes was 0, now 0,1" in run_segment(*inputs, "--classes", "1,0", status=1)


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (["--track"], "--track was unset, now set"),
        (["--frame-stride", 2], "--frame-stride was 1, now 2"),
        (["--mask-format", "polygon"], "--mask-format was rle, now polygon"),
    ],
)
def test_an_option_that_changes_the_lines_needs_overwrite(
    run_segment, output_directory, tmp_path, options, difference
):
    clip = write_clip(tmp_path / "a.mp4", 4)
    run_segment(clip)
    assert "Already done: 1" in run_segment(clip, "--frame-stride", 1, "--mask-format", "rle")
    assert difference in run_segment(clip, *options, status=1)
    run_segment(clip, *options, "--overwrite")
    run_segment(clip, *options, output_directory=tmp_path / "fresh")
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")
    assert "Already done: 1" in run_segment(clip, *options)


def test_polygons_are_written_to_lines_and_filled_in_coco_results(
    run_segment, red_box_bundle, output_directory, tmp_path
):
    image = write_image(tmp_path / "a.png")
    run_segment(image, write_clip(tmp_path / "a.mp4", 1), "--mask-format", "polygon", "--coco")
    polygons, frame_polygons = (
        line["instances"][0]["mask"] for line in read_result_lines(output_directory)
    )
    filled = coco_mask.merge(coco_mask.frPyObjects(polygons, 96, 128))
    assert coco_mask.iou([filled], maskrt.load(red_box_bundle)(image).masks.rle(), [0]) > 0.95
    assert isinstance(frame_polygons[0][0], float)
    for name in "coco-results.json", "coco-results-masks.json":
        results = COCO(output_directory / "coco-ids.json").loadRes(str(output_directory / name))
        np.testing.assert_array_equal(results.annToMask(results.anns[1]), coco_mask.decode(filled))


def test_an_empty_mask_has_an_empty_rle_in_coco_results():
    rle = json.loads(json.dumps(coco_results._convert_polygons_to_rle([], 3, 5)))
    np.testing.assert_array_equal(coco_mask.decode(rle), np.zeros((3, 5)))


@pytest.mark.parametrize(("frame_count", "stride"), [(10, 3), (11, 3), (12, 3), (5, 50)])
def test_overlay_keeps_its_duration_with_a_stride(
    run_segment, output_directory, tmp_path, frame_count, stride
):
    run_segment(write_clip(tmp_path / "a.mp4", frame_count), "--frame-stride", stride)
    lines = read_result_lines(output_directory)
    indices = list(range(0, frame_count, stride))
    assert [line["frame"] for line in lines] == indices and "fingerprint" in lines[-1]
    assert [infer_frame_index(line["instances"][0]["box"]) for line in lines] == indices
    overlay_path = output_directory / "a.overlay.mp4"
    np.testing.assert_allclose(decode_with_opencv(overlay_path)[0], np.array(indices) / 25)
    with av.open(overlay_path) as overlay:
        assert overlay.duration / av.time_base == pytest.approx(frame_count / 25, abs=0.002)


def test_each_video_has_its_own_track_ids(run_segment, output_directory, tmp_path):
    clips = [write_clip(tmp_path / name, 6) for name in ("a.mp4", "b.mp4")]
    run_segment(*clips, "--track", "--frame-stride", 2)
    ids = zip(read_result_lines(output_directory), get_track_ids(output_directory), strict=True)
    assert {(line["source"], line["frame"]): track_id for line, track_id in ids} == {
        (str(clip), index): 1 if index else None for clip in clips for index in (0, 2, 4)
    }


def test_a_later_run_on_a_live_source_does_not_repeat_track_ids(
    run_segment, output_directory, tmp_path, monkeypatch
):
    clip = Source.from_file(write_clip(tmp_path / "a.mp4", 3))

    def read_live_frames(source, stop, *arguments):
        line_count = count_lines(output_directory)
        for frame in read_frames(clip, stop):
            yield replace(frame, arrived=1.0, last=False, remaining_count=None)
            wait_until(lambda: count_lines(output_directory) > line_count + frame.index)  # noqa: B023

    monkeypatch.setattr(stream_scheduler, "read_frames", read_live_frames)
    for camera in "0", "0", "1":
        run_segment(camera, "--track", "--no-overlays")
    assert get_track_ids(output_directory) == [None, 1, 1, None, 2, 2, None, 1, 1]


@pytest.mark.parametrize("options", [["--track"], ["--frame-stride", 2]])
def test_video_options_are_rejected_for_images_alone(run_segment, tmp_path, options):
    output = run_segment(write_image(tmp_path / "a.png"), *options, status=1)
    assert f"{options[0]} is for videos" in output


@pytest.fixture
def progress_lines(monkeypatch):
    """Return a function that lists each state of the video progress bar, as text."""
    terminal = io.StringIO()
    monkeypatch.setattr(
        video_progress,
        "show_progress",
        lambda items, *_: tqdm(items, file=terminal, mininterval=0, miniters=1),
    )
    return lambda: terminal.getvalue().split("\r")[2:-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_progress_has_the_total_and_the_time_left(run_segment, tmp_path, progress_lines, name):
    run_segment(write_clip(tmp_path / name, 11), "--frame-stride", 2, "--no-overlays")
    lines = progress_lines()
    assert len(lines) == 6
    assert all(f" {n}/6 [" in line and "<00:" in line for n, line in enumerate(lines, 1))


def test_progress_covers_unopened_videos_but_not_finished_ones(
    run_segment, tmp_path, progress_lines
):
    run_segment(write_clip(tmp_path / "in/0.mp4", 1), "--no-overlays")
    for index in range(1, 7):
        write_clip(tmp_path / f"in/{index}.mp4", 3)
    run_segment(tmp_path / "in", "--no-overlays")
    assert all(f" {n}/18 [" in line for n, line in enumerate(progress_lines()[-18:], 1))


def test_video_options_do_not_invalidate_the_results_of_images(run_segment, tmp_path):
    image, clip = write_image(tmp_path / "a.png"), write_clip(tmp_path / "a.mp4", 2)
    options = "--track", "--frame-stride", 2
    run_segment(image, clip)
    assert "results for 1 of these inputs" in run_segment(image, clip, *options, status=1)
    assert "Already done: 1" in run_segment(image, clip, *options, "--overwrite")
    assert "Already done: 1" in run_segment(image)
    renamed_clip = clip.rename(tmp_path / "b.mp4")
    assert "--track was set, now unset" in run_segment(image, renamed_clip, status=1)
    assert "Already done: 2" in run_segment(image, renamed_clip, *options)
