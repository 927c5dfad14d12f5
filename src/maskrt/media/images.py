"""Reads image files, bytes, PIL images and arrays as upright 8-bit RGB."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_placement
from maskrt.core.manifest import Preprocessing
from maskrt.core.reduced import ReducedImage
from maskrt.media.image_formats import generic, heif, jpeg, png
from maskrt.media.image_formats.header import (
    MAX_PIXELS,
    ORIENTATION_TAG,
    ImageHeader,
    Raster,
    apply_orientation,
    parse_orientation,
)
from maskrt.media.pixels import apply_cmyk_profile, convert_to_pil, convert_to_rgb

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIC")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .ppm .pgm .pbm .pnm .jp2 .avif "
    ".heic .heif".split()
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Below this size, a reduced decode saves less than the second decode for an overlay costs.
_MIN_REDUCED_PIXELS = 4_000_000
# Of the network's resolution, along each axis. It admits 4000x3000 at 1/8 scale for 416x416.
_MIN_REDUCED_RESOLUTION = 0.9
_MAX_ICC_PROFILE_BYTES = 1 << 20  # Pillow refuses to open a PNG with a larger one

EncodedImage = str | os.PathLike[str] | bytes | bytearray | memoryview
ImageLike = EncodedImage | Image.Image | np.ndarray | ReducedImage
_ENCODED_TYPES = str, os.PathLike, bytes, bytearray, memoryview


def sample_photos() -> list[Path]:
    """Return the paths of the built-in public-domain sample images."""
    return sorted(Path(str(files("maskrt.media") / "samples")).glob("*.jpg"))


def read_image(image: ImageLike) -> np.ndarray:
    """Return an upright (H, W, 3) uint8 RGB array. It may share `image`'s memory."""
    if isinstance(image, Image.Image):
        with _translate_errors("the PIL image"):
            return _read_pil_image(image)
    if isinstance(image, _ENCODED_TYPES):
        with open_image(image) as header:
            return _decode_rgb(header)
    if isinstance(image, ReducedImage):
        return image.decode_full_size()
    if hasattr(image, "__array__"):
        return _read_array(np.asarray(image))
    raise MaskrtError(
        f"expected a path, bytes, a PIL image or an array as an image, got {type(image).__name__}"
    )


def read_reduced_image(image: ImageLike, preprocessing: Preprocessing) -> np.ndarray | ReducedImage:
    """As `read_image`, but decode a large JPEG only at the resolution that the network needs."""
    if isinstance(image, ReducedImage):
        return image
    if not isinstance(image, _ENCODED_TYPES):
        return read_image(image)
    with open_image(image) as header:
        check_size(header.height, header.width)
        factor = _select_reduction(header, preprocessing)
        pixels = header.decode_reduced(factor) if factor > 1 and header.decode_reduced else None
        if pixels is None:
            return _decode_rgb(header)
        raster: Raster = pixels
        width, height = (side / factor for side in header.stored_size)
        if (height, width) != pixels.shape[:2]:  # the last row or column extends past the image
            box = 0, 0, width, height
            raster = Image.fromarray(pixels).resize(pixels.shape[1::-1], box=box)
        pixels = convert_to_rgb(apply_orientation(raster, header.orientation))
    return ReducedImage(pixels, (header.height, header.width, 3), partial(_decode_rgb, header))


def _select_reduction(header: ImageHeader, preprocessing: Preprocessing) -> int:
    if header.height * header.width < _MIN_REDUCED_PIXELS:
        return 1
    target = compute_placement((header.height, header.width), preprocessing)
    ratio = min(header.height / target.height, header.width / target.width)
    limit = ratio / _MIN_REDUCED_RESOLUTION
    return next((factor for factor in (8, 4, 2) if factor <= limit), 1)


def read_icc_profile(source: EncodedImage) -> bytes:
    """Return the profile of `read_image`'s pixels; empty unless the file has a valid RGB one."""
    with open_image(source) as header:
        profile = header.icc_profile
    size = int.from_bytes(profile[:4], "big")
    is_rgb = profile[16:20] == b"RGB " and profile[36:40] == b"acsp"
    return profile[:size] if is_rgb and size <= min(len(profile), _MAX_ICC_PROFILE_BYTES) else b""


