"""Reading a video stream's packets, with a `Damage` marker wherever data is lost or invalid."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, pairwise
from threading import Event
from typing import Any

import av

from maskrt.media.video.bitstream import (
    has_zero_padding,
    has_zeroed_slice,
    is_last_packet_truncated,
)
from maskrt.media.video.container import describe_error
from maskrt.media.video.inputs import Input
from maskrt.media.video.packets import FILE_BOUNDARY, Damage
from maskrt.media.video.structure import SCANNED_FORMATS, scan_container
from maskrt.media.video.structure.regions import TRUNCATED, Region, Status

_MAX_RETAINED_PACKETS = 1000  # of the last GOP, for `is_last_packet_truncated`
_JOIN_STATUSES = (Status.COUNTER_JUMP, Status.COUNTER_RESET)
_Y4M_FRAME_HEADER = len("FRAME\n")


class Demuxer:
    def __init__(self, video: Input, stream: Any, stop: Event) -> None:
        self._input = video
        self._stream = stream
        self._stop = stop
        self._format = video.container.format.name
        self._scanner: Iterator[Region] | None = None
        if video.read_at and self._format in SCANNED_FORMATS:
            self._scanner = scan_container(self._format, video.read_at, stream.id)
        self._scanned_offset = -1
        self._regions: deque[Region] = deque()  # damaged, and not yet passed by the demuxer
        self._packet_count = 0
        self._end_time = 0.0
        self._end_offset = 0
        self._unterminated = self._format == "hevc"  # nothing marks the last frame's end
        self._last_gop: list[av.Packet] = []
        self._first_packet: av.Packet | None = None

    def read_packets(self) -> Iterator[av.Packet | Damage]:
        """After damage, skip to the next key frame: the packets between cannot be decoded."""
        skipping = False
        for packet in self._check_packets():
            if isinstance(packet, Damage):
                skipping = skipping or packet.loses_data
            elif skipping := skipping and not packet.is_keyframe:
                continue
            yield packet

    @property
    def starts_with_keyframe(self) -> bool:
        return self._first_packet is not None and self._first_packet.is_keyframe

    def is_start_lost(self, first_frame_pts: int | None) -> bool:
        """Whether the decoder skipped the first key frame, which it does with no error."""
        packet = self._first_packet
        # A capture may start at a recovery point, which is marked as a key frame and not output.
        if packet is None or not self._format.startswith(("mov", "matroska", "flv")):
            return False
        if packet.pts is None or first_frame_pts is None or packet.is_discard:
            return False
        # FFmpeg's parser clears the flag of a key frame that it cannot read; the index keeps it.
        index = self._stream.index_entries
        is_indexed = len(index) > 0 and index[0].is_keyframe and index[0].pos == packet.pos
        return (packet.is_keyframe or is_indexed) and first_frame_pts > packet.pts

    def _check_packets(self) -> Iterator[av.Packet | Damage]:
        packets = self._read_video_packets()
        if self._input.live:
            for packet in packets:
                yield from self._check_packet(packet, None)
            return
        for current, following in pairwise(chain(packets, [None])):
            assert current is not None
            yield from self._check_packet(current, following)
        if self._stop.is_set():
            return
        self._scan_to(math.inf)
        yield from (Damage(region.cause) for region in self._regions)
        if self._is_truncated():
            yield Damage(TRUNCATED)

    def _read_video_packets(self) -> Iterator[av.Packet | Damage]:
        try:
            for packet in self._input.packets:
                if self._stop.is_set():
                    return
                if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                    time_base = packet.time_base
                    end = (ticks + (packet.duration or 0)) * time_base.numerator
                    self._end_time = max(self._end_time, end / time_base.denominator)
                if packet.stream_index == self._stream.index and packet.size:
                    self._packet_count += 1
                    self._end_offset = (packet.pos or 0) + packet.size + _Y4M_FRAME_HEADER
                    if self._first_packet is None:
                        self._first_packet = packet
                    yield packet
        except av.InvalidDataError:
            yield Damage("the container is invalid or truncated")
        except av.FFmpegError as error:
            if self._input.live:
                raise
            yield Damage(describe_error(error))

    def _check_packet(
        self, packet: av.Packet | Damage, following: av.Packet | Damage | None
    ) -> Iterator[av.Packet | Damage]:
        """Yield any damage before `packet`, and then the packet unless it is damaged itself."""
        if isinstance(packet, Damage):
            yield packet
            return
        ends_file = False
        if self._scanner and packet.pos is not None:
            self._scan_to(packet.pos)
            while self._regions and (region := self._regions[0]).start <= packet.pos:
                if isinstance(following, av.Packet) and _is_join(region, packet, following):
                    # Segments of one stream have continuous timestamps, and reference each other.
                    step = (following.dts or 0) - (packet.dts or 0)
                    ends_file = not 0 < step <= 1.5 * (packet.duration or step)
                elif region.status is Status.CHECKSUM_MISMATCH:
                    timestamp = float((packet.pts or 0) * packet.time_base)
                    yield Damage(region.cause, loses_data=False, timestamp=timestamp)
                else:
                    yield Damage(region.cause)
                    if packet.pos < region.end:
                        return
                self._regions.popleft()
        codec = self._stream.codec_context
        if codec.name == "hevc" and not self._input.live:
            self._retain_packet(packet)
        # MPEG-TS sets this flag one packet early, and also where two files were joined.
        if packet.is_corrupt and self._format != "mpegts":
            yield Damage("a packet is invalid or truncated")
        elif codec.name in ("h264", "hevc") and has_zeroed_slice(packet, codec):
            yield Damage("a frame is overwritten with zeros")
        elif (
            following is None
            and self._last_gop
            and (self._unterminated or has_zero_padding(packet))
            and is_last_packet_truncated(self._last_gop, codec)
        ):
            yield Damage(TRUNCATED)
        else:
            yield packet
        if ends_file:
            yield FILE_BOUNDARY

    def _retain_packet(self, packet: av.Packet) -> None:
        if packet.is_keyframe:
            self._last_gop = [packet]
        elif 0 < len(self._last_gop) < _MAX_RETAINED_PACKETS:
            self._last_gop.append(packet)
        else:
            self._last_gop = []

    def _scan_to(self, offset: float) -> None:
        """Collect every damaged region that starts at or before `offset`."""
        while self._scanner and self._scanned_offset <= offset:
            if (region := next(self._scanner, None)) is None:
                return
            if region.status is Status.VALID:
                self._scanned_offset = region.end
            elif region.status is Status.UNTERMINATED:
                self._unterminated = True
            else:
                self._regions.append(region)

    def _is_truncated(self) -> bool:
        """Whether there were fewer packets than the container's header or index states."""
        container = self._input.container
        stream = self._stream
        if self._format.startswith("mov"):
            return self._packet_count < sum(entry.size > 0 for entry in stream.index_entries)
        if self._format == "mxf":  # its time base is one frame
            return self._packet_count < (stream.duration or 0)
        if self._format == "yuv4mpegpipe":
            return self._end_offset < (container.size or 0)
        # FLV states no total size, and a pipe cannot be scanned.
        if self._format == "flv" or (
            self._format in ("matroska,webm", "avi") and not self._scanner
        ):
            tolerance = max(1, 2 / float(stream.average_rate or 25))
            return self._end_time < (container.duration or 0) / av.time_base - tolerance
        return False


def _is_join(region: Region, packet: av.Packet, following: av.Packet) -> bool:
    """Whether `packet` ends one MPEG-TS file, and `following` starts another."""
    if region.status not in _JOIN_STATUSES or (following.pos or 0) < region.end:
        return False
    rewinds = (following.dts or 0) <= (packet.dts or 0)
    return following.is_keyframe and (region.status is Status.COUNTER_RESET or rewinds)
