import os
import signal
from contextlib import suppress

import psutil
import pytest

ray = pytest.importorskip("ray")

from maskrt.jobs import ray_data
from maskrt.jobs.job import Job
from support.clips import write_clip
from support.outputs import read_output_files, read_result_lines, write_image

IMAGE_COUNT = 200


@pytest.mark.slow
def test_results_match_a_local_run_after_a_worker_is_killed(
    run_cli, red_box_bundle, tmp_path, monkeypatch
):
    directory = tmp_path / "in"
    addresses = set()
    write_result = Job.write_result

    class CrashingWorker(ray_data._Worker):
        """Is killed once, as by the OOM killer, after it computes a block and before it returns."""

        def __call__(self, row):
            result = super().__call__(row)
            if b"/in/150.png" in row["tasks"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    def write_and_list_addresses(job, *arguments):
        if not addresses:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    listening = (c for c in process.net_connections() if c.status == "LISTEN")
                    addresses.update(c.laddr.ip.removeprefix("::ffff:") for c in listening)
        write_result(job, *arguments)

    def run_segment(output_directory, *options):
        options = "--cutouts", "--overwrite", "--track", *options
        options = "--mask-format", "polygon", "--classes", "wedge", "--conf", 0.04, *options
        output = run_cli(
            "segment", directory, "-m", red_box_bundle, "-o", output_directory, *options, status=1
        )
        return [line for line in output.splitlines() if line.startswith(("Failed", "Error"))]

    # Earlier results to replace, to rename, and to keep because their input is now damaged.
    earlier_directory = tmp_path / "earlier"
    for name in ("0.png", "1.png", "text.png"):
        write_image(earlier_directory / name, right=21)
    for output_directory in ("local", "ray"):
        run_cli(
            "segment",
            earlier_directory,
            "-m",
            red_box_bundle,
            "-o",
            tmp_path / output_directory,
            "--conf",
            0.05,
        )
    earlier_directory.rename(directory)
    for index in range(IMAGE_COUNT):
        write_image(directory / f"{index}.png", right=20 + index % 100)
    write_image(directory / "0.png", right=21)
    (directory / "cut.png").write_bytes((directory / "0.png").read_bytes()[:100])
    (directory / "text.png").write_text("not an image")
    write_clip(directory / "clip.mp4")

    local_errors = run_segment(tmp_path / "local")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # which must not be joined
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
    monkeypatch.setattr(ray_data, "_Worker", CrashingWorker)
    monkeypatch.setattr(Job, "write_result", write_and_list_addresses)
    assert run_segment(tmp_path / "ray", "--ray") == local_errors and len(local_errors) == 3
    assert (tmp_path / "killed").exists() and not ray.is_initialized()
    assert read_output_files(tmp_path / "ray") == read_output_files(tmp_path / "local")
    assert len(read_result_lines(tmp_path / "ray")) == IMAGE_COUNT + 1 + 12
    for line in read_result_lines(tmp_path / "ray"):
        if not line["source"].endswith("text.png"):  # its results are the earlier ones
            assert [(i["label"], type(i["mask"])) for i in line["instances"]] == [("wedge", list)]
    assert addresses == {"127.0.0.1"}


def test_completed_job_starts_no_cluster(run_cli, red_box_bundle, tmp_path, monkeypatch):
    arguments = (
        "segment",
        write_image(tmp_path / "a.png"),
        "-m",
        red_box_bundle,
        "-o",
        tmp_path / "out",
    )
    run_cli(*arguments)
    monkeypatch.setattr(ray_data, "connect_to_cluster", pytest.fail)
    assert "Already done: 1" in run_cli(*arguments, "--ray")
    assert "--overwrite" in run_cli(*arguments, "--ray", "--conf", 0.5, status=1)
    assert "for MDNN" in run_cli(*arguments, "--ray", "--count", 2, status=1)
