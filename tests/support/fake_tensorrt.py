"""A strict fake of TensorRT, backed by ONNX Runtime. Passing against it is not a TensorRT run.

It has only what maskrt calls, and a test compares every signature with the real packages'.
"""

import enum
import json

import onnx

from maskrt.export.bundling.assembly import describe_tensors
from support.fake_cupy.streams import find_stream
from support.fake_engine import FakeEngine

__version__ = "10.3.0"
builds = []  # each network's name
plugin_namespaces = []


def init_libnvinfer_plugins(logger, namespace):
    plugin_namespaces.append(namespace)
    return True


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 1


class DynamicShapesKernelSpecializationStrategy(enum.IntEnum):
    EAGER = 1


ComputeCapability = enum.IntEnum("ComputeCapability", "SM80 SM86 SM89 SM120 SM121")


class ILogger:
    class Severity(enum.IntEnum):
        ERROR = 1


class IProgressMonitor:
    pass


class INetworkDefinition:
    pass


class OnnxParser:
    def __init__(self, network, logger):
        assert plugin_namespaces, "a graph that needs a standard plugin would not parse"
        self._network = network

    def parse(self, model):
        self._network.onnx = model
        return True


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        assert all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self._shapes[input] = min, max


class ITimingCache:
    def __init__(self, data):
        self._data = data

    def serialize(self):
        return self._data + b"+"


class IBuilderConfig:
    __slots__ = "_profile", "_timings", "num_compute_capabilities", "progress_monitor"

    def add_optimization_profile(self, profile):
        self._profile = profile

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return not cache._data.strip(b"+")

    def get_timing_cache(self):
        return self._timings

    def set_compute_capability(self, compute_capability, index):
        assert index < self.num_compute_capabilities


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        builds.append(onnx.load_from_string(network.onnx).graph.name)
        config.progress_monitor.phase_start("Building", None, 1)
        assert config.progress_monitor.step_complete("Building", 0)
        config.progress_monitor.phase_finish("Building")
        return json.dumps([__version__, config._profile._shapes]).encode() + b"\n" + network.onnx


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        header, _, graph = serialized_engine.partition(b"\n")
        version, shapes = json.loads(header)
        if version != __version__:
            self._logger.log(ILogger.Severity.ERROR, "the plan is of another version")
            return None
        return ICudaEngine(graph, shapes)


class IRuntimeConfig:
    __slots__ = ("dynamic_shapes_kernel_specialization_strategy",)


class ICudaEngine:
    def __init__(self, graph, shapes):
        self._graph = graph
        self._shapes = shapes

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        graph = onnx.load_from_string(engine._graph).graph
        self._bounds = engine._shapes
        self._engine = FakeEngine(engine._graph)
        self._tensors = {
            tensor.name: tensor for tensor in describe_tensors([*graph.input, *graph.output])
        }
        self._shapes = {}
        self._addresses = {}
        self._dynamic_sizes = {}

    def set_input_shape(self, name, shape):
        min_shape, max_shape = self._bounds[name]
        if len(shape) != len(min_shape) or not all(
            a <= b <= c for a, b, c in zip(min_shape, shape, max_shape, strict=True)
        ):
            return False
        self._shapes[name] = shape
        self._dynamic_sizes |= dict(zip(self._tensors[name].shape, shape, strict=True))
        return True

    def get_tensor_shape(self, name):
        return [
            self._dynamic_sizes.get(size, -1) if isinstance(size, str) else size
            for size in self._tensors[name].shape
        ]

    def set_tensor_address(self, name, memory):
        if name not in self._tensors or memory % 256:
            return False
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        is_ready = (
            self._addresses.keys() == self._tensors.keys()
            and self._shapes.keys() == self._bounds.keys()
        )
        if not (is_ready and stream_handle):
            return False
        bindings = {
            name: (self._addresses[name], tuple(self.get_tensor_shape(name)), tensor.dtype)
            for name, tensor in self._tensors.items()
        }
        self._engine.enqueue(find_stream(stream_handle), bindings)
        return True
