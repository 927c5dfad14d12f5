"""Ogg: page checksums, sequence numbers and end-of-stream flags (RFC 3533)."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status, find_bytes

# Capture pattern, version, flags, granule position, serial number, sequence, CRC, segment count.
_HEADER = struct.Struct("<4sBBqII4sB")
_END_OF_STREAM = 4
_REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))


def scan_ogg(read_at: ReadAt) -> Iterator[Region]:
    offset = previous_offset = 0
    next_sequence: dict[int, int] = {}  # by serial number, for streams that have not ended
    while len(header := read_at(offset, _HEADER.size)) == _HEADER.size:
        pattern, _, flags, _, serial, sequence, crc, segment_count = _HEADER.unpack(header)
        if pattern != b"OggS" and offset and not next_sequence:
            return  # players ignore what follows the last page
        segment_sizes = read_at(offset + _HEADER.size, segment_count)
        page = read_at(offset, _HEADER.size + segment_count + sum(segment_sizes))
        cause = f"invalid or missing Ogg page at byte {offset}"
        if _compute_crc(page[:22] + bytes(4) + page[26:]) != crc or pattern != b"OggS":
            resync = find_bytes(read_at, b"OggS", offset + 1)
            yield Region(offset, resync or offset + 1, Status.INVALID, cause)
            if resync is None:
                return
            offset = resync
            continue
        if next_sequence.pop(serial, sequence) != sequence:
            yield Region(offset, offset, Status.INVALID, cause)
        if not flags & _END_OF_STREAM:
            next_sequence[serial] = sequence + 1
        yield Region(previous_offset, offset)
        previous_offset, offset = offset, offset + len(page)
    if next_sequence:
        yield Region(offset, offset, Status.INVALID, TRUNCATED)


def _compute_crc(page: bytes) -> bytes:
    """Ogg's CRC has zlib's polynomial, with the opposite bit order and no inversions."""
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_REVERSED_BITS)
