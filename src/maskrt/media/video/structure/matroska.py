"""Matroska and WebM: element IDs, sizes and cluster checksums (RFC 8794 and RFC 9559)."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status, find_bytes

_EBML = 0x1A45DFA3
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675
_CRC32 = 0xBF
_VOID = 0xEC
# SeekHead, Info, Tracks, Cues, Attachments, Chapters and Tags.
_METADATA = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
# Timestamp, SilentTracks, Position, PrevSize, SimpleBlock, BlockGroup and EncryptedBlock.
_CLUSTER_CHILDREN = {0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF}
_VALID_IDS = {_EBML, _SEGMENT, _CLUSTER, _CRC32, _VOID, *_METADATA, *_CLUSTER_CHILDREN}
_MAX_HEADER_SIZE = 12
_CHUNK_SIZE = 1 << 20


def scan_matroska(read_at: ReadAt) -> Iterator[Region]:
    offset = previous_offset = cluster_start = checked_end = 0
    # A recorder that cannot seek leaves these sizes unknown, and then they are None.
    segment_end: int | None = None
    cluster_end: int | None = None
    while header := read_at(offset, _MAX_HEADER_SIZE):
        element_id, header_size, size = _parse_header(header)
        if offset == segment_end and element_id != _EBML:
            return  # players ignore what follows the segment
        body = offset + header_size
        is_parent = element_id in (_SEGMENT, _CLUSTER)
        end = None if size is None else body + size
        cluster_end = None if offset == cluster_end else cluster_end
        if len(header) < header_size:
            break
        if element_id not in _VALID_IDS or (
            not is_parent if end is None else end > (cluster_end or math.inf)
        ):
            resync = find_bytes(read_at, _CLUSTER.to_bytes(4, "big"), offset + 1)
            # The damage may have begun anywhere in the element before.
            cause = f"invalid Matroska element at byte {offset}"
            yield Region(previous_offset, resync or offset + 1, Status.INVALID, cause)
            if resync is None:
                return
            offset = resync
            previous_offset = resync
            cluster_end = None
            continue
        if element_id == _SEGMENT:
            segment_end = end
        elif element_id == _CLUSTER:
            cluster_start = body
            cluster_end = end
        elif end and not read_at(end - 1, 1):
            break
        elif element_id == _CRC32 and offset == cluster_start >= checked_end and cluster_end:
            checked_end = cluster_end  # clusters that overlap would take quadratic time
            stored = int.from_bytes(header[header_size : header_size + 4], "little")
            if _compute_crc(read_at, body + 4, cluster_end) not in (stored, None):
                cause = f"CRC mismatch in the Matroska cluster at byte {offset}"
                yield Region(offset, offset, Status.CHECKSUM_MISMATCH, cause)
        yield Region(previous_offset, offset)
        previous_offset, offset = offset, body if is_parent or end is None else end
    if header or offset < max(segment_end or 0, cluster_end or 0):
        yield Region(offset, offset + _MAX_HEADER_SIZE, Status.INVALID, TRUNCATED)


def _parse_header(header: bytes) -> tuple[int, int, int | None]:
    """Return the element's ID (0 if malformed), its header's length, and its size or None."""
    id_length = 9 - header[0].bit_length()
    if id_length > 4 or header[id_length : id_length + 1] == b"\0":
        return 0, 0, 0
    size_length = 9 - header[id_length].bit_length() if len(header) > id_length else 1
    mask = (1 << 7 * size_length) - 1
    size = int.from_bytes(header[id_length : id_length + size_length], "big") & mask
    element_id = int.from_bytes(header[:id_length], "big")
    return element_id, id_length + size_length, None if size == mask else size


def _compute_crc(read_at: ReadAt, start: int, end: int) -> int | None:
    """None if the file ends before `end`."""
    if not read_at(end - 1, 1):
        return None
    crc = 0
    for offset in range(start, end, _CHUNK_SIZE):
        crc = zlib.crc32(read_at(offset, min(_CHUNK_SIZE, end - offset)), crc)
    return crc
