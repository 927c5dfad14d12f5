"""TIFF: selects the full-resolution image, and its colour and alpha bands."""

import io
import math
import struct
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC

from maskrt.media.image_formats.header import (
    MAX_PIXELS,
    ORIENTATION_TAG,
    ImageHeader,
    Raster,
    parse_orientation,
)
from maskrt.media.pixels import convert_to_uint8

_MAX_PAGES = 64  # that are examined; a pyramid has fewer levels
_MAX_THUMBNAIL_SIDE = 256
_MAX_DECODED_BYTES = 8 * MAX_PIXELS  # 16-bit RGBA at the pixel limit
_XMP_TAG = 700
_ICC_PROFILE_TAG = 34675
_BAND_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_BYTE_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
)
# Size, sample layout, strips and tiles, fax options, palette, JPEG tables and YCbCr.
_PIXEL_TAGS = frozenset(
    [256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 332, 338, 339, 347]
).union(range(322, 326), range(512, 522), range(529, 533))

Page = Any  # tifffile.TiffPage


def open_tiff(file: BinaryIO) -> ImageHeader:
    page = _select_page(tifffile.TiffFile(file))
    xmp = page.tags.valueof(_XMP_TAG)
    orientation = page.tags.valueof(ORIENTATION_TAG)
    if not isinstance(orientation, int):
        orientation = parse_orientation(xmp=xmp if isinstance(xmp, bytes) else b"")
    bit_depth = page.bitspersample if page.bitspersample in range(9, 16) else None
    profile = page.tags.valueof(_ICC_PROFILE_TAG)
    return ImageHeader(
        "TIFF",
        (page.imagewidth, page.imagelength),
        orientation,
        partial(_decode_with_pillow, page, file)
        if _should_use_pillow(page)
        else partial(_decode_bands, page, bit_depth),
        bit_depth,
        profile if isinstance(profile, bytes) else b"",
    )


def _should_use_pillow(page: Page) -> bool:
    """Pillow converts other colour spaces and bilevel data, and its LZW decoder is faster."""
    if page.compression == COMPRESSION.LZW and page.dtype == np.uint8:
        band_layout = page.photometric, page.samplesperpixel, page.bitspersample
        if band_layout in ((PHOTOMETRIC.MINISBLACK, 1, 8), (PHOTOMETRIC.RGB, 3, 8)):
            return True
    return not (
        page.photometric in _BAND_PHOTOMETRICS
        and page.compression in _BYTE_COMPRESSIONS
        and page.bitspersample in range(8, 65)
    )


def _select_page(tiff: tifffile.TiffFile) -> Page:
    """Return the one page that is not a thumbnail, a pyramid level or a transparency mask."""
    pages: list[Page] = list(islice(tiff.pages, _MAX_PAGES))
    if not pages:
        raise ValueError("the TIFF is truncated or damaged: it has no image directory")
    if pages[0].subfiletype & FILETYPE.REDUCEDIMAGE:  # TIFF/EP stores the image below its thumbnail
        pages += islice(pages[0].pages or (), _MAX_PAGES)
    auxiliary_flags = FILETYPE.REDUCEDIMAGE | FILETYPE.MASK
    pages = [page for page in pages if not page.subfiletype & auxiliary_flags] or pages[:1]
    largest = max(pages, key=_count_pixels)
    if largest.imagedepth > 1 or any(
        page is not largest and not _is_reduced_copy(page, largest) for page in pages
    ):
        raise ValueError(
            "the TIFF has several pages, and an input is one image; save each page as a file, "
            "as in: magick pages.tif page-%d.tif"
        )
    return largest


def _count_pixels(page: Page) -> int:
    return page.imagewidth * page.imagelength


def _is_reduced_copy(page: Page, largest: Page) -> bool:
    """For writers that set no NewSubfileType: judge by the size and the aspect ratio."""
    scale = math.sqrt(_count_pixels(page) / max(_count_pixels(largest), 1))
    if scale <= 1 / 4 and max(page.imagewidth, page.imagelength) <= _MAX_THUMBNAIL_SIDE:
        return True
    return (
        scale <= 0.55
        and abs(page.imagewidth - scale * largest.imagewidth) <= 1
        and abs(page.imagelength - scale * largest.imagelength) <= 1
    )


def _decode_bands(page: Page, bit_depth: int | None) -> np.ndarray:
    """Pillow keeps 8 bits of a colour sample, and reads few combinations of bands."""
    byte_count = max(page.size, math.prod(page.chunks)) * math.ceil(page.bitspersample / 8)
    if byte_count > _MAX_DECODED_BYTES:
        raise ValueError(
            f"the TIFF's {page.samplesperpixel} bands decode to {byte_count:,} bytes, and the "
            f"limit is {_MAX_DECODED_BYTES:,}; save only the bands to segment"
        )
    if len(page.dataoffsets) < math.prod(page.chunked):  # tifffile would fill the rest with zeros
        raise ValueError("the TIFF is damaged: it lists too few strips or tiles")
    samples = page.asarray(squeeze=False, maxworkers=1)  # (planes, depth, H, W, interleaved bands)
    bands = np.moveaxis(samples[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    alpha_types = {
        index: extra_type
        for index, extra_type in enumerate(
            page.extrasamples, page.samplesperpixel - len(page.extrasamples)
        )
        if extra_type in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    }
    alpha_index = min(alpha_types, default=page.samplesperpixel)
    # GDAL labels the bands of a colour image as grey and extras, unless they are 8-bit RGB.
    color = bands[..., :3] if alpha_index >= 3 else bands[..., 0]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        color = ~convert_to_uint8(color, bit_depth)
    if not alpha_types:
        return np.ascontiguousarray(color)
    color = convert_to_uint8(color, bit_depth)
    alpha = convert_to_uint8(bands[..., alpha_index], bit_depth)
    if alpha_types[alpha_index] == EXTRASAMPLE.ASSOCALPHA:
        color = (color.T * np.float32(255) / alpha.T.clip(1)).T.round().clip(0, 255)
    return np.dstack([color.astype(np.uint8), alpha])


def _decode_with_pillow(page: Page, file: BinaryIO) -> Raster:
    """Give Pillow a copy of the file whose only directory is `page`, less its metadata tags."""
    layout = page.parent.tiff
    file.seek(0)
    data = bytearray(file.read())
    entries = [
        data[tag.offset : tag.offset + layout.tagsize]
        for tag in page.tags
        if tag.code in _PIXEL_TAGS
    ]
    directory = b"".join(
        [struct.pack(layout.tagnoformat, len(entries)), *entries, bytes(layout.offsetsize)]
    )
    data[page.offset : page.offset + len(directory)] = directory
    struct.pack_into(layout.offsetformat, data, layout.offsetsize, page.offset)
    return Image.open(io.BytesIO(data), formats=["TIFF"])
