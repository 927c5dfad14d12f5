"""PNG. It is decoded without its metadata chunks, which Pillow rejects if large or malformed."""

import io
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import Image

from maskrt.media.image_formats.header import ImageHeader, Raster, parse_orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PIXEL_CHUNKS = (b"PLTE", b"tRNS", b"IDAT")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_UP_FILTER = 2  # each byte minus the one above it
_XMP_KEYWORD = b"XML:com.adobe.xmp"
_HEX_EXIF_KEYWORD = b"Raw profile type exif"  # written by ImageMagick
_MAX_METADATA_BYTES = 1 << 20  # of a chunk, that are read for the orientation or the profile


def open_png(file: BinaryIO) -> ImageHeader:
    start = file.read(26)
    if len(start) < 26 or start[12:16] != b"IHDR":
        raise ValueError("the PNG is truncated or damaged: it does not start with an IHDR chunk")
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", start, 16)
    pixel_ranges: list[list[int]] = [[0, len(SIGNATURE)]]
    metadata: dict[bytes, bytes] = {}
    for chunk_type, offset, length in _read_chunks(file):
        if chunk_type in _PIXEL_CHUNKS or offset == len(SIGNATURE):  # only the first IHDR
            if pixel_ranges[-1][1] != offset:
                pixel_ranges.append([offset, offset])
            pixel_ranges[-1][1] += length + 12
        elif chunk_type == b"eXIf":
            metadata[b"exif"] = file.read(min(length, _MAX_METADATA_BYTES))
        elif chunk_type == b"iCCP" and chunk_type not in metadata:
            profile = file.read(min(length, _MAX_METADATA_BYTES)).partition(b"\0")[2]
            metadata[chunk_type] = _decode_text(chunk_type, profile)
        elif chunk_type in _TEXT_CHUNKS:
            keyword, _, text = file.read(min(length, _MAX_METADATA_BYTES)).partition(b"\0")
            if keyword in (b"exif", _HEX_EXIF_KEYWORD, _XMP_KEYWORD) and keyword not in metadata:
                metadata[keyword] = _decode_text(chunk_type, text)
    with suppress(ValueError, IndexError):
        digits = metadata.get(_HEX_EXIF_KEYWORD, b"").split(b"\n", 3)[3]
        metadata.setdefault(b"exif", bytes.fromhex(digits.decode()))

    def decode_pixels() -> Raster:
        file_size = file.seek(0, io.SEEK_END)
        parts = []
        for start_offset, end_offset in pixel_ranges:
            file.seek(start_offset)
            parts.append(file.read(min(end_offset, file_size) - start_offset))
        is_truncated = pixel_ranges[-1][1] > file_size
        data = b"".join([*parts, b"" if is_truncated else _END_CHUNK])
        if bit_depth == 16 and color_type != 0:  # Pillow would keep only the high bytes
            from imagecodecs import png_decode

            return png_decode(data)
        return Image.open(io.BytesIO(data), formats=["PNG"])

    orientation = parse_orientation(metadata.get(b"exif", b""), metadata.get(_XMP_KEYWORD, b""))
    profile = metadata.get(b"iCCP", b"")
    return ImageHeader("PNG", (width, height), orientation, decode_pixels, icc_profile=profile)


def encode_png(
    pixels: np.ndarray, icc_profile: bytes = b"", text: Mapping[str, str] | None = None
) -> bytes:
    """Encode (H, W) grey or (H, W, 4) RGBA, as uint8 or uint16.

    libdeflate with one fixed filter is over twice as fast as Pillow or libpng at their fastest.
    """
    from imagecodecs import deflate_encode

    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels, f">u{pixels.itemsize}").reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    color_type = 0 if pixels.ndim == 2 else 6
    chunks = [(b"IHDR", struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, color_type))]
    if icc_profile:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(icc_profile, 1)))
    chunks += [(b"tEXt", f"{key}\0{value}".encode()) for key, value in (text or {}).items()]
    chunks.append((b"IDAT", bytes(deflate_encode(filtered, level=1))))  # type: ignore[arg-type]
    parts = [SIGNATURE]
    for chunk_type, data in chunks:
        checksum = zlib.crc32(data, zlib.crc32(chunk_type))
        parts += [struct.pack(">I4s", len(data), chunk_type), data, struct.pack(">I", checksum)]
    return b"".join([*parts, _END_CHUNK])


def _read_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's (type, offset, data length), with `file` positioned at its data."""
    offset = file.seek(len(SIGNATURE))
    previous_type = b""
    has_pixel_data = False
    while len(prefix := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", prefix)
        # IDAT chunks are consecutive, so an interruption is damage and not metadata.
        is_interrupted = has_pixel_data and chunk_type == b"IDAT" and previous_type != b"IDAT"
        if chunk_type == b"IEND" or is_interrupted or not chunk_type.isalnum():
            return
        yield chunk_type, offset, length
        has_pixel_data |= chunk_type == b"IDAT"
        previous_type = chunk_type
        offset = file.seek(offset + length + 12)


def _decode_text(chunk_type: bytes, text: bytes) -> bytes:
    """`text` is the chunk's data after its keyword. A malformed one gives no bytes."""
    if chunk_type in (b"zTXt", b"iCCP"):
        compressed = text[1:]
    elif chunk_type == b"iTXt" and text.startswith(b"\1"):
        compressed = text[2:].split(b"\0", 2)[-1]
    else:
        return text
    try:
        return zlib.decompressobj().decompress(compressed, _MAX_METADATA_BYTES)
    except zlib.error:
        return b""
