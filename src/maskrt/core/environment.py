"""The installed packages and CUDA version, found without importing any GPU library."""

import ctypes
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_OLDEST_CUDA = 12  # the major versions that have an extra
_NEWEST_CUDA = 13
_FIRST_CUDA_13_L4T = 38
_FIRST_CUDA_13_ONNX_RUNTIME = "1.27"


def find_packages() -> dict[str, str]:
    """Versions by normalized name. Of two copies, the one that Python imports is listed."""
    packages: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
        packages.setdefault(name, distribution.version)
    return packages


def parse_version(version: str) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def read_l4t_release() -> tuple[int, int] | None:
    """The major and minor release of Jetson Linux (L4T); None on any other machine."""
    text = TEGRA_RELEASE.read_text() if TEGRA_RELEASE.exists() else ""
    match = re.search(r"R(\d+).*REVISION: (\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def get_cuda_builds(packages: Mapping[str, str]) -> dict[str, int]:
    """The CUDA major version that each GPU package was built for."""
    pattern = re.compile(r"(?:cupy-cuda|tensorrt(?:-rtx)?-cu)(\d+)x?")
    builds = {match[0]: int(match[1]) for match in map(pattern.fullmatch, packages) if match}
    if version := packages.get("onnxruntime-gpu"):
        is_recent = parse_version(version) >= parse_version(_FIRST_CUDA_13_ONNX_RUNTIME)
        builds["onnxruntime-gpu"] = 13 if is_recent else 12
    return builds


def query_driver_cuda_version() -> int | None:
    """The newest CUDA major version that the NVIDIA driver supports; None without a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def select_cuda_version() -> int:
    """The CUDA major version to install packages for.

    On Jetson it is JetPack's. Elsewhere it is that of the installed GPU packages, if the driver
    supports it, and otherwise the newest that the driver supports.
    """
    if release := read_l4t_release():
        return 13 if release[0] >= _FIRST_CUDA_13_L4T else 12
    limit = min(query_driver_cuda_version() or _NEWEST_CUDA, _NEWEST_CUDA)
    builds = get_cuda_builds(find_packages()).values()
    return max([version for version in builds if version <= limit] or [limit, _OLDEST_CUDA])


def format_install_advice(extra: str) -> str:
    """How to install `extra` on this machine. "cuda" stands for `cuda12` or `cuda13`."""
    arguments = f'".[{extra}]"'
    if extra == "tensorrt" and read_l4t_release():
        return (
            "use JetPack's own: run sudo apt install nvidia-jetpack, and create the environment "
            "with python3 -m venv --system-site-packages"
        )
    if extra == "cuda":
        arguments = f'".[cuda{select_cuda_version()}]"'
    elif extra in ("tensorrt", "rtx") and (version := select_cuda_version()) != _NEWEST_CUDA:
        package = "tensorrt-rtx" if extra == "rtx" else "tensorrt"
        arguments = f'".[cuda{version}]" {package}-cu{version}'
    return f"in maskrt's source directory run: pip install {arguments}"


def format_onnx_runtime_gpu_requirement() -> str:
    """The pip argument for the onnxruntime-gpu build that suits this machine's CUDA version."""
    if select_cuda_version() == 13:
        return "onnxruntime-gpu"
    return f'"onnxruntime-gpu<{_FIRST_CUDA_13_ONNX_RUNTIME}"'
