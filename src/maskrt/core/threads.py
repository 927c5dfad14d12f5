"""Concurrency utilities: ordered parallel map, batching, a semaphore and signal deferral."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def get_cpu_count() -> int:
    """The number of CPUs in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(function: Callable[[T], R], items: Iterable[T], threads: int = 3) -> Iterator[R]:
    """`map` on a thread pool. Unlike Executor.map, it reads ahead a bounded number of items."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def iterate_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


class WeightedSemaphore:
    """Limits the total weight of concurrent holders. A weight over `capacity` is admitted alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        # Only the holder of `_entry_lock` waits for capacity, so a large weight is not starved.
        self._entry_lock = threading.Lock()
        self._released = threading.Condition()

    @contextmanager
    def acquire(self, weight: int) -> Iterator[None]:
        with self._entry_lock, self._released:
            self._released.wait_for(lambda: not self._used or self._used + weight <= self._capacity)
            self._used += weight
        try:
            yield
        finally:
            with self._released:
                self._used -= weight
                self._released.notify()


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block exits."""
    if threading.current_thread() is not threading.main_thread():  # only it runs signal handlers
        yield
        return
    pending_signals: list[int] = []
    handlers = {
        signum: signal.signal(signum, lambda signum, _: pending_signals.append(signum))
        for signum in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])
