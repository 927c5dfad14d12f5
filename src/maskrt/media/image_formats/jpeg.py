"""JPEG, decoded with libjpeg's warnings: Pillow discards them and fills missing data with grey."""

import io
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import Image

from maskrt.media.image_formats.header import ImageHeader, Raster, parse_orientation

MAX_JPEG_SIDE = 65_500  # libjpeg's limit

_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_FIRST_ARITHMETIC_MARKER = 0xC9
_MARKERS_WITHOUT_PAYLOAD = frozenset([0x00, 0x01, 0xFF, *range(0xD0, 0xDA)])
_APP0 = 0xE0
_APP1 = 0xE1
_APP2 = 0xE2
_APP14 = 0xEE
_JFIF_PAYLOAD = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_ICC_PREFIX = b"ICC_PROFILE\0"  # followed by the segment's number and the segment count
_MAX_ICC_SEGMENT_BYTES = 65_519
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
# The libjpeg warnings after which it substitutes pixels. The others concern only the syntax.
_DATA_LOSS_WARNING = re.compile("premature end of data|bad Huffman|bad arithmetic|instead of RST")


def open_jpeg(file: BinaryIO) -> ImageHeader:
    """Parse up to the first scan, and keep only the segments that determine the pixels."""
    header = bytearray(_START_OF_IMAGE)
    exif = xmp = frame = b""
    frame_marker = 0
    icc_segments: dict[bytes, bytes] = {}
    for marker, payload in _read_segments(file):
        if marker in _FRAME_MARKERS and not frame:
            frame_marker = marker
            frame = payload
        elif marker == _START_OF_SCAN and frame_marker in _SEQUENTIAL_MARKERS:
            payload = payload[:-3] + b"\0\x3f\0"  # unused here, and some phones write zeros
        elif marker == _APP0 and payload.startswith(b"JFIF\0"):
            payload = _JFIF_PAYLOAD  # only its presence matters: it implies YCbCr
        elif marker == _APP14 and payload.startswith(b"Adobe") and len(payload) >= 12:
            pass  # names the colour transform
        elif marker >= _APP0:
            if marker == _APP1 and payload.startswith(b"Exif\0\0"):
                exif = exif or payload
            elif marker == _APP1 and payload.startswith(_XMP_PREFIX):
                xmp = payload
            elif marker == _APP2 and payload.startswith(_ICC_PREFIX):
                icc_segments.setdefault(payload[12:13], payload[14:])
            continue
        header += _pack_segment(marker, payload)
    if len(frame) < 6:
        raise ValueError("the JPEG is damaged: it has no frame header")
    height, width, channel_count = struct.unpack_from(">HHB", frame, 1)

    @cache
    def read_data() -> bytes:
        return b"".join([header, file.read()])

    def decode_reduced(factor: int) -> np.ndarray | None:
        size = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        try:
            return simplejpeg.decode_jpeg(read_data(), strict=True, **size)
        except ValueError:  # `decode_pixels` distinguishes damage from harmless warnings
            return None

    def decode_pixels() -> Raster:
        data = read_data()
        try:
            if channel_count != 4:
                return simplejpeg.decode_jpeg(data, strict=True)
            cmyk = simplejpeg.decode_jpeg(data, "CMYK", strict=True)
            return Image.frombytes("CMYK", (width, height), cmyk.data, "raw", "CMYK;I")
        except ValueError as error:
            if _DATA_LOSS_WARNING.search(str(error)):
                raise ValueError(f"the JPEG is truncated or damaged ({error})") from error
        # Strict decoding also stops at harmless warnings and at unusual chroma subsampling.
        image = _decode_leniently(data)
        if frame_marker < _FIRST_ARITHMETIC_MARKER:  # arithmetic coding may omit final zeros
            _check_last_scan(data, len(header), image)
        return image

    return ImageHeader(
        "JPEG",
        (width, height),
        parse_orientation(exif, xmp),
        decode_pixels,
        icc_profile=b"".join(icc_segments[number] for number in sorted(icc_segments)),
        decode_reduced=None if channel_count == 4 else decode_reduced,
    )


def encode_jpeg(pixels: np.ndarray, icc_profile: bytes = b"") -> bytes:
    """Encode contiguous RGB pixels. Pillow would first copy them to its own layout."""
    data = simplejpeg.encode_jpeg(pixels, quality=90, colorsubsampling="420", fastdct=False)
    offsets = range(0, len(icc_profile), _MAX_ICC_SEGMENT_BYTES)
    payloads = (
        _ICC_PREFIX + bytes([number, len(offsets)]) + icc_profile[start:][:_MAX_ICC_SEGMENT_BYTES]
        for number, start in enumerate(offsets, 1)
    )
    jfif_end = len(_START_OF_IMAGE + _pack_segment(_APP0, _JFIF_PAYLOAD))
    segments = [_pack_segment(_APP2, payload) for payload in payloads]
    return b"".join([data[:jfif_end], *segments, data[jfif_end:]])


def _pack_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _read_segments(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield (marker, payload) through the first scan header, skipping bytes between segments."""
    previous_byte = b""
    while byte := file.read(1):
        if previous_byte == b"\xff" and byte[0] not in _MARKERS_WITHOUT_PAYLOAD:
            length = int.from_bytes(file.read(2), "big")
            yield byte[0], file.read(max(length - 2, 0))
            if byte[0] == _START_OF_SCAN:
                return
        previous_byte = byte
    raise ValueError("the JPEG is truncated: it ends before its first scan")


def _decode_leniently(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.load()
    return image


def _check_last_scan(data: bytes, scan_offset: int, image: Image.Image) -> None:
    """Bytes inserted before the end marker change the pixels only if the scan is incomplete."""
    if (end_offset := data.find(_END_OF_IMAGE, scan_offset)) < 0:
        return
    padded = data[:end_offset].rstrip(b"\xff") + bytes(range(254, 0, -1)) + _END_OF_IMAGE
    if _decode_leniently(padded).tobytes() != image.tobytes():
        raise ValueError("the JPEG is truncated: its end marker precedes the end of its pixel data")
