"""MPEG-TS: sync bytes, error flags and the video's continuity counter (ISO/IEC 13818-1)."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status

_PACKET_SIZE = 188
_SYNC_BYTE = 0x47
_STRIDES = (188, 192, 204)  # plain, with a timecode before (M2TS), and with parity after
_SYNC_RUN = 5  # sync bytes in a row that establish the packet grid
_CHUNK_PACKETS = 2048
_FIRST_HEADERS = (b"G\x40\x00", b"G\x40\x11")  # muxers begin with one of these tables
# FFmpeg's position of a packet is up to 16 bytes before its sync byte.
_MARGIN = 20


def scan_mpegts(read_at: ReadAt, video_pid: int) -> Iterator[Region]:
    grid = _find_grid(read_at, 0)  # a capture may start inside a packet
    if grid and grid[0] and read_at(0, 3) in _FIRST_HEADERS:
        yield Region(0, grid[0] - _MARGIN, Status.INVALID, "MPEG-TS sync is lost at the start")
    frame_start = 0
    counter = None
    terminated = True
    while grid:
        offset, stride = grid
        data = read_at(offset, _CHUNK_PACKETS * stride)
        packet_count = (len(data) + stride - _PACKET_SIZE) // stride
        if not packet_count:
            if data:
                yield Region(frame_start, offset, Status.INVALID, TRUNCATED)
            elif not terminated:
                yield Region(frame_start, frame_start, Status.UNTERMINATED, TRUNCATED)
            return
        headers = np.ndarray((packet_count, 6), np.uint8, data, strides=(stride, 1))
        in_sync = np.append(headers[:, 0] == _SYNC_BYTE, False).argmin().item()
        headers = headers[:in_sync].astype(np.int32)
        pids = (headers[:, 1] & 0x1F) << 8 | headers[:, 2]
        has_payload = headers[:, 3] & 0x10
        rows = np.flatnonzero((pids == video_pid) & (has_payload > 0))
        if len(rows):
            _, _, _, flags, field_size, field_flags = headers[rows].T
            counters = flags & 0xF
            has_field = flags & 0x20 > 0
            steps = np.diff(counters, prepend=counters[0] - 1 if counter is None else counter) & 0xF
            announced = has_field & (field_size > 0) & (field_flags & 0x80 > 0)
            # Some muxers never increment the counter.
            jumps = (steps != 1) & ~announced & (counters.any() or bool(counter))
            starts_frame = headers[rows, 1] & 0x40 > 0
            has_error = headers[rows, 1] & 0x80 > 0
            for index in np.flatnonzero(jumps | has_error | starts_frame).tolist():
                position = offset + int(rows[index]) * stride
                end = position - _MARGIN
                cause = f"MPEG-TS packets are missing or invalid at byte {position}"
                if has_error[index] or not starts_frame[index]:
                    yield Region(frame_start, end + stride, Status.INVALID, cause)
                elif jumps[index]:
                    status = Status.COUNTER_JUMP if counters[index] else Status.COUNTER_RESET
                    yield Region(frame_start, end, status, cause)
                frame_start = end if starts_frame[index] else frame_start
            # A frame's last packet is padded with an adaptation field, unless it is exactly full.
            counter = int(counters[-1])
            terminated = bool(has_field[-1] and not starts_frame[-1])
        offset += in_sync * stride
        grid = offset, stride
        if in_sync < packet_count:
            grid = _find_grid(read_at, offset - stride + 1)
            counter = None
            cause = f"MPEG-TS sync is lost at byte {offset}"
            end = max(grid[0] - _MARGIN, frame_start) if grid else offset
            yield Region(frame_start, end, Status.INVALID, cause)
        yield Region(frame_start, frame_start)


def _find_grid(read_at: ReadAt, offset: int) -> tuple[int, int] | None:
    """The offset of the first run of packets at or after `offset`, and their stride."""
    runs = [b"((?:G.{%d}){%d}G)" % (stride - 1, _SYNC_RUN - 1) for stride in _STRIDES]
    pattern = re.compile(b"|".join(runs), re.DOTALL)
    overlap = _SYNC_RUN * max(_STRIDES)
    while True:
        data = read_at(offset, _CHUNK_PACKETS * _PACKET_SIZE)
        if match := pattern.search(data):
            return offset + match.start(), _STRIDES[(match.lastindex or 1) - 1]
        if len(data) <= overlap:
            return None
        offset += len(data) - overlap
