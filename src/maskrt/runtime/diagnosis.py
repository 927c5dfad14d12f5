"""The checks behind `maskrt doctor`. They report problems and fixes, and install nothing."""

import platform
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from maskrt.core import environment
from maskrt.core.errors import MaskrtError
from maskrt.runtime.settings import ENGINES

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_JETPACKS = {35: "5", 36: "6", 38: "7", 39: "7"}  # by L4T release
_REPORTED_PACKAGES = re.compile(
    r"maskrt|numpy|numba|onnx|onnxruntime(-gpu)?|torch|cupy.*|tensorrt(-rtx)?(-cu\d+)?"
    r"|av|fastapi|uvicorn|ray"
)
_CUPY = re.compile(r"cupy(-cuda\d+x)?")
# JetPack's own packages are tensorrt, tensorrt-lean and tensorrt-dispatch.
_TENSORRT_WHEEL = re.compile(r"tensorrt-(cu\d+.*|bindings|libs)")
_CUDA_12_WHEEL = re.compile(r"nvidia-(cublas|cuda-nvrtc|cuda-runtime|cusolver)-cu12")
_ONNX_RUNTIMES = "onnxruntime", "onnxruntime-gpu"
_REINSTALL_ONNX_RUNTIME = f"pip uninstall -y {' '.join(_ONNX_RUNTIMES)} && pip install"


class Finding(NamedTuple):
    topic: str
    text: str
    fix: str = ""
    problem: bool = False  # an installed package will not work; not set for a missing optional one


def diagnose_installation() -> Iterator[Finding]:
    packages = environment.find_packages()
    builds = environment.get_cuda_builds(packages)
    cupy_packages = list(filter(_CUPY.fullmatch, packages))
    yield Finding(
        "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    yield Finding(
        "packages",
        ", ".join(
            f"{package} {version}"
            for package, version in sorted(packages.items())
            if _REPORTED_PACKAGES.fullmatch(package)
        ),
    )
    yield from _check_conflicts(packages)
    yield from _check_jetson(packages)
    if finding := _check_arm_onnx_runtime(packages):
        yield finding
        if finding.problem:
            return  # importing it would abort this process
    try:
        from onnxruntime import InferenceSession  # noqa: F401

        from maskrt.runtime.backends.selection import find_gpu
    except ImportError as error:  # as after uninstalling one of the two wheels
        fix = _format_reinstall_fix(use_gpu="onnxruntime-gpu" in packages)
        yield Finding("cpu", f"ONNX Runtime does not import: {error}", fix, problem=True)
        return
    yield Finding("cpu", "onnxruntime will run")
    try:
        name, capability = find_gpu()
    except MaskrtError as error:
        yield Finding(
            "gpu",
            f"none: {error}",
            "check that nvidia-smi shows a GPU and a driver for that CUDA" * bool(cupy_packages),
        )
        return
    yield from _diagnose_gpu(name, capability, builds)


def _diagnose_gpu(name: str, capability: int, builds: dict[str, int]) -> Iterator[Finding]:
    from maskrt.kernels.device import get_cuda_device
    from maskrt.runtime.backends.selection import find_engine_error
    from maskrt.runtime.probes import probe_engine, probe_kernel

    driver = get_cuda_device().xp.cuda.runtime.driverGetVersion() // 1000
    yield Finding("gpu", f"{name}, SM {capability}, with a driver for CUDA {driver}")
    for package in (package for package, major in builds.items() if major > driver):
        fix = f"update the driver, or install its build for CUDA {driver}"
        yield Finding(
            "cuda", f"{package} needs a driver for CUDA {builds[package]}", fix, problem=True
        )
    try:
        probe_kernel()
    except Exception as error:  # CuPy's, NVRTC's and the driver's errors share no base class
        fix = f'pip install "cupy-cuda{environment.select_cuda_version()}x[ctk]"'
        if environment.read_l4t_release():
            fix = "sudo apt install nvidia-jetpack"
        text = f"cannot compile and launch a test kernel: {error}"
        yield Finding("kernels", text, fix, problem=True)
        return
    yield Finding("kernels", "compiled and launched a test kernel")
    for engine in ENGINES:
        if reason := find_engine_error(engine, capability):
            fix = _format_gpu_build_fix() if "CPU build" in reason else ""
            yield Finding(engine, f"will not run on the GPU: {reason}", fix)
            continue
        try:
            probe_engine(engine)
        except Exception as error:
            yield Finding(engine, f"is installed, but a small engine fails: {error}", problem=True)
        else:
            yield Finding(engine, "ran a small engine on the GPU")


