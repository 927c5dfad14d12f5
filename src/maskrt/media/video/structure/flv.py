"""FLV: every tag is followed by its own size."""

from __future__ import annotations

from collections.abc import Iterator

from maskrt.media.video.structure.regions import TRUNCATED, ReadAt, Region, Status

_TAG_HEADER_SIZE = 11
_TAG_TYPES = (8, 9, 18)  # audio, video and script data


def scan_flv(read_at: ReadAt) -> Iterator[Region]:
    """Stop at the first damage: FLV has no marker on which to resynchronise."""
    offset = previous_offset = 0
    while header := read_at(offset, _TAG_HEADER_SIZE):
        if header.startswith(b"FLV"):  # the file header, which joined files repeat
            offset += int.from_bytes(header[5:9], "big") + 4
            continue
        size = int.from_bytes(header[1:4], "big")
        end = offset + _TAG_HEADER_SIZE + size + 4
        trailer = read_at(end - 4, 4)
        cause = f"invalid FLV tag at byte {offset}"
        if header[0] & 0x1F not in _TAG_TYPES:
            yield Region(previous_offset, offset + 1, Status.INVALID, cause)
            return
        # Some writers leave the tag's header out of the trailing size, or are off by one.
        if len(trailer) < 4 or int.from_bytes(trailer, "big") - size not in (0, 10, 11):
            yield Region(offset, end, Status.INVALID, cause if len(trailer) == 4 else TRUNCATED)
            return
        yield Region(previous_offset, offset)
        previous_offset, offset = offset, end
