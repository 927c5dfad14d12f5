import io
import struct
import sys
import zlib

import av
import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from maskrt import MaskrtError
from maskrt.media.images import open_image, read_image, sample_photos

RGB = np.array(Image.open(sample_photos()[0]).resize((96, 64)))
GREY = RGB[..., 1]
GREY_RGB = np.dstack([GREY] * 3)
RANDOM_BAND = np.random.default_rng(0).integers(0, 256, GREY.shape, np.uint8)
END_OF_IMAGE = b"\xff\xd9"


def encode_with_pillow(image, image_format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def decode_with_pillow(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def encode_with_opencv(pixels, suffix, *options):
    pixels = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    return cv2.imencode(suffix, pixels, options)[1].tobytes()


def encode_mjpeg_frame(pixel_format):
    codec = av.CodecContext.create("mjpeg", "w")
    codec.height, codec.width = GREY.shape
    codec.pix_fmt = pixel_format
    codec.time_base = 1
    return bytes(codec.encode(av.VideoFrame.from_ndarray(RGB, "rgb24"))[0])


def encode_tiff_pages(*pages, **file_options):
    with tifffile.TiffWriter(file := io.BytesIO(), **file_options) as writer:
        for pixels, options in pages:
            writer.write(pixels, metadata=None, **options)
    return file.getvalue()


def encode_tiff(pixels, byteorder="<", **options):
    return encode_tiff_pages((pixels, options), byteorder=byteorder)


def insert_jpeg_segment(data, marker, payload):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + data[2:]


def insert_png_chunk(data, chunk_type, payload, offset=33, checksum=None):
    checksum = zlib.crc32(chunk_type + payload) if checksum is None else checksum
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)
    return data[:offset] + chunk + data[offset:]


def build_exif(*entries):
    """Each entry is (tag, field type, value count, value or offset)."""
    directory = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


def assert_reads_as(data, expected, tolerance=0):
    with open_image(data) as header:
        assert (header.height, header.width) == expected.shape[:2]
    np.testing.assert_allclose(read_image(data).astype(int), expected, rtol=0, atol=tolerance)


BASELINE = encode_with_pillow(RGB, "JPEG")
PROGRESSIVE = encode_with_pillow(RGB, "JPEG", progressive=True)
SECOND_SCAN_OFFSET = PROGRESSIVE.index(b"\xff\xc4", PROGRESSIVE.index(b"\xff\xda"))
JPEGS = {
    "baseline": BASELINE,
    "progressive": PROGRESSIVE,
    "grey": encode_with_pillow(GREY, "JPEG"),
    "cmyk": encode_with_pillow(Image.fromarray(RGB).convert("CMYK"), "JPEG"),
    "rgb without a colour transform": encode_with_pillow(RGB, "JPEG", keep_rgb=True),
    "restart markers": encode_with_opencv(RGB, ".jpg", cv2.IMWRITE_JPEG_RST_INTERVAL, 2),
    "4:1:1": encode_with_opencv(RGB, ".jpg", cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111),
    "ffmpeg 4:2:2": encode_mjpeg_frame("yuvj422p"),
    "ffmpeg 4:4:4": encode_mjpeg_frame("yuvj444p"),
    "unknown jfif version": BASELINE.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "zeros in the scan header": BASELINE.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"),
    "padding between segments": BASELINE.replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "padding between scans": PROGRESSIVE[:SECOND_SCAN_OFFSET]
    + bytes(20)
    + PROGRESSIVE[SECOND_SCAN_OFFSET:],
    "padding before the end marker": BASELINE[:-2] + bytes(40) + END_OF_IMAGE,
    "flat grey at the bottom": encode_with_pillow(np.vstack([RGB, RGB * 0 + 128]), "JPEG"),
}


@pytest.mark.parametrize("name", JPEGS)
@pytest.mark.parametrize("trailer", [b"", b"motion photo" + BASELINE[:700]], ids=len)
def test_complete_jpeg_gives_the_same_pixels_as_pillow(name, trailer):
    assert_reads_as(JPEGS[name] + trailer, decode_with_pillow(JPEGS[name]))


@pytest.mark.parametrize("name", JPEGS)
def test_truncated_jpeg_with_an_end_marker_is_rejected(name):
    data = JPEGS[name]
    first_offset = data.rindex(b"\xff\xda") + 16
    for length in np.random.default_rng(0).integers(first_offset, len(data) - 45, 20):
        with pytest.raises(MaskrtError, match="truncated"):
            read_image(data[:length] + END_OF_IMAGE)


def test_jpeg_with_missing_bytes_in_the_middle_is_rejected():
    with pytest.raises(MaskrtError, match="damaged"):
        read_image(BASELINE[:900] + BASELINE[1400:])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entry",
    [(282, 2, 3, 0x3237), (531, 4, 1, 65536), (271, 2, 99, 10**9), (270, 99, 1, 0)],
    ids=["resolution as text", "value too large", "offset past the end", "unknown type"],
)
def test_malformed_exif_tag_does_not_affect_the_orientation(image_format, entry):
    exif = b"Exif\0\0" + build_exif(entry, (0x0112, 3, 1, 6))
    expected = np.rot90(decode_with_pillow(encode_with_pillow(RGB, image_format)), -1)
    assert_reads_as(encode_with_pillow(RGB, image_format, exif=exif), expected)


