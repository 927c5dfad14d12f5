import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from maskrt import MaskrtError
from maskrt.media.images import downscale_image, read_image, sample_photos

RGB = np.array(Image.open(sample_photos()[0]).resize((45, 31)))
GREY = RGB[..., 1]
GREY_RGB = np.dstack([GREY] * 3)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, image_format, **options
    )
    return buffer.getvalue()


def encode_tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def read_all_input_types(data, directory):
    path = directory / "fotó 写真.IMG"
    path.write_bytes(data)
    with Image.open(path) as opened:
        first, *others = map(read_image, [path, str(path), data, bytearray(data), opened, opened])
    for other in others:
        np.testing.assert_array_equal(other, first)
    assert first.dtype == np.uint8
    return first


PALETTE = Image.fromarray(RGB).quantize(16)
FILES = {
    "png": (encode_image(RGB, "PNG"), RGB),
    "webp": (encode_image(RGB, "WEBP", lossless=True), RGB),
    "tiff": (encode_tiff(RGB), RGB),
    "grey": (encode_image(GREY, "PNG"), GREY_RGB),
    "rgba": (encode_image(Image.fromarray(RGB).convert("RGBA"), "PNG"), RGB),
    "palette": (
        encode_image(PALETTE, "PNG"),
        np.reshape(PALETTE.getpalette(), (-1, 3))[np.array(PALETTE)],
    ),
    "cmyk": (encode_image(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
    "16-bit grey": (encode_image(GREY * np.uint16(257), "PNG"), GREY_RGB),
    "16-bit pgm": (cv2.imencode(".pgm", GREY * np.uint16(257))[1].tobytes(), GREY_RGB),
    "16-bit big-endian": (encode_tiff(GREY * np.uint16(256), byteorder=">"), GREY_RGB),
    "16-bit colour png": (cv2.imencode(".png", RGB[..., ::-1] * np.uint16(257))[1].tobytes(), RGB),
    "16-bit colour tiff": (encode_tiff(RGB * np.uint16(257)), RGB),
    "dark 16-bit pgm": (b"P5 1 1 65535 \x0a\x0a", np.full((1, 1, 3), 10)),
    "8 bits in a 16-bit pgm": (b"P5 1 1 65535 \x00\xf0", np.full((1, 1, 3), 240)),
    "float tiff": (encode_tiff(GREY / np.float32(255)), GREY_RGB),
    "one pixel": (encode_image(RGB[:1, :1], "PNG"), RGB[:1, :1]),
}


@pytest.mark.parametrize("name", FILES)
def test_files_decode_to_expected_pixels(name, tmp_path):
    data, expected = FILES[name]
    np.testing.assert_array_equal(read_all_input_types(data, tmp_path), expected)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    data = encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=100)
    np.testing.assert_allclose(read_all_input_types(data, tmp_path).astype(int), RGB, atol=4)


# How a camera stores the upright image under each EXIF orientation.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(image_format, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(
        image_format, {}
    )
    data = encode_image(STORED[orientation], image_format, exif=exif, **options)
    np.testing.assert_allclose(read_all_input_types(data, tmp_path).astype(int), RGB, atol=4)


def test_transparent_pixels_are_composited_over_white(tmp_path):
    rgba = np.array([[[9, 9, 9, 0], [9, 9, 9, 255], [0, 0, 0, 128]]], np.uint8)
    expected = [[[255] * 3, [9] * 3, [127] * 3]]
    assert read_image(rgba).tolist() == expected
    assert read_all_input_types(encode_image(rgba, "PNG"), tmp_path).tolist() == expected


ARRAYS = {
    "fortran": (np.asfortranarray(RGB), RGB),
    "strided": (RGB[::-2, 1::3], RGB[::-2, 1::3]),
    "grey": (GREY, GREY_RGB),
    "one channel": (GREY[..., None], GREY_RGB),
    "16-bit": (RGB * np.uint16(257), RGB),
    "12 bits in 16": (RGB.astype(np.uint16) * 16 + 7, RGB),
    "dark 16-bit": (RGB // 8 * np.uint16(257), RGB // 8),
    "12 bits with 16-bit alpha": (
        np.dstack([RGB.astype(np.uint16) * 16 + 7, np.full(GREY.shape, 65535, np.uint16)]),
        RGB,
    ),
    "float64": (RGB / 255, RGB),
    "float16": ((RGB / 255).astype(np.float16), RGB),
    "int64": (RGB.astype(np.int64), RGB),
    "bool": (GREY > 99, (GREY_RGB > 99) * 255),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_convert_to_expected_pixels(name):
    array, expected = ARRAYS[name]
    np.testing.assert_array_equal(read_image(array), expected)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB.astype(np.float32), "no clear scale"),
        (RGB / 128 - 1, "no clear scale"),
        (np.full((2, 2, 3), np.nan), "no clear scale"),
        (RGB.transpose(2, 0, 1), "channels last"),
        (RGB[None], "batch as a list"),
        (RGB[:0], "at least one"),
        (np.broadcast_to(np.uint8(0), (20000, 20000, 3)), "limit"),
        (None, "got NoneType"),
        (b"", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not one of"),
        ("no/such/file.jpg", "no/such/file.jpg: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_error_names_the_cause(image, message):
    with pytest.raises(MaskrtError, match=message):
        read_image(image)


@given(
    image_format=st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"]),
    fraction=st.floats(0, 0.9),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_an_error(image_format, fraction):
    data = encode_image(RGB, image_format)
    with pytest.raises(MaskrtError, match="cannot read"):
        read_image(data[: int(len(data) * fraction)])


@pytest.mark.parametrize("side", [11_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_rejected_from_the_header(side):
    data = bytearray(encode_image(RGB, "PNG"))
    data[16:24] = struct.pack(">2I", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(MaskrtError, match="120,000,000"):
        read_image(data)


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((5000, 1), (640, 1)), ((2, 9000), (1, 640)), ((1920, 1080), (640, 360)), ((9, 7), (9, 7))],
)
def test_downscaling_keeps_aspect_ratio_and_nonzero_sides(size, expected_size):
    assert downscale_image(Image.new("RGB", size), 640).size == expected_size
