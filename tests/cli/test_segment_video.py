import os
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from support.clips import decode_with_opencv, get_frame_box, infer_frame_index, write_clip
from support.outputs import (
    count_lines,
    read_output_files,
    read_result_lines,
    start_segment_process,
    write_image,
)
from support.rtsp import PASSWORD, Camera, find_free_port, wait_until

IRREGULAR_TIMES_MS = [0, 40, 50, 300, 333, 1000]


def test_video_gives_one_line_per_frame_and_an_overlay_video(
    run_segment, output_directory, tmp_path
):
    clip = write_clip(tmp_path / "in" / "deep" / "a.mkv", timestamps_ms=IRREGULAR_TIMES_MS)
    write_image(tmp_path / "in" / "a.png")
    assert "Images: 1. Frames: 6" in run_segment(tmp_path / "in")
    video_lines = read_result_lines(output_directory)[1:]
    assert [
        (line["source"], line["frame"], line["time"], line["overlay"]) for line in video_lines
    ] == [
        (str(clip), index, time_ms / 1000, "deep/a.overlay.mp4")
        for index, time_ms in enumerate(IRREGULAR_TIMES_MS)
    ]
    assert [line["instances"][0]["box"] for line in video_lines] == [*map(get_frame_box, range(6))]
    times, frames = decode_with_opencv(output_directory / "deep/a.overlay.mp4")
    np.testing.assert_allclose(times, np.array(IRREGULAR_TIMES_MS) / 1000, atol=1e-6)
    for index, frame in enumerate(frames):  # the tint is in this frame's wedge only
        assert frame[52, 2 * index + 6, 2] > 50 > frame[28, 2 * index + 24, 2]


def test_videos_resume_and_a_changed_video_replaces_its_outputs(
    run_segment, output_directory, tmp_path
):
    first = write_clip(output_directory / "a.mp4", 5)
    _ = write_clip(output_directory / "b.mp4", 1)
    run_segment(output_directory, "--cutouts", "--label-maps")
    last = next(line for line in read_result_lines(output_directory) if line["frame"] == 4)
    assert last["label_map"] == "a.frames/000004.labels.png"
    assert np.array(Image.open(output_directory / last["label_map"]))[52, 14] == 1
    cutout = np.array(Image.open(output_directory / last["cutouts"] / "1.png"))
    assert cutout[-5, 5, 1] < 20 < cutout[-5, 5, 0]  # not drawn on
    before = read_output_files(output_directory)
    assert "Frames: 0. Already done: 2" in run_segment(
        output_directory, "--cutouts", "--label-maps"
    )
    assert read_output_files(output_directory) == before
    write_clip(first, 3)
    assert "Frames: 3. Already done: 1" in run_segment(output_directory, "--label-maps")
    assert (
        len(read_result_lines(output_directory)) == 4
        and len(decode_with_opencv(output_directory / "a.overlay.mp4")[0]) == 3
    )
    assert set(read_output_files(output_directory / "a.frames")) == {
        f"00000{index}.labels.png" for index in range(3)
    }
    assert not any((output_directory / "a.frames").glob("*.cutouts"))


def test_invalid_sources_are_reported_and_others_are_segmented(
    run_segment, output_directory, tmp_path
):
    valid_clip = write_clip(tmp_path / "a.mp4")
    invalid_clip = write_clip(tmp_path / "b.mp4")
    invalid_clip.write_text("not a video")
    output = run_segment(
        invalid_clip, f"rtsp://me:{PASSWORD}@127.0.0.1:{find_free_port()}/cam", valid_clip, status=1
    )
    assert "2 of 3 inputs" in output and "b.mp4" in output and PASSWORD[:4] not in output
    assert [line["source"] for line in read_result_lines(output_directory)] == [
        str(valid_clip)
    ] * 12
    assert set(read_output_files(output_directory)) == {"results.jsonl", "a.overlay.mp4"}


def test_sigint_leaves_a_playable_video_and_complete_lines(
    run_segment, red_box_bundle, output_directory, tmp_path
):
    clip = write_clip(tmp_path / "a.mp4", 400)
    with start_segment_process(clip, "-m", red_box_bundle, "-o", output_directory) as process:
        wait_until(lambda: count_lines(output_directory) > 10)
        process.send_signal(signal.SIGINT)
        assert "again to resume" in process.communicate()[0] and process.returncode == 1
    assert (
        10
        < len(decode_with_opencv(output_directory / "a.overlay.mp4")[0])
        == len(read_result_lines(output_directory))
        < 400
    )
    run_segment(clip)
    assert [line["frame"] for line in read_result_lines(output_directory)] == list(range(400))
    assert set(read_output_files(output_directory)) == {"results.jsonl", "a.overlay.mp4"}


def test_a_camera_is_recorded_across_a_restart_and_by_later_runs(
    red_box_bundle, output_directory, tmp_path
):
    camera = Camera(tmp_path)
    camera.start()
    try:
        with start_segment_process(
            camera.url, "-m", red_box_bundle, "-o", output_directory
        ) as process:
            wait_until(lambda: count_lines(output_directory) > 5)
            camera.kill()
            camera.start((192, 256))
            wait_until(
                lambda: (output_directory / "results.jsonl").read_text().count('"width":256') > 5
            )
            process.terminate()
            output = process.communicate()[0]
        assert process.returncode == 0 and "Reconnected to" in output
        first = read_result_lines(output_directory)
        with start_segment_process(
            camera.url, "-m", red_box_bundle, "-o", output_directory
        ):  # ends with SIGKILL
            second = output_directory / first[0]["overlay"].replace(".overlay", "-2.overlay")
            wait_until(lambda: second.exists() and b"mdat" in second.read_bytes())
    finally:
        camera.kill()
    assert len(decode_with_opencv(second)[0]) > 0
    assert (output_directory / "results.jsonl").read_text().count(first[0]["overlay"]) == len(first)
    assert {(line["source"], line["width"]) for line in first} == {
        (camera.name, 128),
        (camera.name, 256),
    }
    assert first[-1]["dropped"] == first[-1]["frame"] + 1 - len(first)
    times, frames = decode_with_opencv(output_directory / first[0]["overlay"])
    expected = np.array([line["time"] for line in first])
    np.testing.assert_allclose(times, expected - expected[0], atol=0.005)
    left = 2 * infer_frame_index(first[-1]["instances"][0]["box"], 256)
    # The red box has no green or blue. The tint adds about 50, which the encoder may blur.
    assert frames[-1].shape == (96, 128, 3)
    assert frames[-1][46:57, left + 3 : left + 13, 1:].mean() > 15
    all_output = b"".join(
        [
            output.encode(),
            *read_output_files(output_directory).values(),
            *map(str.encode, read_output_files(output_directory)),
        ]
    )
    assert PASSWORD[:4].encode() not in all_output


def test_the_overlay_plays_in_a_browser(run_segment, output_directory, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("MASKRT_TESTS_NEED_DATA") else pytest.skip)("needs Chromium")
    run_segment(write_clip(tmp_path / "a.mp4", 10, (97, 129)))
    (output_directory / "page.html").write_text(
        '<video src="a.overlay.mp4" muted autoplay></video>'
    )
    with playwright.sync_playwright() as driver:
        offline_flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        page = driver.chromium.launch(executable_path=path, args=offline_flags).new_page()
        page.goto((output_directory / "page.html").as_uri())
        page.wait_for_function("(v = document.querySelector('video')).ended || v.error")
        state = page.evaluate("[v.error, v.videoWidth, v.videoHeight, v.duration]")
    assert state == [None, 130, 98, pytest.approx(0.4, abs=0.01)]
