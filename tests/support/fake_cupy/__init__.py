"""A strict fake of CuPy: arrays are NumPy's, and kernels run on the CPU under sanitizers.

It rejects what a GPU would, or would silently get wrong. tests/runtime/test_fake_cuda.py shows
each rule. `counters` has the numbers of synchronisations, graph launches and allocations.
"""

from types import SimpleNamespace

import numpy as np

from support.fake_cupy import memory, streams
from support.fake_cupy.arrays import (
    asarray,
    asnumpy,
    empty,
    empty_like,
    from_dlpack,
    ndarray,
    wrap_function,
    zeros,
)
from support.fake_cupy.kernels import RawKernel, parse_signatures
from support.fake_cupy.streams import CudaError, counters

__all__ = [
    "CudaError",
    "RawKernel",
    "asarray",
    "asnumpy",
    "counters",
    "cuda",
    "empty",
    "empty_like",
    "from_dlpack",
    "ndarray",
    "parse_signatures",
    "zeros",
]


class Device:
    def __init__(self, device_id):
        assert device_id == 0

    def use(self):
        return self

    __enter__ = use

    def __exit__(self, *error):
        pass


cuda = SimpleNamespace(
    Device=Device,
    Event=streams.Event,
    MemoryPool=memory.MemoryPool,
    Stream=streams.Stream,
    alloc_pinned_memory=memory.alloc_pinned_memory,
    get_current_stream=streams.get_current_stream,
    get_elapsed_time=streams.get_elapsed_time,
    using_allocator=memory.using_allocator,
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda device: {"name": b"Fake", "major": 8, "minor": 6},
        driverGetVersion=lambda: 13000,
    ),
)


def __getattr__(name):
    if name.startswith("_") or name in ("bincount", "unique", "nonzero", "flatnonzero", "linalg"):
        raise AttributeError(name)  # in CuPy these wait for the GPU
    return wrap_function(getattr(np, name))
