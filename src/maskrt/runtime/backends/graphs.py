"""Captures a pipeline's steps as CUDA graphs, and replays them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from maskrt.core.tracing import add_span, is_tracing, redirect_spans
from maskrt.kernels.batch import Batch
from maskrt.kernels.cuda.batch import CudaBatch, allocate_pinned, enqueue_timestamp
from maskrt.kernels.device import get_cuda_device
from maskrt.runtime.backends import Step

log = logging.getLogger(__name__)

_MAX_SPANS_PER_IMAGE = 32


class _SpanRecorder:
    """Replaces the tracer while a step is enqueued: the device then timestamps each span."""

    def __init__(self, timestamps: np.ndarray) -> None:
        self._timestamps = timestamps  # (spans, 2), pinned
        self._open_path: tuple[str, ...] = ()
        self._paths: list[tuple[str, ...]] = []

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        timestamps = self._timestamps[len(self._paths)]
        self._open_path += (name,)
        self._paths.append(self._open_path)
        enqueue_timestamp(timestamps, 0)
        yield
        enqueue_timestamp(timestamps, 1)
        self._open_path = self._open_path[:-1]

    def report_spans(self, repeat_count: int) -> None:
        """A repeated step leaves the timestamps of its last run, which stands for all of them."""
        timestamps = self._timestamps[: len(self._paths)].tolist()
        for path, (start, stop) in zip(self._paths, timestamps, strict=True):
            add_span(path, (stop - start) * repeat_count / 1e6)


class _CapturedStep(NamedTuple):
    graph: Any
    recorder: _SpanRecorder | None


class GraphRunner:
    """Use it on the worker thread, whose current stream is `stream`.

    Every capture happens here, at load time, when the process is least likely to disturb one.
    """

    def __init__(self, steps: Sequence[Step], batch: CudaBatch, stream: Any) -> None:
        self._batch = batch
        self._stream = stream
        self._timestamps = allocate_pinned((_MAX_SPANS_PER_IMAGE * batch.size, 2), np.uint64)
        # The graphs hold addresses of temporary arrays, which no other user of CuPy may be given.
        self._pool = get_cuda_device().xp.cuda.MemoryPool()
        self._captured: dict[tuple[str, bool], _CapturedStep] = {}
        with get_cuda_device().xp.cuda.using_allocator(self._pool.malloc):
            for step in steps:  # compiles the kernels, and fills the pool
                self._enqueue(step, is_traced=True)
            stream.synchronize()
            try:
                for is_traced in (False, True):
                    batch.arrays.clear()
                    for step in steps:
                        self._captured[step.__name__, is_traced] = self._capture(step, is_traced)
            except Exception as error:  # CuPy, ONNX Runtime and TensorRT share no base class
                log.warning("CUDA graph capture failed, so frames will be slower: %s", error)
                self._captured.clear()
        batch.arrays.clear()

    @property
    def is_captured(self) -> bool:
        return bool(self._captured)

    def run_step(self, step: Step, batch: Batch, repeat_count: int = 1) -> None:
        is_traced = is_tracing()
        captured = self._captured.get((step.__name__, is_traced))
        for _ in range(repeat_count):
            if captured:
                captured.graph.launch(self._stream)
                recorder = captured.recorder
            else:
                with get_cuda_device().xp.cuda.using_allocator(self._pool.malloc):
                    recorder = self._enqueue(step, is_traced)
        self._stream.synchronize()
        if recorder:
            recorder.report_spans(repeat_count)

    def _enqueue(self, step: Step, is_traced: bool) -> _SpanRecorder | None:
        recorder = _SpanRecorder(self._timestamps) if is_traced else None
        with redirect_spans(recorder):
            self._batch.enqueue_parameters()
            step(self._batch)
        return recorder

    def _capture(self, step: Step, is_traced: bool) -> _CapturedStep:
        self._stream.begin_capture()
        try:
            recorder = self._enqueue(step, is_traced)
        except BaseException:
            with suppress(RuntimeError):  # an invalidated capture reports the same error again
                self._stream.end_capture()
            raise
        return _CapturedStep(self._stream.end_capture(), recorder)
