"""Converts decoded pixels of any mode, dtype and bit depth to 8-bit RGB."""

import io
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from maskrt.core.errors import MaskrtError

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14)


def convert_to_rgb(raster: Image.Image | np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Return an (H, W, 3) uint8 array. `bit_depth` is as in `convert_to_uint8`."""
    if isinstance(raster, Image.Image) and raster.mode[0] in "IF":  # Pillow would clip to white
        is_16_bit_pgm = raster.mode == "I" and raster.format == "PPM"
        raster = np.asarray(raster, np.uint16 if is_16_bit_pgm else None)
    if isinstance(raster, np.ndarray):
        if raster.shape[2:] == (3,):
            return convert_to_uint8(raster, bit_depth)
        raster = convert_to_pil(raster, bit_depth)
    if raster.has_transparency_data:
        # Over white, as a viewer shows it: colours under transparent pixels are not visible.
        layer = raster.convert("RGBA")
        raster = Image.new("RGB", raster.size, "white")
        raster.paste(layer, mask=layer)
    return np.asarray(raster if raster.mode == "RGB" else raster.convert("RGB"))


def apply_cmyk_profile(
    raster: Image.Image | np.ndarray, icc_profile: bytes
) -> Image.Image | np.ndarray:
    """Convert a CMYK image with a valid profile to sRGB, and return any other unchanged.

    Ink amounts have no standard colours, so a conversion without the profile is far off.
    """
    if isinstance(raster, Image.Image) and raster.mode == "CMYK" and icc_profile:
        with suppress(ImageCms.PyCMSError):
            return _build_cmyk_transform(icc_profile).apply(raster)
    return raster


@lru_cache(maxsize=2)
def _build_cmyk_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform:
    profiles = io.BytesIO(icc_profile), ImageCms.createProfile("sRGB")
    # Without its one-pixel cache, a transform can run on several threads.
    return ImageCms.buildTransform(*profiles, "CMYK", "RGB", flags=ImageCms.Flags.NOCACHE)


def convert_to_pil(pixels: np.ndarray, bit_depth: int | None = None) -> Image.Image:
    """Return an 8-bit image in mode L, LA, RGB or RGBA, by the number of channels."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] in (2, 4) and pixels.dtype != np.uint8:
        # An opaque alpha of 65535 says nothing about the bit depth of the colours.
        parts = pixels[..., :-1], pixels[..., -1]
        return Image.fromarray(np.dstack([convert_to_uint8(part, bit_depth) for part in parts]))
    pixels = convert_to_uint8(pixels, bit_depth)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def convert_to_uint8(pixels: Any, bit_depth: int | None = None) -> np.ndarray:
    """`bit_depth` is the number of bits that uint16 samples use; None infers it from them."""
    kind = pixels.dtype.kind
    if kind == "u" and pixels.itemsize == 1:
        return pixels
    if kind == "u" and pixels.itemsize == 2:
        return (pixels >> ((bit_depth or _infer_bit_depth(pixels)) - 8)).astype(np.uint8)
    if kind not in "biuf":
        raise MaskrtError(f"expected an array of numbers as an image, got dtype {pixels.dtype}")
    minimum = pixels.min()
    maximum = pixels.max()
    # Resampling a float image leaves values slightly outside 0..1.
    if kind in "bf" and minimum >= -0.01 and maximum <= 1.01:
        return np.rint(pixels.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    if kind in "iu" and minimum >= 0 and maximum <= 255:
        return pixels.astype(np.uint8)
    raise MaskrtError(
        f"a {pixels.dtype} image with values from {minimum:g} to {maximum:g} has no clear scale; "
        "pass uint8 (0..255), uint16 (0..65535) or floats in 0..1"
    )


def _infer_bit_depth(pixels: np.ndarray) -> int:
    """Cameras store 10, 12 or 14 bits in the low bits of a uint16, and files do not say so."""
    used_bits = int(pixels.max()).bit_length()
    bit_depth = next((depth for depth in _SENSOR_BIT_DEPTHS if used_bits <= depth), 16)
    # A dark image that was scaled up from 8 bits has only multiples of 257, or of 256.
    if bit_depth < 16 and any(not (pixels % factor).any() for factor in (256, 257)):
        return 16
    return bit_depth
