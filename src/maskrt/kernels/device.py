"""The device abstraction that lets one kernel wrapper run on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.tracing import trace

Array = Any  # a NumPy or a CuPy array


@dataclass(frozen=True)
class Device:
    name: str
    xp: ModuleType  # the array namespace
    download: Callable[[Array], np.ndarray]

    def upload(self, array: Array, dtype: Any = None) -> Array:
        """`array` as a C-contiguous array on this device; no copy if it is one already."""
        if self.name == "cpu" and type(array) is np.ndarray:
            return np.ascontiguousarray(array, dtype)
        source_device = get_device(array)
        if source_device.name == "cuda" and self.name == "cpu":
            array = source_device.download(array)
        elif source_device.name == "cpu" and self.name == "cuda":
            with trace("upload"):
                array = self.xp.asarray(array, dtype=dtype)
        return self.xp.ascontiguousarray(self.xp.asarray(array, dtype=dtype))

    def upload_shared(self, array: np.ndarray) -> Array:
        """Like `upload`, but synchronous, so that any stream may read it without an event."""
        if self.name == "cpu":
            return array
        with self.xp.cuda.using_allocator(None):  # a graph's pool is for temporaries
            shared = self.xp.asarray(array)
        self.xp.cuda.get_current_stream().synchronize()
        return shared

    def upload_constant(self, array: np.ndarray) -> Array:
        """Like `upload_shared`, but cached by value, so that a capture can use a small table."""
        if self.name == "cpu":
            return array
        device_id = self.xp.cuda.runtime.getDevice()
        return _upload_constant(self, device_id, array.tobytes(), array.dtype, array.shape)

    def loops(self, kernel: str) -> Any:
        """This device's module of loops for `kernel`, such as maskrt.kernels.cpu.nms."""
        return _import_loops(self.name, kernel)

    def count_rows_to_run(self, counts: Array, capacity: int) -> int:
        """The number of rows to compute. A GPU computes `capacity`, to avoid reading `counts`."""
        return int(counts.max()) if self.name == "cpu" else capacity


CPU = Device("cpu", np, np.asarray)


@cache
def _import_loops(device_name: str, kernel: str) -> ModuleType:
    return import_module(f"maskrt.kernels.{device_name}.{kernel}")


def get_cuda_device() -> Device:
    with require_extra("cuda"):
        import cupy
    return Device("cuda", cupy, _download_array)


@cache  # never evicted, because captured graphs hold the addresses
def _upload_constant(
    device: Device, device_id: int, data: bytes, dtype: np.dtype, shape: tuple[int, ...]
) -> Array:
    return device.upload_shared(np.frombuffer(data, dtype).reshape(shape))


def _download_array(array: Array) -> np.ndarray:
    with trace("download"):
        return get_cuda_device().xp.asnumpy(array)


def get_device(array: Array) -> Device:
    return get_cuda_device() if hasattr(array, "__cuda_array_interface__") else CPU


def require_shape(name: str, array: Array, *shape: int | str) -> None:
    """Validate a shape, since the loops do no bounds checks. A string matches any size."""
    is_match = len(shape) == array.ndim and all(
        isinstance(expected, str) or expected == actual
        for expected, actual in zip(shape, array.shape, strict=True)
    )
    if not is_match:
        expected_shape = ", ".join(map(str, shape))
        raise MaskrtError(f"expected {name} of shape ({expected_shape}), got {array.shape}")


def require_image(image: Array) -> None:
    require_shape("an image", image, "H", "W", 3)
    if image.dtype != np.uint8 or image.size == 0:
        raise MaskrtError(f"expected a non-empty uint8 image, got {image.dtype} {image.shape}")
