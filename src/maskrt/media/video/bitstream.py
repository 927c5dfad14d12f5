"""Checks of H.264 and HEVC data for damage that FFmpeg's decoders accept."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import av

from maskrt.media.images import MAX_PIXELS
from maskrt.media.video.packets import Damage, decode_packets

_START_CODE = b"\0\0\1"
_ZERO_RUN = bytes(16)


def has_zeroed_slice(packet: av.Packet, codec: Any) -> bool:
    """Whether a slice has a run of zero bytes inside it, which emulation prevention rules out."""
    data = bytes(packet)
    if _ZERO_RUN not in data:
        return False
    # Zeros after a unit are legal padding, and cameras put unescaped data in other units.
    return any(
        _ZERO_RUN in unit.rstrip(b"\0")
        and (unit[0] >> 1 & 0x3F < 32 if codec.name == "hevc" else unit[0] & 0x1F in (1, 5))
        for unit in _split_nal_units(data, codec)
    )


def _split_nal_units(data: bytes, codec: Any) -> list[bytes]:
    extradata = codec.extradata or b""
    size_index = 21 if codec.name == "hevc" else 4
    if not extradata.startswith(b"\1") or len(extradata) <= size_index:  # Annex B
        return data.split(_START_CODE)
    prefix_size = (extradata[size_index] & 3) + 1
    units = []
    offset = 0
    while size := int.from_bytes(data[offset : offset + prefix_size], "big"):
        offset += prefix_size + size
        units += data[offset - size : offset].split(_START_CODE)
    return units


def has_zero_padding(packet: av.Packet) -> bool:
    return bytes(packet).endswith(_ZERO_RUN)


def is_last_packet_truncated(packets: Sequence[av.Packet], codec: Any) -> bool:
    """For HEVC `packets` from a key frame on: whether the bytes after the last affect a frame.

    The decoder reads past the end of a truncated slice with no error, but never of a whole one.
    """

    def compute_checksums(last_packet: bytes) -> list[int]:
        decoder: Any = av.CodecContext.create(codec.name, "r")
        decoder.extradata = codec.extradata
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        decoder.thread_type = "FRAME"
        decoder.thread_count = codec.thread_count
        return [
            0
            if isinstance(frame, Damage)
            else zlib.crc32(frame.to_ndarray(format="gray").tobytes())
            for frame in decode_packets(decoder, [*packets[:-1], av.Packet(last_packet)])
        ]

    data = bytes(packets[-1])
    size = len(data) + (0 if has_zero_padding(packets[-1]) else 64)
    return compute_checksums(data) != compute_checksums(data.rstrip(b"\0").ljust(size, b"\x55"))
