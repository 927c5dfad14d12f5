"""Builds engines with one code path for TensorRT 10.3 and later, 11 and RTX.

Networks are strongly typed, so the graph determines the precision, not a builder flag.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.files import write_atomically
from maskrt.core.manifest import Graph
from maskrt.core.progress import show_progress
from maskrt.runtime.engines.fixed import HEAD_ROWS, resolve_shape

log = logging.getLogger(__name__)

MIN_TENSORRT_VERSION = 10, 3
# The GPUs that an RTX engine targets, by compute capability. Turing lacks an FP32 matmul there.
RTX_GPUS = {
    80: "A100, A30",
    86: "RTX 30, A10, A40",
    89: "RTX 40, L4, L40",
    120: "RTX 50",
    121: "DGX Spark",
}


class ShapeProfile(NamedTuple):
    """The minimum, optimal and maximum batch size, and the maximum instances per image."""

    batch: tuple[int, int, int]
    kept: int

    def covers(self, other: ShapeProfile) -> bool:
        return (
            self.batch[0] <= other.batch[0]
            and other.batch[2] <= self.batch[2]
            and other.kept <= self.kept
        )


def import_tensorrt(rtx: bool) -> Any:
    with require_extra("rtx" if rtx else "tensorrt"):
        trt = import_module("tensorrt_rtx" if rtx else "tensorrt")
    if not rtx and tuple(map(int, trt.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
        raise MaskrtError(
            f"TensorRT {trt.__version__} is too old; maskrt needs 10.3 (JetPack 6.1) or later"
        )
    return trt


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


@cache  # TensorRT keeps the first logger that it is given for the whole process
def get_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        errors: tuple[str, ...] = ()

        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors = (*self.errors[-2:], message)

        def pop_errors(self) -> str:
            message = "; ".join(self.errors)
            self.errors = ()
            return message or "no error was logged"

    logger = Logger()
    # The parser and the runtime look up standard plugins, as for RoiAlign, only once registered.
    trt.init_libnvinfer_plugins(logger, "")
    return logger


def build_engine(
    trt: Any, onnx_bytes: bytes, graph: Graph, shapes: ShapeProfile, timing_cache_path: Path
) -> bytes:
    """Build a serialised engine. TensorRT's timing cache persists in `timing_cache_path`."""
    logger = get_logger(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # raised by the bindings when the builder is null
        raise MaskrtError(
            f"TensorRT cannot start: {logger.pop_errors()}; see maskrt doctor"
        ) from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx_bytes):
        errors = (parser.get_error(index) for index in range(min(parser.num_errors, 3)))
        details = "; ".join(
            f"node {error.node_name()} ({error.node_operator()}): {error.desc()}"
            for error in errors
        )
        raise MaskrtError(f"TensorRT cannot read {graph.file}: {details}")

    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for tensor in graph.inputs:
        bounds = zip(shapes.batch, (1, min(shapes.kept, HEAD_ROWS), shapes.kept), strict=True)
        profile.set_shape(
            tensor.name,
            *(
                resolve_shape(tensor, {"batch": batch, "kept": kept_count})
                for batch, kept_count in bounds
            ),
        )
    config.add_optimization_profile(profile)
    config.progress_monitor = monitor = _create_progress_monitor(trt, graph.file)
    if is_rtx(trt):  # RTX selects kernels at run time, so it has no timing cache
        config.num_compute_capabilities = len(RTX_GPUS)
        for index, capability in enumerate(RTX_GPUS):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index)
    else:
        timing_cache = config.create_timing_cache(
            timing_cache_path.read_bytes() if timing_cache_path.exists() else b""
        )
        if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
            timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, ignore_mismatch=False)
    try:
        plan = builder.build_serialized_network(network, config)
    finally:
        monitor.close()
    if plan is None:
        raise MaskrtError(f"TensorRT cannot build {graph.file}: {logger.pop_errors()}")
    if not is_rtx(trt):
        # The cache only speeds up later builds, so a failed write is ignored.
        with suppress(OSError), write_atomically(timing_cache_path) as partial_path:
            partial_path.write_bytes(bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


def _create_progress_monitor(trt: Any, name: str) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            super().__init__()
            self.bars: dict[str, tqdm] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if len(self.bars) < 2:  # deeper phases are too short to display
                self.bars[phase_name] = show_progress(
                    range(num_steps), f"{name}: {phase_name}", "steps"
                )

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in self.bars:
                self.bars[phase_name].update(step + 1 - self.bars[phase_name].n)
            return True

        def phase_finish(self, phase_name: str) -> None:
            if phase_name in self.bars:
                self.bars.pop(phase_name).close()

        def close(self) -> None:
            for phase_name in list(self.bars):
                self.phase_finish(phase_name)

    return Monitor()
