"""Streams, events and graphs.

Work runs when it is enqueued, and vector clocks record what a GPU would have guaranteed by then.
An access that CUDA would leave unordered is an error, and the host sees results only once it has
synchronised.
"""

import itertools
import threading
import time
import weakref
from collections import Counter

counters = Counter()
device_lock = threading.RLock()
pending_pinned = set()  # pinned allocations that unfinished work reads or writes

_completed = {}  # for each stream, the last operation that the host has waited for
_thread_state = threading.local()
_pointers = itertools.count(16)
_streams = weakref.WeakValueDictionary()


class CudaError(RuntimeError):
    pass


def is_complete(stamp):
    return _completed.get(stamp[0], 0) >= stamp[1]


def _merge_clock(clock, other):
    for pointer, sequence in other.items():
        clock[pointer] = max(clock.get(pointer, 0), sequence)


def _wait_on_host(clock):
    with device_lock:
        counters["synchronizations"] += 1
        _merge_clock(_completed, clock)
        for allocation in list(pending_pinned):
            allocation.publish()


def find_stream(pointer):
    return _streams[0 if pointer == 1 else pointer]


def get_current_stream():
    return getattr(_thread_state, "stream", Stream.null)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_pointers)
        self._is_blocking = not non_blocking
        self._clock = {self.ptr: 0}
        self._captured = None
        self._is_invalidated = False
        _streams[self.ptr] = self

    def use(self):
        _thread_state.stream = self
        return self

    def __enter__(self):
        vars(_thread_state).setdefault("stack", []).append(get_current_stream())
        return self.use()

    def __exit__(self, *error):
        _thread_state.stack.pop().use()

    def enqueue(self, work, reads=(), writes=()):
        """`work(stamp)` accesses those allocations. It must not keep their arrays alive."""
        if self._captured is not None:
            self._captured.append((work, reads, writes))
            return
        with device_lock:
            self._order_with_default_stream()
            self._clock[self.ptr] += 1
            work(self.check_access(reads, writes))

    def check_access(self, reads, writes):
        """Record that the running operation accesses those allocations, and give its stamp."""
        stamp = self.ptr, self._clock[self.ptr]
        for allocation in (*reads, *writes):
            if allocation.is_freed:
                raise CudaError("the work uses memory that has been freed")
            self._require_order([allocation.last_write], "another stream's write")
        for allocation in writes:
            self._require_order(allocation.last_reads.items(), "another stream's read")
            allocation.last_write = stamp
        for allocation in reads:
            allocation.last_reads[self.ptr] = stamp[1]
        return stamp

    def reject_in_capture(self, action):
        if self._captured is not None:
            self._is_invalidated = True
            raise CudaError(f"{action} is not permitted while the stream is capturing")

    def is_capturing(self):
        return self._captured is not None

    def begin_capture(self):
        if not self.ptr:
            raise CudaError("the default stream cannot be captured")
        self._captured = []
        self._is_invalidated = False

    def end_capture(self):
        operations = self._captured
        self._captured = None
        if self._is_invalidated:
            raise CudaError("the capture was invalidated by an earlier error")
        return Graph(operations)

    def record(self, event=None):
        self.reject_in_capture("recording an event for the host")
        event = event or Event()
        with device_lock:
            self._order_with_default_stream()
            event.clock = dict(self._clock)
        event.time = time.perf_counter()
        return event

    def wait_event(self, event):
        self.reject_in_capture("waiting for work outside the capture")
        with device_lock:
            _merge_clock(self._clock, event.clock)

    def synchronize(self):
        self.reject_in_capture("synchronisation")
        _wait_on_host(self._clock)

    def _order_with_default_stream(self):
        if self is Stream.null:
            for other in [stream for stream in _streams.values() if stream._is_blocking]:
                other.reject_in_capture("using the default stream")
                _merge_clock(self._clock, other._clock)
        elif self._is_blocking:
            _merge_clock(self._clock, Stream.null._clock)

    def _require_order(self, stamps, hazard):
        for stamp in stamps:
            if self._clock.get(stamp[0], 0) < stamp[1] and not is_complete(stamp):
                raise CudaError(f"no event orders this work after {hazard}")


Stream.null = Stream(null=True)


class Event:
    def __init__(self, disable_timing=False):
        self.has_timing = not disable_timing
        self.clock = {}

    def synchronize(self):
        _wait_on_host(self.clock)


def get_elapsed_time(start, end):
    if not (start.has_timing and end.has_timing and all(map(is_complete, end.clock.items()))):
        raise CudaError("the events keep no time, or have not completed")
    return 1000 * (end.time - start.time)


class Graph:
    def __init__(self, operations):
        self._operations = operations

    def launch(self, stream):
        counters["graph_launches"] += 1
        for operation in self._operations:
            stream.enqueue(*operation)
