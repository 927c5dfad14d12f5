"""What the container scanners read and yield."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

ReadAt = Callable[[int, int], bytes]  # (offset, size); it returns fewer bytes only at the end
TRUNCATED = "the file is truncated"
_SEARCH_SIZE = 1 << 16


class Status(Enum):
    VALID = auto()  # no packet that starts before `end` will be in a later damaged region
    INVALID = auto()  # the packets that start in it are unusable
    CHECKSUM_MISMATCH = auto()  # something in it has changed, at an unknown offset
    # MPEG-TS: the continuity counter jumps, or returns to 0, between two frames. That is a loss,
    # or the point where two files were joined.
    COUNTER_JUMP = auto()
    COUNTER_RESET = auto()
    UNTERMINATED = auto()  # MPEG-TS: nothing marks the last frame's end, so it may be truncated


class Region(NamedTuple):
    start: int
    end: int
    status: Status = Status.VALID
    cause: str = ""


def find_bytes(read_at: ReadAt, pattern: bytes, offset: int) -> int | None:
    """The offset of the first `pattern` at or after `offset`."""
    while len(data := read_at(offset, _SEARCH_SIZE)) >= len(pattern):
        if (index := data.find(pattern)) >= 0:
            return offset + index
        offset += len(data) - len(pattern) + 1
    return None
