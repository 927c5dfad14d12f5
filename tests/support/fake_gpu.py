"""Puts the fakes in place of the GPU libraries."""

import importlib.util
import sys

import onnxruntime
import pytest

from maskrt.runtime.backends.selection import find_engine_error, find_gpu
from support import fake_cupy, fake_tensorrt
from support.fake_cupy.streams import find_stream
from support.fake_engine import FakeEngine


def provide_engine(engine, gpu, monkeypatch):
    """On a real GPU the real library, or else a skip; with none, its fake."""
    if gpu.xp is not fake_cupy:
        if error := find_engine_error(engine, find_gpu()[1]):
            pytest.skip(f"{engine} will not run here: {error}")
    elif engine == "onnxruntime":
        install_cuda_provider(monkeypatch)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)  # the real one needs a real GPU
    else:
        install_tensorrt(monkeypatch, "tensorrt_rtx" if engine == "rtx" else "tensorrt")
    return engine


def install_tensorrt(monkeypatch, name="tensorrt"):
    """A fresh copy of the fake, under that package's name."""
    spec = importlib.util.spec_from_file_location(name, fake_tensorrt.__file__)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


class FakeBinding:
    def __init__(self):
        self.bindings = {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self.bindings[name] = buffer_ptr, tuple(shape), element_type

    bind_output = bind_input


class FakeCudaSession:
    """A session of ONNX Runtime's CUDA provider."""

    def __init__(self, graph, provider_options, starts):
        self._engine = FakeEngine(graph)
        self._provider_options = provider_options
        self._starts = starts

    def get_providers(self):
        return ["CUDAExecutionProvider" if self._starts else "CPUExecutionProvider"]

    def io_binding(self):
        return FakeBinding()

    def run_with_iobinding(self, iobinding, run_options=None):
        stream = find_stream(int(self._provider_options["user_compute_stream"]))
        if self._provider_options.get("enable_cuda_graph") == "1":
            stream.reject_in_capture("the session's own capture")
        self._engine.enqueue(stream, iobinding.bindings)
        key = "disable_synchronize_execution_providers"
        if run_options is None or run_options.get_run_config_entry(key) != "1":
            stream.synchronize()


def install_cuda_provider(monkeypatch, starts=True):
    """Sessions on the CPU stay real."""
    open_real_session = onnxruntime.InferenceSession

    def open_session(graph, options, providers, **keywords):
        name, settings = providers[0] if isinstance(providers[0], tuple) else (providers[0], {})
        if name == "CUDAExecutionProvider":
            return FakeCudaSession(graph, settings, starts)
        return open_real_session(graph, options, providers, **keywords)

    providers = ["CUDAExecutionProvider", *onnxruntime.get_available_providers()]
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
