"""ONNX Runtime on the CPU and on a GPU."""

import ctypes
import io
import logging
import os
import weakref
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from llvmlite.binding import get_host_cpu_features

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Graph
from maskrt.core.threads import get_cpu_count
from maskrt.kernels.device import get_cuda_device
from maskrt.runtime.engines.fixed import FixedEngine, GetBuffer

log = logging.getLogger(__name__)

# Part of the weights' tensor names in a graph whose INT8 weights are all within -64..64.
SEVEN_BIT_TAG = "/7-bit weights"

_CUDA = "CUDAExecutionProvider"
_START_FAILURE_MESSAGE = (
    "ONNX Runtime lists CUDA but cannot start it, and would run on the CPU; it needs cuDNN 9"
)
_PROBE_GRAPH = (
    '<ir_version: 8, opset_import: ["": 18]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
)


class CpuEngine:
    def __init__(self, graph: bytes, threads: int | None = None, optimise: bool = True) -> None:
        self._graph = graph  # the session holds these bytes too
        self._thread_count = threads
        self._optimise = optimise
        self._session = self._open_session()
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        _cpu_engines.add(self)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        session = self._session = self._session or self._open_session()
        try:
            results = session.run(None, {name: arrays[name] for name in self._inputs})
        except Exception as error:
            raise MaskrtError(f"ONNX Runtime cannot run the graph: {error}") from error
        return dict(zip(self._outputs, results, strict=True))

    def abandon_session(self) -> None:
        """After a fork its threads are gone, and destroying it would wait for them forever."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def _open_session(self) -> Any:
        options = onnxruntime.SessionOptions()
        # With 0 it pins a thread to each physical core, whatever the process's affinity mask.
        default_count = 0 if get_cpu_count() == os.cpu_count() else get_cpu_count()
        options.intra_op_num_threads = self._thread_count or default_count
        if not self._optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Each session has its own pool, and one that keeps spinning would starve the next graph.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if _needs_exact_int8_kernel(self._graph):
            options.add_session_config_entry("session.x64quantprecision", "1")
        return _create_session(self._graph, options, "CPUExecutionProvider")


def _needs_exact_int8_kernel(graph: bytes) -> bool:
    """On x86 without VNNI, the fast kernel's 16-bit sums saturate unless weights have 7 bits."""
    features = get_host_cpu_features()
    if not features.get("avx2") or features.get("avx512vnni") or features.get("avxvnni"):
        return False
    # Nodes are serialized before the weights, so the tag is near the start.
    return graph.find(SEVEN_BIT_TAG.encode(), 0, 2**20) < 0


_cpu_engines: weakref.WeakSet[CpuEngine] = weakref.WeakSet()


def _abandon_sessions() -> None:
    for engine in _cpu_engines:
        engine.abandon_session()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


class CudaEngine(FixedEngine):
    """Its own `enable_cuda_graph` stays off, so that it can be captured inside a larger graph."""

    def __init__(
        self, onnx: bytes, graph: Graph, sizes: Mapping[str, int], get_buffer: GetBuffer
    ) -> None:
        super().__init__(graph, sizes, get_buffer)
        self._file_name = graph.file
        stream = get_cuda_device().xp.cuda.get_current_stream()
        device_id = get_cuda_device().xp.cuda.runtime.getDevice()
        provider = {"device_id": str(device_id), "user_compute_stream": str(stream.ptr)}
        self._has_cpu_nodes = False
        try:
            self._session = _create_session(onnx, _make_options(sizes, False), (_CUDA, provider))
        except MaskrtError:
            self._has_cpu_nodes = True
            self._session = _create_session(onnx, _make_options(sizes, True), (_CUDA, provider))
        if _CUDA not in self._session.get_providers():
            raise MaskrtError(_START_FAILURE_MESSAGE)
        self._binding = binding = self._session.io_binding()
        for bind, buffers in (
            (binding.bind_input, self.inputs),
            (binding.bind_output, self.outputs),
        ):
            for name, buffer in buffers.items():
                bind(name, "cuda", device_id, buffer.dtype.type, buffer.shape, buffer.data.ptr)
        self._stream = stream  # assigned after the session, so that it is released after it
        self._capture_options = onnxruntime.RunOptions()
        self._capture_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.enqueue()  # it plans its memory on the first run, and allocates it on the second

    def enqueue(self) -> None:
        # Only a run that synchronises frees the pinned buffers of operators such as Concat. A
        # captured graph keeps reading them, so no such run may follow a capture that is in use.
        is_capturing = self._stream.is_capturing()
        if is_capturing and self._has_cpu_nodes:  # a replay would skip them
            raise MaskrtError(f"ONNX Runtime runs part of {self._file_name} on the CPU")
        options = self._capture_options if is_capturing else None
        try:
            self._session.run_with_iobinding(self._binding, options)
        except Exception as error:
            raise MaskrtError(f"ONNX Runtime cannot run {self._file_name}: {error}") from error


def _make_options(sizes: Mapping[str, int], allow_cpu_nodes: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, size in sizes.items():  # shape arithmetic then folds away, off the CPU
        options.add_free_dimension_override_by_name(name, size)
    if not allow_cpu_nodes:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def find_cuda_provider_error() -> str | None:
    """Why the CUDA provider cannot run; None if it can. Only trying it tells."""
    if _CUDA not in onnxruntime.get_available_providers():
        return "ONNX Runtime is the CPU build"
    from onnx.parser import parse_model

    if hasattr(onnxruntime, "preload_dlls"):  # from 1.21
        _preload_libraries()
    try:
        session = _create_session(
            parse_model(_PROBE_GRAPH).SerializeToString(), _make_options({}, True), _CUDA
        )
    except MaskrtError as error:
        return str(error)
    return None if _CUDA in session.get_providers() else _START_FAILURE_MESSAGE


@cache
def _preload_libraries() -> None:
    """CUDA and cuDNN from pip are not on the library path. It prints to stdout, which is data."""
    with redirect_stdout(io.StringIO()) as output:
        onnxruntime.preload_dlls()
    log.debug("ONNX Runtime: %s", output.getvalue())


def _create_session(onnx: bytes, options: Any, provider: Any) -> Any:
    options.log_severity_level = 4  # failures are raised; it need not print them too
    try:
        # Without the last argument a failure would silently fall back to the CPU.
        return onnxruntime.InferenceSession(onnx, options, [provider], enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise MaskrtError(f"ONNX Runtime cannot load the graph: {error}") from error
