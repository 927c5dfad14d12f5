import sys

import pytest

from maskrt.core import environment
from support import fake_cupy
from support.fake_engine import FakeEngine
from support.fake_gpu import install_tensorrt


@pytest.fixture
def run_doctor(run_cli, monkeypatch, tmp_path):
    def run_doctor(packages, release=None, status=1):
        monkeypatch.setattr(environment, "find_packages", lambda: packages)
        monkeypatch.setattr(environment, "TEGRA_RELEASE", tmp_path / "release")
        if release:
            (tmp_path / "release").write_text(
                f"# R{release[0]} (release), REVISION: {release[1]}.3, GCID: 1\n"
            )
        return run_cli("doctor", status=status)

    return run_doctor


@pytest.mark.parametrize(
    ("packages", "release", "problem", "fix"),
    [
        (
            {"onnxruntime": "1.23.0", "onnxruntime-gpu": "1.23.0"},
            None,
            "both onnxruntime and",
            "pip uninstall -y onnxruntime onnxruntime-gpu",
        ),
        (
            {"cupy-cuda12x": "14.0", "onnxruntime-gpu": "1.27.0"},
            None,
            "onnxruntime-gpu is for CUDA 13",
            "one CUDA version",
        ),
        (
            {"cupy": "14.0", "cupy-cuda12x": "14.0"},
            None,
            "are both installed",
            "pip uninstall -y cupy",
        ),
        ({}, (36, 4), "JetPack's TensorRT is not visible", "--system-site-packages"),
        ({"tensorrt": "8.6"}, (36, 3), "JetPack 6 (L4T 36.3)", "JetPack 6.1"),
        (
            {"tensorrt-cu13": "11.0"},
            (38, 2),
            "hide JetPack's own",
            "pip uninstall -y tensorrt-cu13",
        ),
    ],
)
def test_each_problem_is_followed_by_its_fix(run_doctor, packages, release, problem, fix):
    lines = run_doctor(packages, release).splitlines()
    problem_index = next(
        index for index, line in enumerate(lines) if "PROBLEM" in line and problem in line
    )
    assert fix in lines[problem_index + 1]


def test_reports_which_engines_will_run(run_doctor, cuda_on_host, monkeypatch):
    install_tensorrt(monkeypatch)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    output = run_doctor({"cupy-cuda13x": "14.0"}, status=0)
    assert "Fake, SM 86" in output and "tensorrt     ran a small engine" in output
    assert "needs a driver for CUDA 14" in run_doctor({"cupy-cuda14x": "15.0"})


def test_a_kernel_or_an_engine_that_fails_is_a_problem(run_doctor, cuda_on_host, monkeypatch):
    def fail_compilation(*arguments):
        raise OSError("libnvrtc.so.13: cannot open shared object file")

    install_tensorrt(monkeypatch)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr(FakeEngine, "compute_outputs", lambda engine, arrays: {})
    assert "a small engine gave the scores []" in run_doctor({"cupy-cuda13x": "14.0"})
    monkeypatch.setattr(fake_cupy.RawKernel, "__call__", fail_compilation)
    output = run_doctor({"cupy-cuda13x": "14.0"})
    assert "libnvrtc.so.13" in output and "cupy-cuda13x[ctk]" in output


def test_detects_a_partially_uninstalled_onnx_runtime(run_doctor, monkeypatch):
    monkeypatch.delattr("onnxruntime.InferenceSession")
    assert "pip install onnxruntime-gpu" in run_doctor({"onnxruntime-gpu": "1.27.0"})
