"""ASF (WMV): a stated number of packets of one size, each with the same first byte."""

from __future__ import annotations

import struct
import uuid
from collections.abc import Iterator

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status

_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
# From that object's start: the packet count, the flags, and the packet size.
_PROPERTIES = struct.Struct("<56xQ24xII")
_BROADCAST = 1  # with this flag the packet count is not valid
_DATA_HEADER_SIZE = 50
_MAX_HEADER_SIZE = 1 << 24
_ERROR_CORRECTION = b"\x82\0\0"


def scan_asf(read_at: ReadAt) -> Iterator[Region]:
    header_size = int.from_bytes(read_at(16, 8), "little")
    header = read_at(0, min(header_size, _MAX_HEADER_SIZE))
    if not 0 <= (index := header.find(_FILE_PROPERTIES)) <= len(header) - _PROPERTIES.size:
        return
    packet_count, flags, packet_size = _PROPERTIES.unpack_from(header, index)
    if flags & _BROADCAST or not packet_size:
        return
    start = header_size + _DATA_HEADER_SIZE
    # The prefix is optional, but a file has it on every packet or on none.
    prefix = _ERROR_CORRECTION if read_at(start, 1) in (b"\x82", b"\0") else b""
    for offset in range(start, start + packet_count * packet_size, packet_size):
        packet = read_at(offset, packet_size)
        if len(packet) < packet_size:
            yield Region(offset, offset + packet_size, Status.INVALID, TRUNCATED)
            return
        if not packet.startswith(prefix):
            cause = f"invalid ASF packet at byte {offset}"
            yield Region(offset - packet_size, offset + 1, Status.INVALID, cause)
            return
        yield Region(offset, offset)
