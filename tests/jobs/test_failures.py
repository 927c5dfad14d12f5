"""One input cannot end the job or exhaust its memory."""

import re
import threading
import time
from pathlib import Path

import pytest
from PIL import Image

from maskrt.jobs import images, videos
from maskrt.runtime.model import Model
from support.clips import write_clip
from support.file_operations import deny_reading
from support.outputs import read_output_files, read_result_lines, write_image


def get_source_names(output_directory):
    return sorted(Path(line["source"]).name for line in read_result_lines(output_directory))


def test_a_video_too_wide_to_encode_is_reported_and_keeps_its_lines(
    run_segment, output_directory, tmp_path
):
    wide_clip = write_clip(tmp_path / "in/a.mkv", 2, (16, 20_000), codec="ffv1")
    write_clip(tmp_path / "in/b.mp4", 1)
    output = run_segment(tmp_path / "in", status=1)
    assert f"no overlay for {wide_clip}" in output and "20000x16" in output
    assert get_source_names(output_directory) == ["a.mkv", "a.mkv", "b.mp4"]
    assert set(read_output_files(output_directory)) == {"results.jsonl", "b.overlay.mp4"}
    assert "Frames: 2. Already done: 1" in run_segment(tmp_path / "in", "--no-overlays")
    assert get_source_names(output_directory) == ["a.mkv", "a.mkv", "b.mp4"]


def test_an_unreadable_subdirectory_is_reported(run_segment, output_directory, tmp_path):
    private = write_image(tmp_path / "in/a/1.png").parent
    write_image(tmp_path / "in/b/2.png")
    with deny_reading(private):
        output = run_segment(tmp_path / "in", status=1)
    assert f"cannot list {private}: Permission denied" in output
    assert get_source_names(output_directory) == ["2.png"]


def fail_on_size(monkeypatch, owner, name, get_sizes):
    """Make a function raise MemoryError if `get_sizes(*arguments)` includes 64."""
    function = getattr(owner, name)

    def call_or_fail(*arguments):
        if 64 in get_sizes(*arguments):
            raise MemoryError
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)


def get_batch_shapes(model, batch, options):
    return [side for image in batch for side in image.shape]


@pytest.mark.parametrize(
    "failure",
    [
        (Image.Image, "tobytes", lambda image, *_: image.size),
        (Model, "predict_batch", get_batch_shapes),
        (images, "encode_outputs", lambda image, *_: image.shape),
    ],
    ids=["decoding", "inference", "encoding"],
)
def test_an_image_that_runs_out_of_memory_is_reported(
    run_segment, output_directory, tmp_path, monkeypatch, failure
):
    write_image(tmp_path / "in/a.png"), write_image(tmp_path / "in/c.png")
    Image.new("RGB", (64, 64)).save(tmp_path / "in/b.png")
    fail_on_size(monkeypatch, *failure)
    assert "b.png: out of memory" in run_segment(tmp_path / "in", "--batch-size", 3, status=1)
    assert get_source_names(output_directory) == ["a.png", "c.png"]


@pytest.mark.parametrize(
    "failure",
    [
        (Model, "predict_batch", get_batch_shapes),
        (videos, "draw_instances", lambda image, *_: image.shape),
        (videos, "encode_outputs", lambda image, *_: image.shape),
    ],
    ids=["inference", "drawing", "encoding"],
)
def test_a_video_that_runs_out_of_memory_is_reported(
    run_segment, output_directory, tmp_path, monkeypatch, failure
):
    write_clip(tmp_path / "in/a.mp4", 2, (64, 64))
    clips = [write_clip(tmp_path / f"in/{name}.mp4", 2) for name in "bc"]
    fail_on_size(monkeypatch, *failure)
    output = run_segment(tmp_path / "in", "--label-maps", status=1)
    assert re.search("a.mp4: .*memory", output) and "1 of 3 inputs" in output
    complete_sources = [
        line["source"] for line in read_result_lines(output_directory) if "fingerprint" in line
    ]
    assert sorted(complete_sources) == [*map(str, clips)]
    assert [name for name in get_source_names(output_directory) if name != "a.mp4"] == sorted(
        clip.name for clip in 2 * clips
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_images_in_memory_are_limited_by_pixels(
    run_segment, output_directory, tmp_path, monkeypatch, batch_size
):
    for index in range(8):
        write_image(tmp_path / f"in/{index}.png")
    loaded_counts = [0]
    lock = threading.Lock()
    read_task = images.read_task
    encode_outputs = images.encode_outputs

    def count_read(task):
        with lock:
            loaded_counts.append(loaded_counts[-1] + 1)
        time.sleep(0.01)  # lets every other thread read ahead
        return read_task(task)

    def count_release(*arguments):
        with lock:
            loaded_counts.append(loaded_counts[-1] - 1)
        return encode_outputs(*arguments)

    monkeypatch.setattr(images, "MAX_PIXELS_IN_FLIGHT", 2 * 96 * 128)
    monkeypatch.setattr(images, "read_task", count_read)
    monkeypatch.setattr(images, "encode_outputs", count_release)
    run_segment(tmp_path / "in", "--batch-size", batch_size)
    assert max(loaded_counts) <= 2 and len(read_result_lines(output_directory)) == 8
