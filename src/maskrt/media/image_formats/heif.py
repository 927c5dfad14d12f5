"""HEIC and AVIF, which share the HEIF container. HEIC needs the `heic` extra."""

import io
import re
from typing import BinaryIO

from maskrt.core.errors import require_extra
from maskrt.media.image_formats.generic import open_with_pillow
from maskrt.media.image_formats.header import ImageHeader

BRANDS = tuple(b"avif avis heic heix heim heis hevc hevx hevm hevs mif1 msf1".split())

_EXIF_ITEM = re.compile(rb"(infe\x02.{7})Exif", re.DOTALL)


def open_heif(file: BinaryIO) -> ImageHeader:
    # The container holds the rotation. The decoders skip an item of unknown type, and reject
    # an image whose EXIF item is malformed.
    data = _EXIF_ITEM.sub(rb"\1skip", file.read())
    brands = data[8 : int.from_bytes(data[:4], "big")]
    if b"avif" in brands or b"avis" in brands:
        return open_with_pillow(io.BytesIO(data))
    with require_extra("heic"):
        from pillow_heif import open_heif as open_container
    container = open_container(data)
    profile = container.info.get("icc_profile") or b""
    # libheif applies the rotation.
    return ImageHeader("HEIC", container.size, 1, container.to_pillow, icc_profile=profile)