def read_rgba(source: EncodedImage) -> np.ndarray | None:
    """Return the upright pixels before compositing, or None if the file has no transparency."""
    with open_image(source) as header:
        if header.format == "JPEG":
            return None
        raster = header.decode_stored()  # Pillow's images are lazy, so this may decode nothing
        if isinstance(raster, np.ndarray):
            if raster.shape[2:] not in ((2,), (4,)):
                return None
            raster = convert_to_pil(raster, header.bit_depth)
        if not raster.has_transparency_data or raster.mode[0] in "IF":
            return None
        return np.asarray(apply_orientation(raster.convert("RGBA"), header.orientation))


def _decode_rgb(header: ImageHeader) -> np.ndarray:
    raster = apply_cmyk_profile(decode_upright(header), header.icc_profile)
    return convert_to_rgb(raster, header.bit_depth)


@contextmanager
def open_image(source: EncodedImage) -> Iterator[ImageHeader]:
    """Parse the header. Any failure within the block is a MaskrtError that names the file."""
    is_path = isinstance(source, str | os.PathLike)
    with (
        _translate_errors(str(source) if is_path else "the image's bytes"),
        Path(source).open("rb") if is_path else io.BytesIO(source) as file,  # type: ignore[arg-type]
    ):
        yield _parse_header(file if file.seekable() else io.BytesIO(file.read()))


def decode_upright(header: ImageHeader) -> Raster:
    """Decode the image, if it is within MAX_PIXELS, and apply its orientation."""
    check_size(header.height, header.width)
    return apply_orientation(header.decode_stored(), header.orientation)


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise MaskrtError(
            f"the image is {width}x{height} pixels; it must have at least one, and the limit is "
            f"{MAX_PIXELS:,}: scale it down or cut it into tiles"
        )


def _parse_header(file: BinaryIO) -> ImageHeader:
    signature = file.read(12)
    file.seek(0)
    if signature.startswith(b"\xff\xd8\xff"):
        return jpeg.open_jpeg(file)
    if signature.startswith(png.SIGNATURE):
        return png.open_png(file)
    if signature.startswith(_TIFF_SIGNATURES):
        from maskrt.media.image_formats import tiff  # tifffile is slow to import

        return tiff.open_tiff(file)
    if signature[4:8] == b"ftyp" and signature[8:] in heif.BRANDS:
        return heif.open_heif(file)
    return generic.open_with_pillow(file)


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        formats = ", ".join(FORMATS)
        raise MaskrtError(f"cannot read {name}: damaged, or not one of {formats}") from error
    except Image.DecompressionBombError as error:
        raise MaskrtError(
            f"cannot read {name}: it is over the limit of {MAX_PIXELS:,} pixels; "
            "scale it down or cut it into tiles"
        ) from error
    except Exception as error:  # the decoders raise many types on damaged files
        reason = getattr(error, "strerror", "") or str(error).strip() or type(error).__name__
        raise MaskrtError(f"cannot read {name}: {reason}") from error


def _read_pil_image(image: Image.Image) -> np.ndarray:
    check_size(image.height, image.width)
    image.load()  # first, since the TIFF reader applies the orientation as it loads
    orientation = None
    with suppress(Exception):  # Pillow raises many types on malformed EXIF data
        orientation = image.getexif().get(ORIENTATION_TAG)
    if not isinstance(orientation, int):
        orientation = parse_orientation(image.info.get("exif") or b"")
    raster = apply_cmyk_profile(image, image.info.get("icc_profile") or b"")
    return convert_to_rgb(apply_orientation(raster, orientation))


def _read_array(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim != 2 and not (pixels.ndim == 3 and 1 <= pixels.shape[2] <= 4):
        raise MaskrtError(
            f"expected an array of shape (H, W) or (H, W, C) with 1 to 4 channels, got "
            f"{pixels.shape}; move the channels last, and pass a batch as a list"
        )
    check_size(*pixels.shape[:2])
    return convert_to_rgb(pixels)


def downscale_image(
    image: Image.Image, max_side: int, resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Downscale to at most `max_side`. Pillow's `thumbnail` can round a short side to zero."""
    if (scale := max_side / max(image.size)) >= 1:
        return image
    size = [max(round(length * scale), 1) for length in image.size]
    return image.resize(size, resample, reducing_gap=2)
