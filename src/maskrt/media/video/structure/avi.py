"""AVI: a tree of RIFF chunks, each with a four-character ID and a size."""

from __future__ import annotations

import re
from collections.abc import Iterator

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status

_CHUNK_ID = re.compile(rb"[\x20-\x7e]{4}")
_UNKNOWN_SIZES = (0, 0xFFFFFFFF)  # of a list whose writer could not seek back


def scan_avi(read_at: ReadAt) -> Iterator[Region]:
    """Stop at the first damage: AVI has no marker on which to resynchronise."""
    offset = previous_offset = riff_end = 0
    while header := read_at(offset, 12):
        chunk_id = header[:4]
        size = int.from_bytes(header[4:8], "little")
        if 0 < riff_end <= offset and chunk_id != b"RIFF":
            return  # players ignore what follows the last RIFF chunk
        if len(header) >= 8 and not _CHUNK_ID.match(chunk_id):
            cause = f"invalid AVI chunk at byte {offset}"
            yield Region(previous_offset, offset + 1, Status.INVALID, cause)
            return
        if chunk_id == b"RIFF":
            riff_end = 0 if size in _UNKNOWN_SIZES else offset + 8 + size
        # Only the lists of frames are entered; writers pad the others in many ways.
        if chunk_id == b"RIFF" or (chunk_id == b"LIST" and header[8:] in (b"movi", b"rec ")):
            size = 4
        if not read_at(offset + 7 + size, 1):
            break
        yield Region(previous_offset, offset)
        previous_offset, offset = offset, offset + 8 + size + size % 2
    if header or offset < riff_end:
        yield Region(offset, offset + 12, Status.INVALID, TRUNCATED)
