"""Device and pinned allocations, and memory pools."""

import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

from support.fake_cupy.streams import (
    CudaError,
    counters,
    device_lock,
    get_current_stream,
    is_complete,
    pending_pinned,
)

_ALIGNMENT = 512  # as in CuPy's pool
_allocations = weakref.WeakValueDictionary()
_thread_state = threading.local()


class Allocation:
    def __init__(self, size, is_pinned=False):
        get_current_stream().reject_in_capture("allocation")
        counters["pinned_allocations" if is_pinned else "device_allocations"] += 1
        block = np.full(size + _ALIGNMENT, 0xCD, np.uint8)  # memory from a pool is not cleared
        start = -block.ctypes.data % _ALIGNMENT
        self.bytes = block[start : start + size]
        self.address = block.ctypes.data + start
        self.is_pinned = is_pinned
        self.is_freed = False
        self.last_write = 0, 0
        self.last_reads = {}
        self._unpublished = None  # pinned memory as the device has written it
        self._pending_reads = []
        with device_lock:
            _allocations[self.address] = self

    def access(self, stamp, start, stop, is_write):
        """Those bytes as the device sees them."""
        if not self.is_pinned:
            return self.bytes[start:stop]
        pending_pinned.add(self)
        if is_write and self._unpublished is None:
            self._unpublished = self.bytes.copy()
        if self._unpublished is not None:
            return self._unpublished[start:stop]
        self._pending_reads.append((stamp, start, self.bytes[start:stop].copy()))
        return self.bytes[start:stop]

    def publish(self):
        """After a synchronisation, show the host what has completed."""
        if self._unpublished is not None and is_complete(self.last_write):
            self.bytes[:] = self._unpublished
            self._unpublished = None
        finished = [read for read in self._pending_reads if is_complete(read[0])]
        self._pending_reads = [read for read in self._pending_reads if not is_complete(read[0])]
        if self._unpublished is None and not self._pending_reads:
            pending_pinned.discard(self)
        for _, start, data in finished:
            if not np.array_equal(self.bytes[start : start + len(data)], data):
                raise CudaError("the host changed pinned memory before the device had read it")

    def free(self):
        self.is_freed = True


class Owner:
    """The base of every array on an allocation. `release` runs once the last of them is gone."""

    def __init__(self, allocation, release):
        self.allocation = allocation
        self.__array_interface__ = allocation.bytes.__array_interface__
        weakref.finalize(self, release, allocation).atexit = False


def find_allocation(address):
    with device_lock:
        for allocation in list(_allocations.values()):
            if allocation.address <= address < allocation.address + len(allocation.bytes):
                return allocation
    return None


def allocate_device(size):
    """From the current allocator. The default one recycles memory that a graph may still use."""
    if allocator := getattr(_thread_state, "allocator", None):
        return allocator(size)
    return Owner(Allocation(size), Allocation.free)


def alloc_pinned_memory(size):
    return np.asarray(Owner(Allocation(size, is_pinned=True), Allocation.free))


class MemoryPool:
    def __init__(self):
        self._free_lists = defaultdict(list)
        weakref.finalize(self, _free_unused, self._free_lists).atexit = False

    def malloc(self, size):
        free_list = self._free_lists[size]
        return Owner(free_list.pop() if free_list else Allocation(size), free_list.append)


def _free_unused(free_lists):
    for free_list in free_lists.values():
        for allocation in free_list:
            allocation.free()


@contextmanager
def using_allocator(allocator):
    previous = getattr(_thread_state, "allocator", None)
    _thread_state.allocator = allocator
    try:
        yield
    finally:
        _thread_state.allocator = previous
