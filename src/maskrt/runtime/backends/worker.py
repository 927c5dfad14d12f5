"""The one thread that may run a GPU model's engines."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from maskrt.core.errors import MaskrtError

T = TypeVar("T")


class _Task:
    """Lighter than a `Future`, whose hand-off would cost as much as a frame's kernels."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments
        self.result: Any = None
        self.error: BaseException | None = None
        self.pending = threading.Lock()
        self.pending.acquire()


class Worker:
    """The thread ends when this object is collected."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._process_id = os.getpid()
        threading.Thread(target=_serve, args=[self._tasks], name="maskrt-gpu", daemon=True).start()
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def require_same_process(self) -> None:
        if os.getpid() != self._process_id:
            raise MaskrtError(
                f"this GPU model was loaded in process {self._process_id}, and CUDA cannot be used "
                "after fork; load the model in each child, or start children with spawn"
            )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` on the worker thread, and wait for its result or its error."""
        task = _Task(function, arguments)
        self._tasks.put(task)
        task.pending.acquire()
        if task.error:
            raise task.error
        return task.result


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        try:
            task.result = task.function(*task.arguments)
        except BaseException as error:
            task.error = error
        pending = task.pending
        del task  # an idle thread must not keep its model alive
        pending.release()
