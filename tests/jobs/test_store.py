"""Earlier results are removed only when their replacement is complete."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from maskrt.export.importers.end_to_end import import_end_to_end
from support.clips import decode_with_opencv, write_clip
from support.file_operations import deny_reading, restore_snapshot, snapshot_before_operations
from support.networks import write_red_box_network
from support.outputs import read_output_files, read_result_lines, write_image, write_truncated_clip

RELEASED_JOB = Path(__file__).parent / "data" / "job-0.1.0"


@pytest.mark.parametrize("options", [(), ("--overwrite", "--conf", 0.05)])
def test_inputs_that_fail_keep_their_earlier_results(
    run_segment, output_directory, tmp_path, options
):
    directory = tmp_path / "in"
    unreadable = write_image(directory / "a.png"), write_clip(directory / "a.mp4", 2)
    damaged = write_image(directory / "b.png"), write_clip(directory / "b.mp4", 2)
    write_image(directory / "private/c.png")
    run_segment(directory, "--cutouts")
    expected = read_output_files(output_directory)
    for path in damaged:
        path.write_text("damaged")
    with deny_reading(*unreadable, directory / "private"):
        output = run_segment(directory, *options, status=1)
    assert read_output_files(output_directory) == expected
    assert "5 of 5 inputs failed" in output and output.count("earlier results are kept") == 4


def test_other_settings_or_model_need_overwrite(run_cli, output_directory, tmp_path):
    directory = tmp_path / "in"
    parts = write_red_box_network(tmp_path)
    write_image(directory / "a.png"), write_clip(directory / "b.mp4", 2)
    bundle = tmp_path / "bundle"
    import_end_to_end(**parts).write(bundle)

    def run_segment(*options, status=0):
        return run_cli("segment", "-m", bundle, "-o", output_directory, *options, status=status)

    run_segment(directory, "--conf", 0.05, "--coco")
    expected = read_output_files(output_directory)
    new_image = write_image(directory / "0.png", right=70)
    output = run_segment(directory, "--coco", status=1)
    assert "for 2 of these inputs" in output and "(--conf was 0.05, now 0.25)" in output
    assert read_output_files(output_directory) == expected

    run_segment(new_image)  # replaces nothing
    assert "Images: 1. Frames: 2. Already done: 1" in run_segment(directory, "--overwrite")
    assert [len(line["instances"]) for line in read_result_lines(output_directory)] == [1] * 4

    np.save(parts["dictionary"], np.load(parts["dictionary"])[::-1])
    import_end_to_end(**parts).write(bundle, overwrite=True)
    old_mask = read_result_lines(output_directory)[0]["instances"][0]["mask"]
    assert f"the bundle of {bundle} has changed" in run_segment(new_image, "--threads", 1, status=1)
    run_segment(new_image, "--threads", 1, "--overwrite")
    assert read_result_lines(output_directory)[-1]["instances"][0]["mask"] != old_mask


def test_a_damaged_video_keeps_its_frames_and_is_never_complete(
    run_segment, output_directory, tmp_path
):
    clip = write_truncated_clip(tmp_path / "in/a.mp4", 10)
    assert "a.mp4" in run_segment(clip, status=1)
    frame_count = len(read_result_lines(output_directory))
    assert 0 < frame_count == len(decode_with_opencv(output_directory / "a.overlay.mp4")[0])

    clip = clip.parent.rename(tmp_path / "renamed") / clip.name
    assert "--conf was" in run_segment(clip, "--conf", 0.5, status=1)
    assert "are kept" not in run_segment(clip, "--label-maps", status=1)
    assert [line["source"] for line in read_result_lines(output_directory)] == [
        str(clip)
    ] * frame_count
    assert all(
        (output_directory / line["label_map"]).exists()
        for line in read_result_lines(output_directory)
    )
    assert not any("fingerprint" in line for line in read_result_lines(output_directory))

    run_segment(write_clip(clip, 2))
    expected = read_output_files(output_directory)
    assert len(read_result_lines(output_directory)) == 2 and set(expected) == {
        "results.jsonl",
        "a.overlay.mp4",
    }
    assert "earlier results are kept" in run_segment(write_truncated_clip(clip, 10), status=1)
    assert read_output_files(output_directory) == expected


def test_a_kill_at_any_point_of_a_replacement_loses_nothing(
    run_segment, output_directory, tmp_path
):
    image = write_image(tmp_path / "a.png")
    run_segment(image, "--cutouts", "--conf", 0.05)
    old_contents = read_output_files(output_directory)
    with snapshot_before_operations(output_directory, range(1000)) as snapshots:
        run_segment(image, "--label-maps", "--overwrite")
    new_contents = read_output_files(output_directory)
    assert set(new_contents) == {"results.jsonl", "a.overlay.jpg", "a.labels.png"}

    recovered_states = []
    for snapshot in snapshots:
        restore_snapshot(snapshot, output_directory)
        assert len(read_result_lines(output_directory)) == 1
        run_segment(tmp_path / "absent.png", status=1)  # only opens the output directory
        recovered_states.append(
            [old_contents, new_contents].index(read_output_files(output_directory))
        )
    assert recovered_states == sorted(recovered_states) and set(recovered_states) == {0, 1}


def test_an_output_directory_of_version_0_1_0_resumes(run_cli, tmp_path):
    """maskrt 0.1.0 wrote the data. It was killed in c.mp4, after it had redone an edited a.png."""
    root = shutil.copytree(RELEASED_JOB, tmp_path / "job")
    output_directory = root / "output"
    results_path = root / "output/results.jsonl"
    results_path.write_text(results_path.read_text().replace("/ROOT", root.as_posix()))
    old_lines = read_result_lines(output_directory)
    old_contents = read_output_files(output_directory)
    arguments = "segment", root / "in", "-m", root / "bundle", "-o", output_directory

    output = run_cli(*arguments, "--conf", 0.5, status=1)
    assert "for 3 of these inputs" in output and "counts as another model" in output
    assert "Images: 0. Frames: 3. Already done: 3" in run_cli(*arguments)
    assert read_result_lines(output_directory)[:5] == old_lines[1:6]
    assert [
        (Path(line["source"]).name, line["frame"])
        for line in read_result_lines(output_directory)[5:]
    ] == [("c.mp4", index) for index in range(3)]
    for name in ("a.overlay.jpg", "b.overlay.jpg", "b.overlay.mp4"):
        assert (output_directory / name).read_bytes() == old_contents[name]
    assert len(decode_with_opencv(output_directory / "c.overlay.mp4")[0]) == 3
