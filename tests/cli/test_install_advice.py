"""What pip installs, and what `doctor` and import errors advise, on each kind of machine."""

import platform
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from maskrt import MaskrtError
from maskrt.core import environment
from maskrt.core.errors import require_extra
from maskrt.runtime import diagnosis

JETPACK_6, JETPACK_7 = (36, 4), (38, 2)
JETPACK_TENSORRT = dict.fromkeys(("tensorrt", "tensorrt-lean", "tensorrt-dispatch"), "10.3.0")


@pytest.fixture
def fake_machine(monkeypatch, tmp_path):
    def configure_machine(packages, l4t=None, driver=None, online_cores="0-11"):
        monkeypatch.setattr(environment, "find_packages", lambda: packages)
        monkeypatch.setattr(environment, "query_driver_cuda_version", lambda: driver)
        monkeypatch.setattr(environment, "TEGRA_RELEASE", tmp_path / "release")
        monkeypatch.setattr(diagnosis, "CPU_DIRECTORY", tmp_path)
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "machine", lambda: "aarch64" if l4t else "x86_64")
        (tmp_path / "present").write_text("0-11\n")
        (tmp_path / "online").write_text(f"{online_cores}\n")
        if l4t:
            (tmp_path / "release").write_text(f"# R{l4t[0]} (release), REVISION: {l4t[1]}.3\n")

    return configure_machine


@pytest.mark.parametrize(
    ("extra", "packages", "l4t", "driver", "expected"),
    [
        ("cuda", {}, None, None, '".[cuda13]"'),
        ("cuda", {}, None, 12, '".[cuda12]"'),
        ("cuda", {}, None, 14, '".[cuda13]"'),
        ("cuda", {"onnxruntime-gpu": "1.23.2"}, None, 13, '".[cuda12]"'),
        ("cuda", {"tensorrt-cu13": "11.0"}, None, 12, '".[cuda12]"'),
        ("cuda", {}, JETPACK_6, None, '".[cuda12]"'),
        ("cuda", {}, JETPACK_7, None, '".[cuda13]"'),
        ("tensorrt", {}, None, 13, '".[tensorrt]"'),
        ("tensorrt", {"cupy-cuda12x": "14.0"}, None, 13, '".[cuda12]" tensorrt-cu12'),
        ("tensorrt", {}, JETPACK_6, 12, "--system-site-packages"),
        ("rtx", {}, None, 12, '".[cuda12]" tensorrt-rtx-cu12'),
        ("serve", {}, JETPACK_6, 12, '".[serve]"'),
    ],
)
def test_import_errors_advise_the_installed_cuda_version(
    fake_machine, extra, packages, l4t, driver, expected
):
    fake_machine(packages, l4t, driver)
    with pytest.raises(MaskrtError) as raised, require_extra(extra):
        raise ModuleNotFoundError(name="library")
    assert str(raised.value).endswith(expected)


def test_doctor_accepts_the_packages_that_jetpack_installs(run_cli, fake_machine):
    packages = {"cupy-cuda12x": "13.6.0", "onnxruntime": "1.18.1", **JETPACK_TENSORRT}
    fake_machine(packages, JETPACK_6, online_cores="0-7")
    output = run_cli("doctor")
    assert "JetPack 6 (L4T 36.4)" in output and "cuda13" not in output


@pytest.mark.parametrize(
    ("packages", "l4t", "fix"),
    [
        ({"cupy-cuda13x": "14.0"}, JETPACK_6, 'pip install ".[cuda12]"'),
        ({"nvidia-cublas-cu12": "12.9"}, JETPACK_6, "pip uninstall -y nvidia-cublas-cu12"),
        ({"onnxruntime": "1.23.2", "onnxruntime-gpu": "1.27.0"}, None, '"onnxruntime-gpu<1.27"'),
    ],
)
def test_doctor_advises_builds_for_cuda_12(run_cli, fake_machine, packages, l4t, fix):
    fake_machine(packages | JETPACK_TENSORRT, l4t, driver=12)
    lines = run_cli("doctor", status=1).splitlines()
    index = next(index for index, line in enumerate(lines) if "PROBLEM" in line)
    assert lines[index + 1].endswith(fix)


@pytest.mark.parametrize("version", ["1.19.0", "1.23.2", "1.26.0"])
def test_doctor_names_an_aborting_onnx_runtime_without_importing_it(
    run_cli, fake_machine, monkeypatch, version
):
    packages = {"onnxruntime": version, **JETPACK_TENSORRT}
    fake_machine(packages, JETPACK_6)
    assert f"onnxruntime {version} can abort" in run_cli("doctor", status=0)
    fake_machine(packages, JETPACK_6, online_cores="0-7")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    output = run_cli("doctor", status=1)
    assert f"PROBLEM: onnxruntime {version} can abort" in output and "import" not in output


def test_a_package_in_the_virtual_environment_hides_the_system_copy(tmp_path, monkeypatch):
    for version in ("1.0", "2.0"):
        directory = tmp_path / version / f"some_library-{version}.dist-info"
        directory.mkdir(parents=True)
        (directory / "METADATA").write_text(f"Name: Some_Library\nVersion: {version}\n")
        monkeypatch.syspath_prepend(directory.parent)
    assert environment.find_packages()["some-library"] == "2.0"


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
@pytest.mark.parametrize("python_version", ["3.10", "3.12"])
@pytest.mark.parametrize("kernel", ["5.15.148-tegra", "6.8.12-rt-tegra", "6.8.0-51-generic"])
def test_jetson_gets_no_cuda_wheels_and_no_aborting_onnx_runtime(kernel, python_version, extra):
    toml = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = map(
        Requirement, project["dependencies"] + project["optional-dependencies"][extra]
    )
    machine = {"platform_release": kernel, "python_version": python_version}
    onnx_runtime, cupy = (
        requirement
        for requirement in requirements
        if requirement.name.startswith(("cupy", "onnxruntime"))
        and requirement.marker.evaluate(machine)
    )
    is_jetson = "tegra" in kernel
    assert cupy.extras == (set() if is_jetson else {"ctk"})
    aborting_versions = onnx_runtime.specifier.filter(f"1.{minor}.0" for minor in range(19, 27))
    assert any(aborting_versions) != is_jetson
