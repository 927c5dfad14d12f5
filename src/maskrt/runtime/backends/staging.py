"""Brings a caller's frames to the GPU, on the caller's thread, while the worker runs others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.nv12 import Nv12Frame
from maskrt.core.reduced import ReducedImage, get_pixels
from maskrt.core.tracing import trace
from maskrt.kernels.cuda.batch import allocate_pinned
from maskrt.kernels.device import Array, get_cuda_device

_CHUNK_BYTES = 1 << 21  # one chunk's transfer overlaps the copying of the next


class StagingSlot:
    """Holds one batch from `stage_frames` until the GPU has finished with it."""

    def __init__(self, device_id: int) -> None:
        self._xp = xp = get_cuda_device().xp
        self._device_id = device_id
        self._device_types = xp.ndarray, Nv12Frame
        self._stream = xp.cuda.Stream(non_blocking=True)
        self._upload_event, self._default_event, self._producer_event = (
            xp.cuda.Event(disable_timing=True) for _ in range(3)
        )
        self._host_bytes = np.zeros(0, np.uint8)
        self._device_bytes: Array = None

    def stage_frames(self, images: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The frames on the device, and the events after which they may be read."""
        frames = list(images)
        host_indices = [
            i for i, image in enumerate(images) if not isinstance(image, self._device_types)
        ]
        events = self._record_producers(images) if len(host_indices) < len(images) else []
        if host_indices:
            with trace("pre"), trace("upload"), self._xp.cuda.Device(self._device_id), self._stream:
                self._reserve(sum(get_pixels(images[index]).size for index in host_indices))
                offset = 0
                for index in host_indices:
                    image = images[index]
                    pixels = self._upload(get_pixels(image), offset)
                    is_reduced = isinstance(image, ReducedImage)
                    frames[index] = replace(image, pixels=pixels) if is_reduced else pixels
                    offset += pixels.size
                events.append(self._stream.record(self._upload_event))
        return frames, events

    def _record_producers(self, images: Sequence[Any]) -> list[Any]:
        for image in images:
            array = image.luma if isinstance(image, Nv12Frame) else image
            if isinstance(array, self._xp.ndarray) and array.data.device_id != self._device_id:
                raise MaskrtError(
                    f"the image is on GPU {array.data.device_id}, "
                    f"and the model is on GPU {self._device_id}"
                )
        runtime = self._xp.cuda
        events = [runtime.Stream.null.record(self._default_event)]
        if (stream := runtime.get_current_stream()).ptr:
            events.append(stream.record(self._producer_event))
        return events

    def _reserve(self, byte_count: int) -> None:
        if byte_count > len(self._host_bytes):
            capacity = 1 << (byte_count - 1).bit_length()  # as CuPy's pinned pool rounds it
            self._device_bytes = self._xp.empty(capacity, np.uint8)
            self._host_bytes = allocate_pinned(capacity, np.uint8)

    def _upload(self, image: np.ndarray, offset: int) -> Array:
        if image.strides[2] < 0:  # frame[..., ::-1] from OpenCV; the kernel takes any strides
            return self._upload(image[..., ::-1], offset)[..., ::-1]
        source = self._host_bytes[offset : offset + image.size].reshape(image.shape)
        target = self._device_bytes[offset : offset + image.size].reshape(image.shape)
        row_count = max(_CHUNK_BYTES // image[0].size, 1)
        for top in range(0, len(image), row_count):
            rows = slice(top, top + row_count)
            source[rows] = image[rows]
            target[rows].set(source[rows], self._stream)
        return target
