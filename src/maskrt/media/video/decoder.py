"""Decoding a container's packets into indexed, timestamped frames."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from threading import Event
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from maskrt.core.errors import MaskrtError
from maskrt.core.threads import get_cpu_count
from maskrt.media.images import MAX_PIXELS, check_size
from maskrt.media.video.container import READ_TIMEOUT
from maskrt.media.video.conversion import convert_to_rgb, get_orientation
from maskrt.media.video.demuxer import Demuxer
from maskrt.media.video.frames import DecodedFrame, LazyImage
from maskrt.media.video.inputs import Input
from maskrt.media.video.nvdec import GpuFrame, decode_with_nvdec
from maskrt.media.video.packets import FILE_BOUNDARY, Damage, DamageReport, decode_packets
from maskrt.media.video.sources import Source

_MAX_UNCONFIRMED_FRAMES = 8
# By default the HEVC decoder drops a frame whose reference is missing, with no error.
_ERROR_OPTIONS = {"hevc": {"flags": "+output_corrupt"}}


class SourceDecoder:
    """Indexes and timestamps a source's frames, over all of its connections."""

    def __init__(self, source: Source, device: str, frame_stride: int) -> None:
        # Falling back from NVDEC reopens the source, which a named pipe does not allow.
        self.use_nvdec = device == "cuda" and (source.path is None or source.path.is_file())
        self.frame_count = 0
        self.last_frame_time = time.monotonic()  # of any frame, selected or not
        self._frame_stride = frame_stride
        self._live = False
        self._time = -math.inf
        self._start_time = 0.0
        self._time_offset: float | None = None  # from the source's timestamps to output times
        self._pending: DecodedFrame | None = None
        self._reformatter = VideoReformatter()

    def decode_input(self, video: Input, stop: Event) -> Iterator[DecodedFrame]:
        """Yield the intact frames whose index is a multiple of the stride, and then raise if a
        recording was damaged.

        A recording that was reopened continues where it stopped.
        """
        container = video.container
        self._live = video.live
        stream = _prepare_stream(container, video.live)
        if video.live or (container.format.name == "avi" and not self.frame_count):
            self._time_offset = None
        elif not self.frame_count:
            self._time_offset = -max(container.start_time or 0, 0) / av.time_base
        interval = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        stated_count = None if video.live else _estimate_frame_count(container, stream, interval)
        stride = self._frame_stride
        skip_count = 0 if video.live else self.frame_count
        report = DamageReport()
        for frame in self._decode_frames(video, stream, stop):
            if isinstance(frame, Damage):
                seconds = self._time + interval
                if frame.timestamp is not None:
                    seconds = frame.timestamp + (self._time_offset or 0)
                report.add_damage(frame, self.frame_count, seconds)
                continue
            if skip_count:
                skip_count -= 1
                continue
            index = self.frame_count
            converted = None if index % stride else self._convert_frame(frame)
            timestamp = _get_timestamp(frame, container, stream, video.live)
            frame_time = self._advance_clock(timestamp, interval)
            self.frame_count += 1
            self.last_frame_time = time.monotonic()
            if converted is None:
                continue
            image, transposed = converted
            decoded_frame = DecodedFrame(
                image,
                index,
                frame_time,
                interval,
                duration=interval * stride,
                aspect=Fraction(stream.sample_aspect_ratio or 1) ** (-1 if transposed else 1),
                arrived=time.time() if video.live else None,
                remaining_count=max(stated_count - 1 - index, 0) // stride
                if stated_count
                else None,
            )
            # A recording's frame waits for the next, so that the last one can be marked.
            ready, self._pending = (
                (decoded_frame, None) if video.live else (self._pending, decoded_frame)
            )
            if ready:
                yield ready
        if video.live or stop.is_set():
            return
        if video.download and video.download.error:
            report.add_damage(Damage(video.download.error), self.frame_count, self._time + interval)
        message = report.format_message()
        if pending := self.take_pending_frame():
            yield replace(pending, last=not message)
        if message or not pending:
            raise MaskrtError(f"{message or 'it is empty'}; {self.frame_count} frames were read")

    def take_pending_frame(self) -> DecodedFrame | None:
        """Remove and return the decoded frame that has not been yielded yet, as the final one."""
        pending, self._pending = self._pending, None
        return pending and replace(pending, duration=self._time - pending.time + pending.interval)

    def _decode_frames(
        self, video: Input, stream: Any, stop: Event
    ) -> Iterator[av.VideoFrame | GpuFrame | Damage]:
        """Yield the damage, and the frames that do not depend on damaged data."""
        demuxer = Demuxer(video, stream, stop)
        codec = stream.codec_context
        packets = demuxer.read_packets()
        intact = not video.live
        started = False
        # B-frames come out before a frame that they reference, which may turn out to be corrupt.
        unconfirmed: deque[av.VideoFrame | GpuFrame] = deque()
        max_unconfirmed = _MAX_UNCONFIRMED_FRAMES if codec.has_b_frames and not video.live else 0
        for frame in (
            decode_with_nvdec(codec, packets, video.live)
            if self.use_nvdec
            else decode_packets(codec, packets)
        ):
            if stop.is_set():
                return
            if frame is FILE_BOUNDARY:
                continue
            if isinstance(frame, Damage):
                if frame.from_decoder:
                    unconfirmed.clear()
                intact = intact and not frame.loses_data
                # A capture may begin between key frames, where nothing can be decoded.
                if started or not frame.from_decoder or demuxer.starts_with_keyframe:
                    yield frame
            # Decoders conceal lost data until the next key frame.
            elif intact := intact or frame.key_frame:
                if not started and frame.key_frame and demuxer.is_start_lost(frame.pts):
                    yield Damage("the first key frame cannot be decoded")
                started = True
                unconfirmed.append(frame)
                while len(unconfirmed) > max_unconfirmed * (frame.pict_type == PictureType.B):
                    yield unconfirmed.popleft()
        yield from unconfirmed

    def _advance_clock(self, timestamp: float | None, interval: float) -> float:
        """Return the frame's output time: `timestamp`, made continuous if it is None or jumps."""
        if not self.frame_count:
            self._start_time = time.monotonic()
        now = time.monotonic() - self._start_time if self.frame_count else 0.0
        offset = self._time_offset
        output_time = None if timestamp is None or offset is None else timestamp + offset
        if (
            output_time is None
            or output_time <= self._time
            or (self._live and abs(output_time - now) > READ_TIMEOUT)
        ):
            output_time = (
                max(now, self._time + 0.001) if self._live else max(self._time + interval, 0)
            )
            self._time_offset = offset if timestamp is None else output_time - timestamp
        self._time = output_time
        return output_time

    def _convert_frame(
        self, frame: av.VideoFrame | GpuFrame
    ) -> tuple[np.ndarray | LazyImage, bool]:
        """Return the upright image, and whether its width and height were swapped."""
        if isinstance(frame, GpuFrame):
            return LazyImage(frame.nv12), False
        orientation = get_orientation(frame)
        return convert_to_rgb(frame, self._reformatter, orientation), orientation[0] == 0


