"""Times the stages that run in the current thread, and computes their E-Index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

from maskrt.core.errors import MaskrtError, require_extra

STAGES = ("pre", "backbone", "neck", "head", "post")
_MAX_PENDING_SPANS = 4096  # spans whose CUDA events have not been read
_NULL_SPAN = nullcontext()


class _Scope(NamedTuple):
    tracer: Callable[[str], AbstractContextManager[None]]  # opens a span
    path: tuple[str, ...]  # the spans that are open
    cuda: Any  # cupy.cuda, to time with events; None for the wall clock


_scope: ContextVar[_Scope | None] = ContextVar("maskrt_tracing", default=None)


class Tracer:
    """Inside `with Tracer() as tracer:`, times maskrt's models and each `with tracer("name"):`.

    With `device="cuda"` your spans are timed by CUDA events on CuPy's current stream. A maskrt
    model on a GPU always times its kernels on the device.
    """

    def __init__(self, device: str = "cpu") -> None:
        if device not in ("cpu", "cuda"):
            raise MaskrtError(f"a tracer's device must be cpu or cuda, got {device!r}")
        self._cuda = None
        if device == "cuda":
            with require_extra("cuda"):
                import cupy
            self._cuda = cupy.cuda
        self._durations_ms: dict[tuple[str, ...], float] = {}
        self._pending: list[tuple[tuple[str, ...], Any, Any, Any]] = []
        self._contexts: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Tracer:
        self._contexts.append(_enter_scope(_Scope(self, (), self._cuda)))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.pop().__exit__(None, None, None)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time a span. Spans nest, and the durations of spans with the same path are summed."""
        scope = _scope.get()
        if scope is None or scope.tracer is not self:
            scope = _Scope(self, (), self._cuda)
        path = (*scope.path, name)
        cuda = scope.cuda
        self._durations_ms.setdefault(path, 0.0)  # lists spans in start order
        with _enter_scope(_Scope(self, path, cuda)):
            start = _record_event(cuda) if cuda else perf_counter()
            try:
                yield
            finally:
                if cuda:
                    self._pending.append((path, cuda, start, _record_event(cuda)))
                else:
                    self._durations_ms[path] += 1000 * (perf_counter() - start)
        if len(self._pending) > _MAX_PENDING_SPANS:
            self._collect_pending_spans()

    def add_time(self, path: tuple[str, ...], milliseconds: float) -> None:
        self._durations_ms[path] = self._durations_ms.get(path, 0.0) + milliseconds

    def totals_ms(self) -> dict[str, float]:
        """The time in each span. `post/nms` is `nms` inside `post`, whose time includes it."""
        self._collect_pending_spans()
        return {"/".join(path): ms for path, ms in self._durations_ms.items()}

    def stages_ms(self) -> dict[str, float]:
        """The time in each of the five stages. A nested stage's time counts only for that stage."""
        self._collect_pending_spans()
        stages = dict.fromkeys(STAGES, 0.0)
        for (*ancestors, name), ms in self._durations_ms.items():
            if name in stages:
                stages[name] += ms
                if enclosing_stages := [span for span in ancestors if span in stages]:
                    stages[enclosing_stages[-1]] -= ms
        return stages

    @property
    def e_index(self) -> float:
        """The backbone's fraction of the five stages' total time."""
        return compute_e_indices(self.stages_ms())[0]

    @property
    def e_index_legacy(self) -> float:
        """Like `e_index`, but with `pre` excluded from the total."""
        return compute_e_indices(self.stages_ms())[1]

    def _collect_pending_spans(self) -> None:
        for path, cuda, start, end in self._pending:
            end.synchronize()
            self._durations_ms[path] += cuda.get_elapsed_time(start, end)
        self._pending.clear()


def compute_e_indices(stages_ms: Mapping[str, float]) -> tuple[float, float]:
    """E-Index and its legacy form."""
    backbone = stages_ms["backbone"]
    total = sum(stages_ms.values())
    if backbone <= 0:
        raise MaskrtError(
            'E-Index needs a span named "backbone", and none has run; a maskrt model runs its '
            "network as one span, so use maskrt.bench to measure its E-Index"
        )
    return backbone / total, backbone / (total - stages_ms["pre"])


def trace(name: str) -> AbstractContextManager[None]:
    """Open a span on this thread's tracer; a no-op if no tracer is active."""
    scope = _scope.get()
    return _NULL_SPAN if scope is None else scope.tracer(name)


def is_tracing() -> bool:
    return _scope.get() is not None


def add_span(path: tuple[str, ...], milliseconds: float) -> None:
    """Add an externally timed span to this thread's tracer, as a child of the open spans."""
    if (scope := _scope.get()) and isinstance(scope.tracer, Tracer):
        scope.tracer.add_time((*scope.path, *path), milliseconds)


def use_wall_clock() -> AbstractContextManager[None]:
    """Time the spans in this block on the host clock, even under `Tracer("cuda")`."""
    scope = _scope.get()
    return _enter_scope(scope._replace(cuda=None)) if scope and scope.cuda else _NULL_SPAN


def redirect_spans(
    open_span: Callable[[str], AbstractContextManager[None]] | None,
) -> AbstractContextManager[None]:
    """In this block `trace` calls `open_span`, or with None does nothing."""
    return _enter_scope(_Scope(open_span, (), None) if open_span else None)


@contextmanager
def _enter_scope(scope: _Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def _record_event(cuda: Any) -> Any:
    return cuda.get_current_stream().record(cuda.Event())  # the default event has timing disabled
