"""Describes the hardware and package versions of a benchmark run."""

import platform
import re
from pathlib import Path

from maskrt.core.environment import find_packages
from maskrt.core.threads import get_cpu_count

_PACKAGES = re.compile(r"maskrt|numpy|numba|onnxruntime(-gpu)?|cupy.*|tensorrt(-rtx)?(-cu\d+)?")


def get_hardware() -> dict[str, str]:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = cpuinfo_path.exists() and re.search(r"model name\s*:\s*(.+)", cpuinfo_path.read_text())
    cpu_name = match[1] if match else platform.processor() or platform.machine()
    return {
        "cpu": f"{get_cpu_count()} x {cpu_name}",
        "system": f"{platform.system()} {platform.machine()}",
    }


def get_versions() -> dict[str, str]:
    packages = {
        name: version
        for name, version in sorted(find_packages().items())
        if _PACKAGES.fullmatch(name)
    }
    return {"python": platform.python_version(), **packages}
