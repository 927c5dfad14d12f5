"""What the fakes of TensorRT and of ONNX Runtime's CUDA provider share."""

import threading

import numpy as np
import onnx

from maskrt.runtime.engines.onnx_runtime import CpuEngine
from support.fake_cupy.memory import find_allocation
from support.fake_cupy.streams import CudaError, counters


class FakeEngine:
    """Runs a graph on the CPU, as work on a fake stream."""

    def __init__(self, graph):
        self._engine = CpuEngine(graph, threads=1)
        self._name = (description := onnx.load_from_string(graph).graph).name
        self._output_names = [output.name for output in description.output]
        self._is_warm = False
        self._capture_thread = None

    def enqueue(self, stream, bindings):
        """`bindings` has each tensor's address, shape and dtype."""
        self._require_capture_thread()
        if not self._is_warm:
            stream.reject_in_capture("an engine's first run, which allocates,")
        self._is_warm = True
        if stream.is_capturing():
            self._capture_thread = threading.current_thread()
        allocations = {name: find_allocation(binding[0]) for name, binding in bindings.items()}
        arrays = {
            name: np.ndarray(
                shape, dtype, allocations[name].bytes, address - allocations[name].address
            )
            for name, (address, shape, dtype) in bindings.items()
        }

        def run_graph(stamp):
            self._require_capture_thread()
            counters[f"runs of {self._name}"] += 1
            for name, result in self.compute_outputs(arrays).items():
                assert result.shape == arrays[name].shape
                arrays[name][...] = result

        writes = [allocations[name] for name in self._output_names]
        stream.enqueue(run_graph, list(allocations.values()), writes)

    def compute_outputs(self, arrays):
        return self._engine(arrays)

    def _require_capture_thread(self):
        if self._capture_thread not in (None, threading.current_thread()):
            raise CudaError("a captured engine belongs to the thread that captured it")
