"""A fake of CuPy and of PyAV's CUDA decoding, with the restrictions of the real libraries."""

import sys
from types import SimpleNamespace

import av
import numpy as np

from maskrt.media.video import nvdec


class FakeDeviceArray:
    def __init__(self, array):
        self.shape = array.shape
        self.dtype = array.dtype
        self.get = array.copy


class FakePlane:
    def __init__(self, plane, driver):
        self._plane = plane
        self._driver = driver

    def __dlpack_device__(self):
        return self._plane.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        if stream is not None:
            raise NotImplementedError("CUDA stream synchronization is not supported")
        assert self._driver.synchronized, "FFmpeg's copy on the default stream is still pending"
        return self._plane.__dlpack__()


class FakeNvdec:
    """Decodes on the CPU and, like NVDEC under FFmpeg, never marks a frame as corrupt."""

    def __init__(self, monkeypatch):
        self.has_driver = self.has_decoder_unit = True
        self.fail_at_frame = None
        self.frame_count = 0
        self.synchronized = False
        null_stream = SimpleNamespace(synchronize=lambda: setattr(self, "synchronized", True))
        cupy = SimpleNamespace(
            cuda=SimpleNamespace(Stream=SimpleNamespace(null=null_stream)),
            from_dlpack=self._import_plane,
        )
        codec_context = SimpleNamespace(create=self._create_decoder)
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(nvdec, "CodecContext", codec_context)

    def _import_plane(self, plane):
        plane.__dlpack__(stream=1)  # CuPy always passes its current stream
        return FakeDeviceArray(np.from_dlpack(plane))

    def _create_decoder(self, name, mode, hwaccel):
        if not self.has_driver:
            raise av.error.PermissionError(1, "Operation not permitted")
        assert self.synchronized, "no CUDA context is current on this thread"
        assert hwaccel.is_hw_owned and hwaccel.options == {"primary_ctx": "0", "current_ctx": "1"}
        return FakeCodecContext(av.CodecContext.create(name, mode), self)

    def upload_frame(self, frame):
        self.frame_count += 1
        if self.frame_count == self.fail_at_frame:
            raise av.error.UnknownError(1313558101, "Unknown error occurred")
        if not self.has_decoder_unit:
            return frame
        formats = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}
        planar = frame.reformat(format=formats.get(frame.format.name))
        names = (
            "width",
            "height",
            "pts",
            "dts",
            "key_frame",
            "pict_type",
            "colorspace",
            "color_range",
        )
        self.synchronized = False
        return SimpleNamespace(
            format=SimpleNamespace(name="cuda"),
            planes=[FakePlane(plane, self) for plane in planar.planes],
            is_corrupt=False,
            **{name: getattr(frame, name) for name in names},
        )


class FakeCodecContext:
    def __init__(self, codec, driver):
        vars(self).update(_codec=codec, _driver=driver)

    def __setattr__(self, name, value):
        setattr(self._codec, name, value)

    def flush_buffers(self):
        self._codec.flush_buffers()

    def decode(self, packet):
        return [self._driver.upload_frame(frame) for frame in self._codec.decode(packet)]
