"""What every format's reader returns, and the EXIF orientation."""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

MAX_PIXELS = 120_000_000
ORIENTATION_TAG = 0x0112

# An array has shape (H, W) or (H, W, C), and any alpha channel is last and not premultiplied.
Raster = Image.Image | np.ndarray

_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 6: "b", 8: "h", 9: "i"}  # by TIFF field type
_TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageHeader:
    """An open image file whose pixels have not been decoded."""

    format: str
    stored_size: tuple[int, int]  # (width, height) before `orientation` is applied
    orientation: int
    decode_stored: Callable[[], Raster]
    bit_depth: int | None = None  # of uint16 samples; None if the file does not declare it
    icc_profile: bytes = b""  # as stored, so possibly malformed
    # Decodes at 1/2, 1/4 or 1/8 scale, given the denominator. It returns None if it cannot.
    decode_reduced: Callable[[int], np.ndarray | None] | None = None

    @property
    def width(self) -> int:
        """Of the upright image."""
        return self.stored_size[self.orientation in (5, 6, 7, 8)]

    @property
    def height(self) -> int:
        """Of the upright image."""
        return self.stored_size[self.orientation not in (5, 6, 7, 8)]


def apply_orientation(raster: Raster, orientation: int) -> Raster:
    if (method := _TRANSPOSE_METHODS.get(orientation)) is None:
        return raster
    if isinstance(raster, Image.Image):
        return raster.transpose(method)
    # With one item for each pixel, the copy is twice as fast as Pillow's conversions.
    pixels = np.ascontiguousarray(raster).reshape(len(raster), -1).view(f"V{raster[0, 0].nbytes}")
    if orientation >= 5:
        pixels = pixels.T
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    pixels = pixels[::row_step, ::column_step].copy()
    return pixels.view(raster.dtype).reshape(pixels.shape + raster.shape[2:])


def parse_orientation(exif: bytes = b"", xmp: bytes = b"") -> int:
    """Return the orientation from `exif`, else from `xmp`, else 1.

    No other tag is parsed. Pillow's parser stops at the first tag that has an invalid offset.
    """
    exif = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
    with suppress(struct.error, KeyError):
        byte_order = {b"II": "<", b"MM": ">"}[exif[:2]]
        (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
        for index in range(entry_count):
            offset = directory_offset + 2 + 12 * index
            tag, field_type = struct.unpack_from(f"{byte_order}HH", exif, offset)
            if tag == ORIENTATION_TAG:
                value_format = byte_order + _INTEGER_FORMATS[field_type]
                return struct.unpack_from(value_format, exif, offset + 8)[0]
    match = re.search(rb"""tiff:Orientation(?:=["']|>)(\d)""", xmp)
    return int(match[1]) if match else 1
