"""Device arrays. Every operation on them is enqueued, so that it is ordered and can be captured."""

from types import SimpleNamespace

import numpy as np

from support.fake_cupy.memory import Owner, allocate_device, find_allocation
from support.fake_cupy.streams import counters, find_stream, get_current_stream


def get_owner(array):
    while not isinstance(array, Owner):
        array = array.base
    return array


def get_raw_view(array):
    """A NumPy view that, like a pointer in a captured graph, does not keep `array` allocated."""
    return _view_like(array, get_owner(array).allocation.bytes)


def _view_like(array, buffer, array_type=np.ndarray):
    offset = array.ctypes.data - buffer.ctypes.data if array.size else 0
    return np.ndarray.__new__(array_type, array.shape, array.dtype, buffer, offset, array.strides)


def _unwrap(value, owners):
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, owners) for item in value)
    if isinstance(value, ndarray):
        owners.append(get_owner(value))
        return get_raw_view(value)
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array was mixed with device arrays")
    return value


def _enqueue_in_place(function, target, arguments, keywords):
    owners = []
    arguments = _unwrap(arguments, owners)
    keywords = {name: _unwrap(value, owners) for name, value in keywords.items()}
    reads = [owner.allocation for owner in owners]
    writes = [get_owner(target).allocation]
    get_current_stream().enqueue(lambda _: function(*arguments, **keywords), reads, writes)
    return target


def wrap_function(function):
    def run_operation(*arguments, **keywords):
        if (out := keywords.get("out")) is not None:
            target = out[0] if isinstance(out, tuple) else out
            return _enqueue_in_place(function, target, arguments, keywords)
        owners = []
        raw_arguments = _unwrap(arguments, owners)
        raw_keywords = {name: _unwrap(value, owners) for name, value in keywords.items()}

        def compute_result():
            with np.errstate(all="ignore"):  # a GPU raises no floating-point warning
                return function(*raw_arguments, **raw_keywords)

        result = compute_result()  # during a capture, only its shape and dtype mean anything
        if not isinstance(result, np.ndarray | np.generic):
            return result
        for owner in owners:
            if np.may_share_memory(result, owner.allocation.bytes):
                return _view_like(result, np.asarray(owner), ndarray)
        stream = get_current_stream()
        target = empty(result.shape, result.dtype)
        raw_target = get_raw_view(target)
        get_result = compute_result if stream.is_capturing() else lambda: result
        reads = [owner.allocation for owner in owners]
        writes = [get_owner(target).allocation]
        stream.enqueue(lambda _: np.copyto(raw_target, get_result()), reads, writes)
        return target

    return run_operation


def _read_on_host(name):
    return lambda self: getattr(asnumpy(self), name)()


class ndarray(np.ndarray):
    __cuda_array_interface__ = property(lambda self: self.__array_interface__)
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data, device_id=0))
    __bool__, __int__, __float__, item, tolist = map(
        _read_on_host, ("__bool__", "__int__", "__float__", "item", "tolist")
    )
    argmax = wrap_function(np.ndarray.argmax)
    astype = wrap_function(np.ndarray.astype)
    copy = wrap_function(np.ndarray.copy)
    reshape = wrap_function(np.ndarray.reshape)
    take = wrap_function(lambda array, indices: array.take(indices % array.size))  # CuPy wraps

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return wrap_function(getattr(ufunc, method))(*arguments, **keywords)

    def __getitem__(self, index):
        if isinstance(index, ndarray) and index.dtype == bool:
            get_current_stream().synchronize()  # the result's size is device data
        parts = index if isinstance(index, tuple) else (index,)
        # With an ellipsis, integers give a view and not a scalar, as in CuPy.
        index = parts if any(part is ... for part in parts) else (*parts, ...)
        return wrap_function(np.ndarray.__getitem__)(self, index)

    def __setitem__(self, index, value):
        _enqueue_in_place(np.ndarray.__setitem__, self, (self, index, value), {})

    def __dlpack__(self, stream):
        find_stream(stream).wait_event(get_current_stream().record())
        return self

    def fill(self, value):
        self[...] = value

    def set(self, source, stream=None):
        assert (source.shape, source.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        stream = stream or get_current_stream()
        target = get_raw_view(self)
        writes = [get_owner(self).allocation]
        if not (pinned := find_allocation(source.ctypes.data)):
            stream.reject_in_capture("a copy from pageable memory")
            counters["pageable_copies"] += 1
            stream.enqueue(lambda _: np.copyto(target, source), (), writes)
            return
        assert source.flags.c_contiguous
        start = source.ctypes.data - pinned.address

        def copy_bytes(stamp):
            data = pinned.access(stamp, start, start + target.nbytes, is_write=False)
            target.reshape(-1)[:] = data.view(target.dtype)

        stream.enqueue(copy_bytes, [pinned], writes)


def empty(shape, dtype=float):
    shape = tuple(np.atleast_1d(shape).astype(int))
    owner = allocate_device(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.ndarray.__new__(ndarray, shape, dtype, np.asarray(owner))


def empty_like(array):
    return empty(array.shape, array.dtype)


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array.fill(0)
    return array


def asarray(value, dtype=None):
    if not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__"):
        foreign = np.asarray(SimpleNamespace(__array_interface__=value.__cuda_array_interface__))
        owner = Owner(find_allocation(foreign.ctypes.data), lambda allocation: None)
        owner.producer = value
        value = _view_like(foreign, np.asarray(owner), ndarray)
    if isinstance(value, ndarray):
        return value if dtype is None or value.dtype == dtype else value.astype(dtype)
    source = np.array(value, dtype)
    array = empty(source.shape, source.dtype)
    array.set(source)
    return array


def from_dlpack(producer):
    """A fake producer's `__dlpack__` orders `stream` after its work, and gives a fake array."""
    return producer.__dlpack__(stream=get_current_stream().ptr or 1)


def asnumpy(array):
    stream = get_current_stream()
    stream.reject_in_capture("a copy to pageable memory")
    counters["pageable_copies"] += 1
    source = get_raw_view(array)
    result = np.empty(array.shape, array.dtype)
    stream.enqueue(lambda _: np.copyto(result, source), [get_owner(array).allocation])
    stream.synchronize()
    return result