@pytest.mark.parametrize(
    ("marker", "payload"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"Exif\0\0not a TIFF header"),
        (0xE1, b"Exif\0\0" + build_exif((0x0112, 3, 1, 99))),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0II*\0\xff\xff"),
        (0xED, b"Photoshop 3.0\08BIM\4\4"),
        (0xEE, b"Adobe"),
    ],
)
def test_malformed_jpeg_metadata_is_ignored(marker, payload):
    assert_reads_as(insert_jpeg_segment(BASELINE, marker, payload), decode_with_pillow(BASELINE))


LARGE_PAYLOAD = zlib.compress(bytes(3_000_000))
PNG_CHUNKS = {
    "large text": (b"zTXt", b"Comment\0\0" + LARGE_PAYLOAD, None),
    "large xmp": (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE_PAYLOAD, None),
    "large profile": (b"iCCP", b"profile\0\0" + LARGE_PAYLOAD, None),
    "text named like a Pillow key": (b"tEXt", b"transparency\0yes", None),
    "short resolution": (b"pHYs", b"\0", None),
    "malformed exif": (b"eXIf", b"unknown", None),
    "wrong checksum": (b"tEXt", b"Comment\0edited", 0),
}


@pytest.mark.parametrize("name", PNG_CHUNKS)
@pytest.mark.parametrize("offset", [33, -12], ids=["before the pixels", "after the pixels"])
def test_png_metadata_is_ignored(name, offset):
    chunk_type, payload, checksum = PNG_CHUNKS[name]
    data = encode_with_pillow(RGB, "PNG")
    assert_reads_as(insert_png_chunk(data, chunk_type, payload, offset, checksum), RGB)


def test_orientation_is_read_from_xmp_and_from_png_text():
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    hex_exif = b"\nexif\n 26\n" + build_exif((0x0112, 3, 1, 6)).hex().encode() + b"\n"
    for chunk in (
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp + bytes(3_000_000))),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(hex_exif)),
    ):
        assert_reads_as(insert_png_chunk(encode_with_pillow(RGB, "PNG"), *chunk), np.rot90(RGB, -1))
    data = insert_jpeg_segment(BASELINE, 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + xmp)
    assert_reads_as(data, np.rot90(decode_with_pillow(BASELINE), -1))


def widen_samples(pixels, bit_depth):
    """Return uint16 samples whose top 8 of `bit_depth` bits are `pixels`."""
    return pixels.astype(np.uint16) << (bit_depth - 8) | (bit_depth > 8)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".pnm", ".jp2"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_bit_depth_of_a_16_bit_file_is_inferred(suffix, bit_depth):
    options = (cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000) if suffix == ".jp2" else ()
    for pixels, expected in ((RGB, RGB), (GREY, GREY_RGB)):
        data = encode_with_opencv(widen_samples(pixels, bit_depth), suffix, *options)
        assert_reads_as(data, expected)


