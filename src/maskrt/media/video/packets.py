"""Passing packets through a decoder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av

_MAX_REPORTED = 3


@dataclass(frozen=True)
class Damage:
    """Takes the position of lost or invalid data in a sequence of packets or frames."""

    cause: str
    loses_data: bool = True  # False if the packets around it are still to be decoded
    from_decoder: bool = False
    timestamp: float | None = None  # seconds in the container; None means after the last frame


# Not an error, but it resets the decoder likewise: no frame may reference the file before.
FILE_BOUNDARY = Damage("two files are joined")


class DamageReport:
    """The times at which a recording is damaged, for its error message."""

    def __init__(self) -> None:
        self._entries: list[str] = []
        self._count = 0
        self._frame_count = -1

    def add_damage(self, damage: Damage, frame_count: int, seconds: float) -> None:
        """Damage with no frame between, so with the same `frame_count`, is counted once."""
        if frame_count != self._frame_count:
            self._count += 1
            self._frame_count = frame_count
            if self._count <= _MAX_REPORTED:
                self._entries.append(f"at {max(seconds, 0):.2f} s ({damage.cause})")

    def format_message(self) -> str | None:
        unlisted = self._count - len(self._entries)
        suffix = f", and at {unlisted} later times" if unlisted else ""
        return f"it is damaged {', '.join(self._entries)}{suffix}" if self._count else None


_CORRUPT_FRAME = Damage("a frame is corrupt", from_decoder=True)


def decode_packets(
    codec: Any, packets: Iterable[av.Packet | Damage]
) -> Iterator[av.VideoFrame | Damage]:
    """Yield frames in presentation order, and flush the decoder after the last packet."""
    has_input = False
    for packet in packets:
        if not isinstance(packet, Damage):
            yield from _decode_packet(codec, packet)
            has_input = True
            continue
        if has_input and packet.loses_data:  # the frames still in the decoder precede the damage
            yield from _decode_packet(codec, None)
            codec.flush_buffers()
            has_input = False
        yield packet
    if has_input:
        yield from _decode_packet(codec, None)


def _decode_packet(codec: Any, packet: av.Packet | None) -> list[av.VideoFrame | Damage]:
    try:
        frames = codec.decode(packet)
    except MemoryError:
        raise  # PyAV's is also an FFmpegError, but says nothing about the data
    except av.FFmpegError as error:
        return [Damage(f"a frame cannot be decoded: {error.strerror}", from_decoder=True)]
    return [_CORRUPT_FRAME if frame.is_corrupt else frame for frame in frames]
