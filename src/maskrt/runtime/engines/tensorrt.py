"""Runs a TensorRT or TensorRT-RTX engine."""

from collections.abc import Mapping
from typing import Any

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Graph
from maskrt.kernels.device import get_cuda_device
from maskrt.runtime.engines.building import get_logger, is_rtx
from maskrt.runtime.engines.fixed import FixedEngine, GetBuffer


class EngineLoadError(MaskrtError):
    """TensorRT cannot deserialise the engine on this machine."""


class TensorRtEngine(FixedEngine):
    def __init__(
        self, trt: Any, plan: bytes, graph: Graph, sizes: Mapping[str, int], get_buffer: GetBuffer
    ) -> None:
        super().__init__(graph, sizes, get_buffer)
        # Each object must outlive the next. Host code in an engine stays disabled (the default).
        self._logger = get_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise EngineLoadError(f"TensorRT rejected the engine: {self._logger.pop_errors()}")
        if is_rtx(trt):
            # By default a capture records a generic kernel while the specialised one compiles.
            self._config = self._engine.create_runtime_config()
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            self._context = self._engine.create_execution_context(self._config)
        else:
            self._context = self._engine.create_execution_context()
        self._check_success(self._context is not None, "create an execution context")
        for name, buffer in self.inputs.items():
            self._check_success(
                self._context.set_input_shape(name, buffer.shape), f"set the shape of {name}"
            )
        for name, buffer in (self.inputs | self.outputs).items():
            shape = tuple(self._context.get_tensor_shape(name))
            self._check_success(
                shape == buffer.shape, f"bind {name} as {buffer.shape}; its shape is {shape}"
            )
            self._check_success(
                self._context.set_tensor_address(name, buffer.data.ptr), f"bind {name}"
            )
        self._stream = get_cuda_device().xp.cuda.get_current_stream()
        self.enqueue()  # the first run allocates and compiles, which cannot be captured

    def enqueue(self) -> None:
        self._check_success(self._context.execute_async_v3(self._stream.ptr), "run the engine")

    def _check_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise MaskrtError(f"TensorRT cannot {action}: {self._logger.pop_errors()}")