def test_declared_bit_depth_keeps_a_dark_image_dark():
    samples = widen_samples(GREY // 8, 12)
    bits = np.unpackbits(samples.astype(">u2")[..., None].view(np.uint8), axis=2)[..., 4:]
    packed_tiff = (
        encode_tiff(np.packbits(bits.reshape(64, -1), axis=1))
        .replace(struct.pack("<HHII", 256, 4, 1, 144), struct.pack("<HHII", 256, 4, 1, 96))
        .replace(struct.pack("<HHII", 258, 3, 1, 8), struct.pack("<HHII", 258, 3, 1, 12))
    )
    for data in (
        packed_tiff,
        b"P5 96 64 4095 " + samples.astype(">u2").tobytes(),
        imagecodecs.jpeg2k_encode(samples, bitspersample=12, reversible=True),
    ):
        assert_reads_as(data, GREY_RGB // 8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_samples_are_oriented_like_8_bit_samples(orientation):
    options = {"extratags": [(0x0112, "H", 1, orientation)]}
    expected = decode_with_pillow(encode_tiff(RGB, **options))
    assert_reads_as(encode_tiff(widen_samples(RGB, 12), **options), expected)


THUMBNAIL = RGB[::4, ::4]
REDUCED = {"subfiletype": 1}
RGB_AND_BAND = np.dstack([RGB, RANDOM_BAND])
FIVE_BANDS = np.dstack([RGB_AND_BAND, RANDOM_BAND])
OPAQUE_BAND = (RANDOM_BAND > 127) * np.uint8(255)
OVER_WHITE = np.where(OPAQUE_BAND[..., None], RGB, 255)
PALETTE = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16)
PALETTE_OPTIONS = {"photometric": "palette", "colormap": PALETTE * 257}
TIFFS = {
    "thumbnail first": (encode_tiff_pages((THUMBNAIL, REDUCED), (RGB, {})), RGB),
    "unflagged thumbnail first": (encode_tiff_pages((THUMBNAIL[:, :16], {}), (RGB, {})), RGB),
    "image below its thumbnail": (
        encode_tiff_pages((THUMBNAIL, REDUCED | {"subifds": 1}), (RGB, {})),
        RGB,
    ),
    "unflagged pyramid": (encode_tiff_pages((RGB, {}), (RGB[::2, ::2], {}), (THUMBNAIL, {})), RGB),
    "palette after a thumbnail in a BigTIFF": (
        encode_tiff_pages((THUMBNAIL, REDUCED), (GREY, PALETTE_OPTIONS), bigtiff=True),
        PALETTE.T[GREY],
    ),
    "min-is-white": (encode_tiff(~GREY, photometric="miniswhite"), GREY_RGB),
    "16-bit min-is-white": (
        encode_tiff(~widen_samples(GREY, 16), photometric="miniswhite"),
        GREY_RGB,
    ),
    "12-bit big-endian min-is-white": (
        encode_tiff(widen_samples(~GREY, 12), ">", photometric="miniswhite"),
        GREY_RGB,
    ),
    "unspecified band": (encode_tiff(RGB_AND_BAND, photometric="rgb", extrasamples=[0]), RGB),
    "undeclared band": (
        encode_tiff(RGB_AND_BAND, photometric="rgb", extrasamples=[0]).replace(
            struct.pack("<HHI", 338, 3, 1), struct.pack("<HHI", 65000, 3, 1)
        ),
        RGB,
    ),
    "multispectral planes": (
        encode_tiff(
            np.moveaxis(widen_samples(FIVE_BANDS, 12), 2, 0),
            photometric="minisblack",
            planarconfig="separate",
            compression="lzw",
            tile=(48, 48),
        ),
        RGB,
    ),
    "grey and an unspecified band": (
        encode_tiff(np.dstack([GREY, RANDOM_BAND]), photometric="minisblack", extrasamples=[0]),
        GREY_RGB,
    ),
    "alpha after an unspecified band": (
        encode_tiff(np.dstack([RGB_AND_BAND, OPAQUE_BAND]), photometric="rgb", extrasamples=[0, 2]),
        OVER_WHITE,
    ),
    "premultiplied alpha": (
        encode_tiff(np.uint8([[[0, 51, 0, 51]]]), photometric="rgb", extrasamples=[1]),
        np.array([[[204, 255, 204]]]),
    ),
    "lzw": (encode_with_opencv(RGB, ".tiff"), RGB),
    "fax": (
        encode_with_pillow(GREY > 99, "TIFF", compression="group4"),
        (GREY_RGB > 99) * 255,
    ),
    "jpeg": (
        data := encode_with_pillow(RGB, "TIFF", compression="jpeg"),
        decode_with_pillow(data),
    ),
}


@pytest.mark.parametrize("name", TIFFS)
def test_tiff_gives_its_full_resolution_colour_bands(name):
    assert_reads_as(*TIFFS[name])


@pytest.mark.parametrize("second_page", [RGB[::-1], GREY, RGB[:30]], ids=["rgb", "grey", "smaller"])
def test_tiff_with_several_pages_is_rejected(second_page):
    with pytest.raises(MaskrtError, match="several pages"):
        read_image(encode_tiff_pages((RGB, {}), (second_page, {})))


@pytest.mark.parametrize("tag", [270, 274, 282, 296, 305, 700, 34665, 34675, 42113])
@pytest.mark.parametrize(
    "field", [(2, 3, 0x3237), (4, 1, 10**9), (5, 1, 8), (7, 99, 10**9)], ids=str
)
def test_malformed_tiff_metadata_is_ignored(tag, field):
    for pixels, options, expected in ((RGB, {}, RGB), (GREY, PALETTE_OPTIONS, PALETTE.T[GREY])):
        data = encode_tiff(pixels, software=False, extratags=[(65000, "I", 1, 7)], **options)
        placeholder = struct.pack("<HHII", 65000, 4, 1, 7)
        assert placeholder in data
        assert_reads_as(data.replace(placeholder, struct.pack("<HHII", tag, *field)), expected)


def test_tiff_with_too_many_samples_is_rejected_before_decoding():
    data = encode_tiff(np.zeros((1, 1, 40), np.uint8), planarconfig="contig")
    for tag in (256, 257):
        data = data.replace(
            struct.pack("<HHII", tag, 4, 1, 1), struct.pack("<HHII", tag, 4, 1, 7000)
        )
    with pytest.raises(MaskrtError, match="40 bands decode to 1,960,000,000 bytes"):
        read_image(data)


@pytest.fixture(scope="module")
def rotated_heic():
    image = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    exif = b"Exif\0\0" + build_exif((0x0112, 3, 1, 6))
    image.save(file := io.BytesIO(), quality=-1, chroma=444, exif=exif)
    return file.getvalue()


def test_heic_is_rotated_once(rotated_heic):
    assert_reads_as(rotated_heic, RGB, tolerance=3)
    with pytest.raises(MaskrtError, match="cannot read"):
        read_image(rotated_heic[: len(rotated_heic) // 2])


def test_heic_without_its_extra_names_the_extra(rotated_heic, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MaskrtError, match=r"pip install .*\[heic\]"):
        read_image(rotated_heic)


def test_avif_is_rotated_once_despite_malformed_exif():
    exif = b"Exif\0\0" + build_exif((0x0112, 3, 1, 6), (296, 3, 1, 2))
    data = encode_with_pillow(np.rot90(RGB), "AVIF", exif=exif, quality=100, subsampling="4:4:4")
    assert data.count(b"II*\0") == 1
    assert_reads_as(data, RGB, tolerance=3)
    assert_reads_as(data.replace(b"II*\0", b"????"), RGB, tolerance=3)
