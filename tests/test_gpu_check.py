"""The GPU check's control flow, under the fakes."""

import contextlib
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gpu_check
import gpu_measurements
import pytest

from support.discs import save_annotations, write_dataset
from support.fake_gpu import provide_engine


@pytest.mark.parametrize(
    ("body", "is_ok"),
    [("assert 0", False), ("pytest.skip('no reason')", False), ("pytest.importorskip('x')", True)],
)
def test_a_skip_that_the_machine_could_have_run_fails_the_check(body, is_ok, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_one.py").write_text(
        f"import pytest\ndef test_a(): pass\ndef test_b(): {body}\n"
    )
    assert gpu_check.run_tests([str(tmp_path)], tmp_path / "log", 60)["ok"] is is_ok


def test_a_step_that_hangs_is_stopped_at_the_deadline(tmp_path):
    sleep = partial(gpu_check.run_process, [sys.executable, "-c", "import time; time.sleep(99)"])
    reports = gpu_check.run_steps({"hang": sleep}, tmp_path, time.monotonic() + 0.1, 1)
    assert not reports["hang"]["ok"] and "TimeoutExpired" in reports["hang"]["error"]


def test_every_step_runs_and_is_reported_although_some_fail(
    cuda_on_host, red_box_bundle, tmp_path, monkeypatch
):
    def run_in_this_process(command, log_path, timeout):
        """The fakes exist only here. The suite runs the test files itself."""
        if command[0] == "compute-sanitizer":
            raise FileNotFoundError(command[0])
        if "pytest" in command:
            assert all((gpu_check.ROOT / a).exists() for a in command if a.startswith("tests/"))
            if "tests/media/test_nvdec.py" in command:
                raise subprocess.TimeoutExpired(command, timeout)
            log_path.with_suffix(".xml").write_text("<testsuite><testcase/></testsuite>")
            return 0
        with log_path.open("w") as log, contextlib.redirect_stdout(log):
            gpu_measurements.main(list(map(str, command[2:])))
        return 0

    provide_engine("onnxruntime", cuda_on_host, monkeypatch)
    monkeypatch.setattr(gpu_check, "run_process", run_in_this_process)
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: None)
    monkeypatch.setattr("maskrt.core.threads.get_cpu_count", lambda: 1)
    monkeypatch.setattr(gpu_measurements, "RUN_COUNT", 1)
    monkeypatch.setattr(gpu_measurements, "FRAME_SIZE", (128, 96))
    content = write_dataset(tmp_path, 2)
    content["categories"][1]["name"] = "decoy"
    save_annotations(tmp_path, content)
    output = tmp_path / "output"
    arguments = ["-o", output, "-m", red_box_bundle, "--coco", tmp_path, tmp_path / "set.json"]
    assert gpu_check.main(list(map(str, arguments))) == 1

    steps = json.loads(Path(output, "report.json").read_text())["steps"]
    errors = {name: step["error"].split(":")[0] for name, step in steps.items() if "error" in step}
    sanitizer_steps = [name for name in steps if name.startswith(("memcheck", "racecheck"))]
    assert len(sanitizer_steps) == 4
    assert errors == dict.fromkeys(sanitizer_steps, "FileNotFoundError") | {
        "video tests": "TimeoutExpired"
    }
    assert all(steps[name]["ok"] for name in ("doctor", "segment bundle", "accuracy bundle"))
    latency = steps["latency bundle"]
    assert latency["is_captured"] and latency["engines_ms"] > 0 < latency["spans_ms"]["post/nms"]
