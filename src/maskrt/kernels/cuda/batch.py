import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from maskrt.core.call_options import MAX_INSTANCES, CallOptions
from maskrt.core.nv12 import Nv12Frame
from maskrt.core.reduced import get_pixels
from maskrt.core.tracing import trace
from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device
from maskrt.kernels.resize import ResizePlan

# These match the structs in batch.cuh.
_MASK_BUFFER = struct.Struct("Qq")
_FRAME = struct.Struct("2Q4q11i6f4x")
_OPTIONS = struct.Struct("3fiqQ")

INITIAL_WORD_COUNT = 1 << 18  # four masks that each fill a 1080p frame
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
_NO_CONVERSION = (0.0,) * 6


def allocate_pinned(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Page-locked host memory, which kernels can address directly."""
    count = int(np.prod(shape))
    memory = get_cuda_device().xp.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def get_pinned_address(array: np.ndarray) -> np.uint64:
    """As a kernel's pointer argument."""
    return np.uint64(array.ctypes.data)


def pack_frame(image: Array | Nv12Frame, plan: ResizePlan) -> bytes:
    """The `Frame` struct of a device image with any strides. The caller keeps `image` alive."""
    size, image = image.shape[:2], get_pixels(image)
    if isinstance(image, Nv12Frame):
        addresses = image.luma.data.ptr, image.chroma.data.ptr
        strides = *image.luma.strides, 0, image.chroma.strides[0]
        conversion = _get_yuv_coefficients(image.matrix, image.full_range)
    else:
        addresses = image.data.ptr, 0
        strides = *image.strides, 0
        conversion = _NO_CONVERSION
    return _FRAME.pack(
        *addresses, *strides, *size, *image.shape[:2], *plan.placement, *plan[2:], *conversion
    )


def pack_options(options: CallOptions, class_mask: np.ndarray | None = None) -> bytes:
    """The `Options` struct. `class_mask` is pinned, and has a byte for each class."""
    mask = (0, 0) if class_mask is None else (len(class_mask), class_mask.ctypes.data)
    return _OPTIONS.pack(options.conf, options.iou, options.min_score, options.max_instances, *mask)


@cache
def _get_yuv_coefficients(matrix: str, full_range: bool) -> tuple[float, ...]:
    red, blue = _LUMA_WEIGHTS[matrix]
    green = 1 - red - blue
    chroma_gain = 1 if full_range else 255 / 224
    red_v = 2 * (1 - red) * chroma_gain
    blue_u = 2 * (1 - blue) * chroma_gain
    luma = (1, 0) if full_range else (255 / 219, 16)
    return *luma, red_v, -blue_u * blue / green, -red_v * red / green, blue_u


_PADDING_OPTIONS = pack_options(CallOptions(conf=np.inf, iou=1))


class CudaBatch:
    """One for each model. Its addresses never change, as captured graphs require."""

    canvas: tuple[int, int] | None = None
    row_capacity = MAX_INSTANCES  # any call's limit then fits, and only valid rows are touched

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrays: dict[str, Array] = {}
        self.downloads: dict[str, np.ndarray] = {}
        self._buffers: dict[tuple[str, tuple[int, ...], np.dtype], Array] = {}
        self._pinned_buffers: dict[tuple[str, tuple[int, ...], np.dtype], np.ndarray] = {}
        self._class_masks = [np.zeros(0, np.uint8)] * size
        frames_offset = _MASK_BUFFER.size + size * _OPTIONS.size
        self._host_parameters = allocate_pinned(frames_offset + size * _FRAME.size, np.uint8)
        self._parameter_bytes = self._host_parameters.data
        self._parameters = get_cuda_device().xp.empty(len(self._host_parameters), np.uint8)
        self.mask_buffer = self._parameters[: _MASK_BUFFER.size]
        self.options = self._parameters[_MASK_BUFFER.size : frames_offset]
        self.frames = self._parameters[frames_offset:]
        self.words = np.zeros(0, np.uint32)
        self.grow_words(INITIAL_WORD_COUNT)

    def set_parameters(
        self, packed_frames: Sequence[bytes], options: Sequence[CallOptions]
    ) -> None:
        """Call it only while the stream is idle. Missing frames have zero size and no instances."""
        packed_options = b"".join(
            pack_options(image_options, self._fill_class_mask(index, image_options.class_ids))
            for index, image_options in enumerate(options)
        )
        packed_options += _PADDING_OPTIONS * (self.size - len(options))
        frames = b"".join(packed_frames).ljust(self.size * _FRAME.size, b"\0")
        self._parameter_bytes[_MASK_BUFFER.size :] = packed_options + frames

    def _fill_class_mask(self, index: int, class_ids: tuple[int, ...] | None) -> np.ndarray | None:
        if class_ids is None:
            return None
        class_count = max(class_ids, default=0) + 1
        if class_count > len(self._class_masks[index]):
            self._class_masks[index] = allocate_pinned(class_count, np.uint8)
        class_mask = self._class_masks[index]
        class_mask.fill(0)
        class_mask[list(class_ids)] = 1
        return class_mask

    def enqueue_parameters(self) -> None:
        target = self._parameters.view(np.uint32)
        _enqueue_copy(get_pinned_address(self._host_parameters), target, target.nbytes)

    def get_buffer(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        key = name, shape, np.dtype(dtype)
        if key not in self._buffers:
            with get_cuda_device().xp.cuda.using_allocator(
                None
            ):  # a graph's pool is for temporaries
                self._buffers[key] = get_cuda_device().xp.zeros(shape, dtype)
        return self._buffers[key]

    def enqueue_download(self, name: str, array: Array) -> None:
        with trace("download"):
            source = array.reshape(-1).view(np.uint32)
            _enqueue_copy(source, self._get_download_address(name, array), array.nbytes)

    def enqueue_table_download(self, tables: Array) -> None:
        with trace("download"):
            target = self._get_download_address("tables", tables)
            launch_kernel("batch", "copy_tables", (len(tables),), tables, tables.shape[1], target)

    def _get_download_address(self, name: str, array: Array) -> np.uint64:
        key = name, array.shape, array.dtype
        if key not in self._pinned_buffers:
            self._pinned_buffers[key] = allocate_pinned(array.shape, array.dtype)
        self.downloads[name] = self._pinned_buffers[key]
        return get_pinned_address(self.downloads[name])

    def grow_words(self, word_count: int) -> bool:
        if word_count <= len(self.words):
            return False
        self.words = allocate_pinned(1 << (word_count - 1).bit_length(), np.uint32)
        _MASK_BUFFER.pack_into(self._parameter_bytes, 0, self.words.ctypes.data, len(self.words))
        return True


def enqueue_timestamp(timestamps: np.ndarray, index: int) -> None:
    """Write the device clock, in nanoseconds, to `timestamps[index]` in pinned memory."""
    launch_kernel("batch", "write_timestamp", (1,), get_pinned_address(timestamps), index)


def _enqueue_copy(source: Any, target: Any, byte_count: int) -> None:
    # In a graph, a kernel follows another kernel sooner than a copy engine's transfer does.
    word_count = byte_count // 4
    launch_kernel("batch", "copy_words", (count_blocks(word_count),), source, word_count, target)
