"""Instance segmentation for production, on ONNX and TensorRT."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from maskrt.core.errors import MaskrtError

if TYPE_CHECKING:
    from maskrt.api import load, masks_for
    from maskrt.benchmarks.harness import bench
    from maskrt.core.masks import Masks
    from maskrt.core.tracing import Tracer
    from maskrt.instances import Instances
    from maskrt.runtime.model import Model
    from maskrt.runtime.streams import stream

__all__ = [
    "Instances",
    "MaskrtError",
    "Masks",
    "Model",
    "Tracer",
    "bench",
    "load",
    "masks_for",
    "stream",
]

# ONNX Runtime sends telemetry to Microsoft unless this is set before it is initialised.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `maskrt --help` does not wait for Numba and ONNX Runtime.
_MODULE_PATHS = {
    "Instances": "maskrt.instances",
    "Masks": "maskrt.core.masks",
    "Model": "maskrt.runtime.model",
    "Tracer": "maskrt.core.tracing",
    "bench": "maskrt.benchmarks.harness",
    "load": "maskrt.api",
    "masks_for": "maskrt.api",
    "stream": "maskrt.runtime.streams",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_PATHS:
        raise AttributeError(f"module 'maskrt' has no attribute {name!r}")
    return getattr(import_module(_MODULE_PATHS[name]), name)


def __dir__() -> list[str]:
    return __all__