def _prepare_stream(container: Any, live: bool) -> Any:
    """Select the video stream and configure its decoder."""
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise MaskrtError("it has no video that FFmpeg can decode")
    codec = stream.codec_context
    if codec.width:
        check_size(codec.height, codec.width)
    codec.options = {"max_pixels": str(MAX_PIXELS)} | _ERROR_OPTIONS.get(codec.name, {})
    codec.thread_type = "SLICE" if live else "AUTO"  # frame threads add latency
    codec.thread_count = min(get_cpu_count(), 8)
    return stream


def _estimate_frame_count(container: Any, stream: Any, interval: float) -> int:
    """From the stated duration, which holds after an edit list or a cut; 0 if there is none."""
    if stream.duration:
        seconds = float(stream.duration * stream.time_base)
    else:
        seconds = (container.duration or 0) / av.time_base
    return max(round(seconds * float(stream.average_rate or 1 / interval)), 0)


def _get_timestamp(
    frame: av.VideoFrame | GpuFrame, container: Any, stream: Any, live: bool
) -> float | None:
    if live and container.format.name in ("mjpeg", "mpjpeg"):  # FFmpeg assumes 25 frames/s
        return None
    # AVI stores no presentation timestamps; its frames are timed by their decoding timestamps.
    ticks = frame.dts if container.format.name == "avi" else frame.pts
    return None if ticks is None else float(ticks * stream.time_base)