def _check_conflicts(packages: Mapping[str, str]) -> Iterator[Finding]:
    if packages.keys() >= set(_ONNX_RUNTIMES):
        text = "both onnxruntime and onnxruntime-gpu are installed, and they share one directory"
        yield Finding("onnxruntime", text, _format_reinstall_fix(use_gpu=True), problem=True)
    if len(cupy_packages := list(filter(_CUPY.fullmatch, packages))) > 1:
        install_advice = environment.format_install_advice("cuda")
        fix = f"pip uninstall -y {' '.join(cupy_packages)}; {install_advice}"
        yield Finding(
            "cupy", f"{' and '.join(cupy_packages)} are both installed", fix, problem=True
        )
    builds = environment.get_cuda_builds(packages)
    if len(set(builds.values())) > 1:
        text = ", ".join(f"{name} is for CUDA {major}" for name, major in builds.items())
        fix = f"install builds for one CUDA version, here {environment.select_cuda_version()}"
        yield Finding("cuda", text, fix, problem=True)


def _check_jetson(packages: Mapping[str, str]) -> Iterator[Finding]:
    if not (release := environment.read_l4t_release()):
        return
    text = f"JetPack {_JETPACKS.get(release[0], 'unknown')} (L4T {release[0]}.{release[1]})"
    if release < (36, 4):
        fix = "upgrade to JetPack 6.1 or later, for TensorRT 10.3"
        yield Finding("jetson", text, fix, problem=True)
    else:
        yield Finding("jetson", text)
    for library, pattern in (("TensorRT", _TENSORRT_WHEEL), ("CUDA", _CUDA_12_WHEEL)):
        if wheels := list(filter(pattern.fullmatch, packages)):
            fix = f"pip uninstall -y {' '.join(wheels)}"
            yield Finding("jetson", f"{library} wheels hide JetPack's own", fix, problem=True)
    if "tensorrt" not in packages:
        fix = environment.format_install_advice("tensorrt")
        yield Finding("jetson", "JetPack's TensorRT is not visible", fix, problem=True)
    cuda_version = environment.select_cuda_version()
    for name, major in environment.get_cuda_builds(packages).items():
        if _CUPY.fullmatch(name) and major != cuda_version:
            text = f"{name} is for CUDA {major}, and this JetPack has CUDA {cuda_version}"
            fix = f"pip uninstall -y {name}; {environment.format_install_advice('cuda')}"
            yield Finding("jetson", text, fix, problem=True)


def _check_arm_onnx_runtime(packages: Mapping[str, str]) -> Finding | None:
    """Versions 1.19 to 1.26 index a table of the online cores by core ID, past its end."""
    if (platform.system(), platform.machine()) != ("Linux", "aarch64"):
        return None
    for name in packages.keys() & _ONNX_RUNTIMES:
        if (1, 19) <= environment.parse_version(packages[name]) < (1, 27):
            online, present = ((CPU_DIRECTORY / file).read_text() for file in ("online", "present"))
            text = (
                f"{name} {packages[name]} can abort when CPU cores are offline, as in some Jetson "
                f"power modes; cores {online.strip()} of {present.strip()} are online"
            )
            fix = f"{_REINSTALL_ONNX_RUNTIME} {_format_arm_requirement()}"
            return Finding("onnxruntime", text, fix, problem=online != present)
    return None


def _format_arm_requirement() -> str:
    """ONNX Runtime 1.27 needs Python 3.11, and 1.18.1 needs NumPy 1, which CuPy 14 rejects."""
    if sys.version_info < (3, 11):
        return 'onnxruntime==1.18.1 "cupy-cuda12x<14"'
    return '"onnxruntime>=1.27"'


def _format_reinstall_fix(use_gpu: bool) -> str:
    if environment.read_l4t_release():  # TensorRT serves the GPU there
        return f"{_REINSTALL_ONNX_RUNTIME} {_format_arm_requirement()}"
    requirement = environment.format_onnx_runtime_gpu_requirement() if use_gpu else "onnxruntime"
    return f"{_REINSTALL_ONNX_RUNTIME} {requirement}"


def _format_gpu_build_fix() -> str:
    """How to replace ONNX Runtime's CPU build. Jetson uses TensorRT instead."""
    return "" if environment.read_l4t_release() else _format_reinstall_fix(use_gpu=True)
