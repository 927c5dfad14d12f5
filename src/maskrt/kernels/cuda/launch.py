"""Compiles the .cu files on first use, and launches their kernels on the current stream."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from maskrt.kernels.device import get_cuda_device

BLOCK = 256  # threads per block; a macro in the .cu files
OPTIONS = ("--std=c++17", f"-DBLOCK={BLOCK}")
_HEADERS = "common.cuh", "batch.cuh", "paste.cuh"


def read_source(file: str) -> str:
    """The shared headers, followed by the text of `file`.cu."""
    directory = files("maskrt.kernels.cuda")
    return "\n".join((directory / name).read_text("utf-8") for name in (*_HEADERS, f"{file}.cu"))


@cache
def _get_kernel(cupy: Any, file: str, name: str) -> Any:
    return cupy.RawKernel(read_source(file), name, options=OPTIONS)


def count_blocks(thread_count: int) -> int:
    return max(-(-thread_count // BLOCK), 1)


def launch_kernel(file: str, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
    """Pass Python ints and floats as 32-bit int and float; CuPy would pass them as 64 bits."""
    scalar_types = {int: np.int32, float: np.float32}
    converted = tuple(
        scalar_types[type(value)](value) if type(value) in scalar_types else value
        for value in arguments
    )
    _get_kernel(get_cuda_device().xp, file, name)(grid, (BLOCK,), converted)
