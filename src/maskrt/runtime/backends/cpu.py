"""ONNX Runtime on the CPU. Steps run at once, on the caller's thread."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.kernels.batch import Batch
from maskrt.kernels.cpu.batch import CpuBatch
from maskrt.kernels.device import CPU
from maskrt.kernels.resize import ResizePlan
from maskrt.runtime.backends import Step, StepRunner, T
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines import Engine
from maskrt.runtime.engines.onnx_runtime import CpuEngine


class CpuBackend:
    device = CPU
    device_name = "the CPU"
    engine_name = "onnxruntime"
    graph_form: Literal["cpu", "gpu"] = "cpu"
    engine_hashes: Sequence[str] = ()
    head_rows = 128  # a head's memory grows by megabytes with each box

    def __init__(self, thread_count: int | None = None) -> None:
        self._thread_count = thread_count

    def open_engine(self, bundle: Bundle, role: str) -> Engine:
        return CpuEngine(bundle.graph(role, "cpu"), self._thread_count)

    def prepare_steps(self, steps: Sequence[Step]) -> StepRunner:
        return self

    def run_step(self, step: Step, batch: Batch, repeat_count: int = 1) -> None:
        for _ in range(repeat_count):
            step(batch)

    def process_batch(
        self,
        process: Callable[[Batch], T],
        images: Sequence[np.ndarray],
        plans: Sequence[ResizePlan],
        options: Sequence[CallOptions],
    ) -> T:
        return process(CpuBatch(images, plans, options))
