"""The formats whose headers Pillow parses."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile

from maskrt.media.image_formats.header import ImageHeader, Raster, parse_orientation

# Named, because some of Pillow's other readers pass the file to an external program.
_FORMATS = ("WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_PRECISION_OFFSET = 42  # of the first component's Ssiz field in a JPEG 2000 codestream


def open_with_pillow(file: BinaryIO) -> ImageHeader:
    image = Image.open(file, formats=_FORMATS)
    orientation = parse_orientation(image.info.get("exif") or b"", image.info.get("xmp") or b"")
    is_16_bit = _has_16_bit_samples(image, file)

    def decode_pixels() -> Raster:
        if not is_16_bit or image.mode not in ("RGB", "RGBA"):
            return image
        # Pillow would keep only the high bytes.
        if image.format == "PPM":
            file.seek(image.tile[0][2])
            sample_count = image.height * image.width * 3
            if len(data := file.read(2 * sample_count)) < 2 * sample_count:
                raise ValueError("the PPM is truncated")
            return np.frombuffer(data, ">u2").reshape(image.height, image.width, 3)
        from imagecodecs import jpeg2k_decode

        file.seek(0)
        return jpeg2k_decode(file.read())

    # Pillow scales samples of any other declared depth to the full range.
    bit_depth = None if is_16_bit else 16
    profile = image.info.get("icc_profile") or b""
    return ImageHeader(
        str(image.format), image.size, orientation, decode_pixels, bit_depth, profile
    )


def _has_16_bit_samples(image: ImageFile.ImageFile, file: BinaryIO) -> bool:
    if image.format == "PPM":
        decoder_name, _, _, arguments = image.tile[0]
        return (decoder_name, arguments) in (("raw", "I;16B"), ("ppm", ("RGB", 65535)))
    if image.format == "JPEG2000":
        file.seek(0)
        _, marker, codestream = file.read(1 << 20).partition(_CODESTREAM_START)
        return (marker + codestream)[_PRECISION_OFFSET : _PRECISION_OFFSET + 1] == b"\x0f"
    return False
