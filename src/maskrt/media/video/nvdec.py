"""Decoding with NVDEC, the video decoder of NVIDIA GPUs.

FFmpeg copies each frame out of NVDEC's fixed pool of surfaces into a pool that grows, so queued
frames cannot starve the decoder.

Under hardware decoding FFmpeg parses only headers and never queries NVDEC's decode status, so
damage inside a frame's data is concealed with no error. A recording's packets therefore also go
through the CPU decoder, without deblocking or colour conversion, to validate them.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import chain, dropwhile, tee
from typing import Any, NamedTuple

import av
import numpy as np
from av.codec.context import CodecContext
from av.codec.hwaccel import HWAccel
from av.video.reformatter import ColorRange

from maskrt.core.nv12 import Nv12Frame
from maskrt.media.images import MAX_PIXELS
from maskrt.media.video.conversion import UPRIGHT, get_color_matrix, get_orientation
from maskrt.media.video.packets import FILE_BOUNDARY, Damage, decode_packets

log = logging.getLogger(__name__)

# These standards define the decoded samples exactly, so NVDEC's equal the CPU's.
_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
_PIXEL_FORMATS = ("yuv420p", "yuvj420p")


class NvdecFallback(Exception):
    """The source must be reopened and decoded on the CPU."""


class GpuFrame(NamedTuple):
    """The planes in GPU memory, with the attributes of `av.VideoFrame` that callers read."""

    nv12: Nv12Frame
    pts: int | None
    dts: int | None
    key_frame: bool
    pict_type: int


def decode_with_nvdec(
    codec: Any, packets: Iterator[av.Packet | Damage], live: bool
) -> Iterator[GpuFrame | av.VideoFrame | Damage]:
    """Decode on the GPU or, if NVDEC cannot start on this stream, with the CPU decoder `codec`.

    Raises `NvdecFallback` for a failure that shows only after `codec` has been used to validate.
    """
    if live:  # a connection may start between key frames
        packets = dropwhile(lambda packet: not getattr(packet, "is_keyframe", False), packets)
    packets, gpu_packets = tee(packets)
    try:
        gpu_frames = _start_decoding(codec, gpu_packets)
    except NvdecFallback as reason:
        log.info("Decoding %s video on the CPU: %s", codec.name, reason)
        gpu_frames = None
    del gpu_packets  # tee buffers every packet that one of its iterators has not read
    if gpu_frames is None:
        yield from decode_packets(codec, packets)
        return
    codec.options = codec.options | {"skip_loop_filter": "all"}
    for reference in decode_packets(codec, packets):
        yield _validate_frame(next(gpu_frames, None), reference)
        if live:  # it reports no damage, so only its first frame's orientation is needed
            del packets
            break
    else:
        return
    yield from gpu_frames


def _start_decoding(
    codec: Any, packets: Iterator[av.Packet | Damage]
) -> Iterator[GpuFrame | Damage]:
    """Decode the first frame at once: only then does FFmpeg load and initialise NVDEC."""
    if codec.codec.canonical_name not in _CODECS or codec.pix_fmt not in _PIXEL_FORMATS:
        raise NvdecFallback(f"NVDEC is used for 8-bit 4:2:0 {', '.join(_CODECS)}")
    try:
        gpu_codec = create_decoder(codec.codec.canonical_name)
    except (av.FFmpegError, ImportError, RuntimeError) as error:
        raise NvdecFallback(f"FFmpeg cannot use CUDA: {error}") from None
    # The container's values, which apply where the bitstream states none.
    for name in ("extradata", "colorspace", "color_range", "reorder_depth"):
        setattr(gpu_codec, name, getattr(codec, name))
    gpu_codec.options = {"max_pixels": str(MAX_PIXELS)}
    gpu_codec.thread_count = 1  # each thread would take a surface and add a frame of latency
    frames = _export_frames(decode_packets(gpu_codec, packets))
    first_frame = next(frames, Damage("no frames"))
    if isinstance(first_frame, Damage):
        raise NvdecFallback(f"NVDEC failed on the first frame: {first_frame.cause}")
    return chain(iter([first_frame]), frames)


def create_decoder(codec_name: str) -> Any:
    """A decoder whose frames are in CuPy's CUDA context."""
    import cupy

    # Any runtime call makes the primary context current on this thread. FFmpeg's primary_ctx
    # option fails on a context that is already active with other scheduling flags, as CuPy's is.
    cupy.cuda.Stream.null.synchronize()
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    accelerator = HWAccel("cuda", options=options, is_hw_owned=True)
    return CodecContext.create(codec_name, "r", hwaccel=accelerator)


def import_planes(frame: av.VideoFrame) -> list[Any]:
    """The frame's planes as CuPy arrays that any stream may read. They keep the frame alive."""
    import cupy

    if frame.format.name != "cuda":  # FFmpeg's own fallback, which would use one thread
        raise NvdecFallback(
            f"NVDEC is absent or does not support {frame.width}x{frame.height} {frame.format.name}"
        )
    cupy.cuda.Stream.null.synchronize()  # FFmpeg writes the planes on the legacy default stream
    return [cupy.from_dlpack(SynchronizedPlane(plane)) for plane in frame.planes]


class SynchronizedPlane:
    """A DLPack producer that ignores the consumer's `stream` argument, which PyAV rejects."""

    def __init__(self, plane: Any) -> None:
        self._plane = plane

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._plane.__dlpack_device__()

    def __dlpack__(self, **options: object) -> Any:
        return self._plane.__dlpack__()


def _export_frames(frames: Iterator[av.VideoFrame | Damage]) -> Iterator[GpuFrame | Damage]:
    try:
        for frame in frames:
            yield frame if isinstance(frame, Damage) else _export_frame(frame)
    except MemoryError:
        raise NvdecFallback("out of GPU memory or decoder surfaces") from None


def _export_frame(frame: av.VideoFrame) -> GpuFrame:
    matrix = get_color_matrix(frame)
    # PyAV rounds the chroma plane of an odd size down.
    if matrix is None or frame.width % 2 or frame.height % 2:
        raise NvdecFallback(
            f"unsupported size {frame.width}x{frame.height} or colorspace={frame.colorspace}"
        )
    try:
        planes = import_planes(frame)
    except NotImplementedError:
        planes = []
    if len(planes) != 2 or planes[0].dtype != np.uint8:
        raise NvdecFallback("the frame is not 8-bit 4:2:0")
    nv12 = Nv12Frame(planes[0], planes[1], matrix, frame.color_range == ColorRange.JPEG)
    return GpuFrame(nv12, frame.pts, frame.dts, frame.key_frame, frame.pict_type)


def _validate_frame(
    frame: GpuFrame | Damage | None, reference: av.VideoFrame | Damage
) -> GpuFrame | Damage:
    if frame is reference is FILE_BOUNDARY:
        return FILE_BOUNDARY
    if isinstance(reference, Damage):
        raise NvdecFallback(f"it is damaged: {reference.cause}")
    if get_orientation(reference) != UPRIGHT:
        raise NvdecFallback("it is rotated or mirrored")
    if not isinstance(frame, GpuFrame):
        raise NvdecFallback(f"NVDEC failed at pts={reference.pts}: {frame}")
    actual = (frame.pts, *frame.nv12.shape[:2], frame.nv12.matrix, frame.nv12.full_range)
    expected = (reference.pts, reference.height, reference.width, get_color_matrix(reference))
    if actual != (*expected, reference.color_range == ColorRange.JPEG):
        raise NvdecFallback(f"NVDEC gave (pts, height, width, matrix) {actual}, not {expected}")
    return frame._replace(dts=reference.dts)
