"""Writing video that browsers play: H.264 in MP4."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image, ImageOps

from maskrt.core.errors import MaskrtError
from maskrt.media.video.frames import DecodedFrame

_MAX_PENDING_FRAMES = 3
_BT709 = 1
_LIMITED_RANGE = 1
# The fastest preset, with no frame delay or reordering. CABAC and deblocking cheaply reduce size.
_X264_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "x264-params": "cabac=1:deblock=0,0"}
_RECORDING_OPTIONS = {"movflags": "faststart"}
# Fragmented MP4 stays playable after a power failure, and needs no growing index in memory.
_LIVE_OPTIONS = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "1000000",
    "flush_packets": "1",
}


class VideoEncoder:
    """Encodes on a background thread. Each frame is written once, with its own timestamp."""

    def __init__(self, path: Path, first_frame: DecodedFrame) -> None:
        self._path = path
        self._size = first_frame.pixels.shape[:2]
        # 1/360,000 s is exact for all common frame rates; 1/1000 s can span an outage of weeks.
        self._time_base = Fraction(1, 1000 if first_frame.live else 360_000)
        self._pts = -1
        self._duration = 1  # of the latest frame
        path.parent.mkdir(parents=True, exist_ok=True)
        options = _LIVE_OPTIONS if first_frame.live else _RECORDING_OPTIONS
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=dict(options))
        rate = Fraction(1 / first_frame.duration).limit_denominator(1001)
        stream: Any = self._container.add_stream("libx264", rate or 1, dict(_X264_OPTIONS))
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in self._size)  # as 4:2:0 needs
        codec.pix_fmt = "yuv420p"
        stream.time_base = self._time_base
        codec.time_base = self._time_base
        codec.sample_aspect_ratio = first_frame.aspect
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        codec.gop_size = max(round(4 * rate), 12)
        try:
            codec.open()  # fails before the file is created
        except av.FFmpegError as error:
            raise MaskrtError(
                f"H.264 cannot encode {codec.width}x{codec.height} pixels ({error.strerror})"
            ) from error
        self._stream = stream
        self._reformatter = VideoReformatter()
        self._executor = ThreadPoolExecutor(1, "maskrt-encode")
        self._pending: deque[Future[None]] = deque()

    def add_frame(self, frame: DecodedFrame) -> None:
        self._pending.append(self._executor.submit(self._encode_frame, frame))
        if len(self._pending) > _MAX_PENDING_FRAMES:
            self._pending.popleft().result()

    def close(self) -> None:
        self._pending.append(self._executor.submit(self._encode_frame, None))
        self._executor.shutdown()
        for future in self._pending:
            future.result()

    def _encode_frame(self, frame: DecodedFrame | None) -> None:
        """With `frame` None, flush the encoder and close the file."""
        try:
            for packet in self._stream.encode(frame and self._convert_frame(frame)):
                packet.duration = self._duration  # or players would skip the last frame
                self._container.mux(packet)
            if frame is None:
                self._container.close()
        except av.FFmpegError as error:
            raise MaskrtError(f"cannot write {self._path.name}: {error.strerror}") from error

    def _convert_frame(self, frame: DecodedFrame) -> av.VideoFrame:
        pixels = frame.pixels
        (height, width) = self._size
        if pixels.shape[:2] != self._size:  # letterbox to the video's fixed size
            letterboxed = ImageOps.pad(
                Image.fromarray(pixels), (width, height), Image.Resampling.BILINEAR
            )
            pixels = np.array(letterboxed)
        if height % 2 or width % 2:
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        yuv_frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range="MPEG",
            # POINT is twice as fast, and overlay lines on large frames are thick enough for it.
            interpolation="POINT" if min(self._size) >= 750 else "BILINEAR",
            threads=1,
        )
        self._pts = max(round(frame.time / self._time_base), self._pts + 1)
        self._duration = max(round(frame.duration / self._time_base), 1)
        yuv_frame.pts = self._pts
        yuv_frame.time_base = self._time_base
        return yuv_frame
