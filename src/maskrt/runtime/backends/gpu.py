"""A GPU with one worker thread and one stream. A subclass for each library loads the engines."""

import contextvars
import logging
from collections.abc import Callable, Sequence
from queue import LifoQueue
from typing import Any, Literal

import onnxruntime

from maskrt.core.call_options import CallOptions
from maskrt.core.files import compute_sha256
from maskrt.core.tracing import is_tracing
from maskrt.kernels.batch import Batch
from maskrt.kernels.cuda.batch import CudaBatch, pack_frame
from maskrt.kernels.device import Array, get_cuda_device
from maskrt.kernels.resize import ResizePlan
from maskrt.runtime.backends import Step, StepRunner, T
from maskrt.runtime.backends.graphs import GraphRunner
from maskrt.runtime.backends.staging import StagingSlot
from maskrt.runtime.backends.worker import Worker
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.building import ShapeProfile, import_tensorrt
from maskrt.runtime.engines.fixed import HEAD_ROWS, FixedEngine
from maskrt.runtime.engines.onnx_runtime import CudaEngine
from maskrt.runtime.engines.store import EngineStore
from maskrt.runtime.engines.tensorrt import EngineLoadError, TensorRtEngine
from maskrt.runtime.settings import Settings

log = logging.getLogger(__name__)

_SLOT_COUNT = 4  # batches that may be staged at once; further callers wait


class GpuBackend:
    graph_form: Literal["cpu", "gpu"] = "gpu"

    def __init__(self, settings: Settings, engine_name: str, device_name: str) -> None:
        self.device = get_cuda_device()
        self.device_name = device_name
        self.engine_name = engine_name
        self.head_rows = min(HEAD_ROWS, int(settings.max_instances))
        self.engine_hashes: list[str] = []  # of each graph or engine that has been loaded
        self._sizes = {"batch": int(settings.batch_size), "kept": self.head_rows}
        self._slots: LifoQueue[StagingSlot] = LifoQueue()
        self._worker = Worker()
        self._worker.call(self._initialize_worker, self.device.xp.cuda.runtime.getDevice())

    def open_engine(self, bundle: Bundle, role: str) -> FixedEngine:
        return self._worker.call(self._load_engine, bundle, role)

    def prepare_steps(self, steps: Sequence[Step]) -> StepRunner:
        return self._worker.call(self._capture_steps, steps)

    def process_batch(
        self,
        process: Callable[[Batch], T],
        images: Sequence[Array],
        plans: Sequence[ResizePlan],
        options: Sequence[CallOptions],
    ) -> T:
        self._worker.require_same_process()
        slot = self._slots.get()
        try:
            frames, events = slot.stage_frames(images)
        except BaseException:
            self._slots.put(slot)
            raise
        # From here the worker returns the slot, so an interrupted caller cannot free it early.
        task = self._run_batch, process, frames, plans, options, events, slot
        if is_tracing():
            return self._worker.call(contextvars.copy_context().run, *task)
        return self._worker.call(*task)

    def _initialize_worker(self, device_id: int) -> None:
        runtime = self.device.xp.cuda
        runtime.Device(device_id).use()
        # Any use of the default stream by another thread would end a blocking stream's capture.
        self._stream = runtime.Stream(non_blocking=True).use()
        self._batch = CudaBatch(self._sizes["batch"])
        for _ in range(_SLOT_COUNT):
            self._slots.put(StagingSlot(device_id))

    def _capture_steps(self, steps: Sequence[Step]) -> StepRunner:
        self._batch.set_parameters([], [])
        return GraphRunner(steps, self._batch, self._stream)

    def _run_batch(
        self,
        process: Callable[[Batch], T],
        frames: Sequence[Array],
        plans: Sequence[ResizePlan],
        options: Sequence[CallOptions],
        events: Sequence[Any],
        slot: StagingSlot,
    ) -> T:
        try:
            for event in events:
                self._stream.wait_event(event)
            self._batch.set_parameters(list(map(pack_frame, frames, plans)), options)
            return process(self._batch)
        except BaseException:
            self._stream.synchronize()  # enqueued work may still read the frames
            raise
        finally:
            self._slots.put(slot)

    def _load_engine(self, bundle: Bundle, role: str) -> FixedEngine:
        raise NotImplementedError


class OnnxRuntimeBackend(GpuBackend):
    def _load_engine(self, bundle: Bundle, role: str) -> FixedEngine:
        onnx = bundle.graph(role, "gpu")
        self.engine_hashes.append(compute_sha256(onnx) + onnxruntime.__version__)
        return CudaEngine(onnx, bundle.manifest.graphs[role], self._sizes, self._batch.get_buffer)


class TensorRtBackend(GpuBackend):
    """TensorRT, or TensorRT-RTX if `engine_name` is "rtx"."""

    def _load_engine(self, bundle: Bundle, role: str) -> FixedEngine:
        trt = import_tensorrt(rtx=self.engine_name == "rtx")
        shapes = ShapeProfile((self._sizes["batch"],) * 3, self.head_rows)
        store = EngineStore(bundle, trt, self.device_name, shapes)
        binding = bundle.manifest.graphs[role], self._sizes, self._batch.get_buffer
        plan = store.load_plan(role)
        try:
            engine = TensorRtEngine(trt, plan, *binding)
        except EngineLoadError as error:
            log.warning("Building the %s again: %s", role, error)
            plan = store.load_cached_plan(role, rejected_plan=plan)
            engine = TensorRtEngine(trt, plan, *binding)
        self.engine_hashes.append(compute_sha256(plan))
        return engine
