import base64
import io
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import simplejpeg
from PIL import Image, ImageCms

import maskrt
from maskrt.media import images
from maskrt.media.image_formats.png import encode_png
from support.outputs import read_result_lines, write_image
from support.serving import run_server


def make_profile(size, color_space=b"RGB "):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile += np.random.default_rng(0).bytes(size - len(profile))
    return size.to_bytes(4, "big") + profile[4:16] + color_space + profile[20:]


def save_image(path, **options):
    image = Image.open(write_image(path.with_suffix(".source.png")))
    image = image.resize((4 * image.width, 4 * image.height), Image.Resampling.NEAREST)
    (pillow_heif.from_pillow(image) if path.suffix == ".heic" else image).save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_cutout_and_overlay_keep_the_icc_profile(run_segment, output_directory, tmp_path, suffix):
    profile = make_profile(70_000)  # two JPEG segments
    run_segment(save_image(tmp_path / f"a.{suffix}", icc_profile=profile), "--cutouts")
    for name in ("a.cutouts/1.png", "a.overlay.jpg"):
        assert Image.open(output_directory / name).info["icc_profile"] == profile


@pytest.mark.parametrize(
    "profile",
    [make_profile(900, b"CMYK"), make_profile(900)[:700], make_profile(1 << 21), b"text"],
    ids=["cmyk", "truncated", "too large", "malformed"],
)
def test_profile_that_does_not_describe_rgb_pixels_is_dropped(profile):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", icc_profile=profile)
    assert images.read_icc_profile(file.getvalue()) == b""


def test_large_jpeg_is_opened_once_and_gives_one_result_with_or_without_overlays(
    run_segment, red_box_bundle, tmp_path, monkeypatch
):
    source = save_image(tmp_path / "a.jpg")
    monkeypatch.setattr(images, "_MIN_REDUCED_PIXELS", 0)
    expected = maskrt.load(red_box_bundle)(source).records()
    decode_jpeg, open_path, widths, opened_paths = simplejpeg.decode_jpeg, Path.open, [], []

    def record_decode(*arguments, **options):
        widths.append((pixels := decode_jpeg(*arguments, **options)).shape[1])
        return pixels

    def record_open(path, *arguments, **options):
        opened_paths.append(path)
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_decode)
    monkeypatch.setattr(Path, "open", record_open)
    for option, full_decode_count in ("--no-overlays", 0), ("--cutouts", 1):
        widths.clear(), opened_paths.clear()
        run_segment(source, option, output_directory=tmp_path / option)
        [line] = read_result_lines(tmp_path / option)
        assert line["instances"] == expected != []
        assert widths.count(line["width"]) == full_decode_count == len(widths) - 1
        assert opened_paths.count(source) == 1


@pytest.mark.parametrize(
    ("suffix", "orientation"), [("png", 1), ("png", 3), ("tif", 3), ("webp", 1)]
)
def test_cutout_keeps_the_transparency_of_its_source(
    run_segment, output_directory, tmp_path, suffix, orientation
):
    expected = np.array(Image.open(write_image(tmp_path / "opaque.png")).convert("RGBA"))
    rows, columns = np.nonzero(expected[..., 0] > expected[..., 1])
    y, x = rows.max() - 8, columns.min() + 8  # well inside the triangular mask
    expected[y, x : x + 2] = [0, 0, 0, 0], [200, 10, 20, 100]
    (exif := Image.Exif())[0x0112] = orientation
    stored = Image.fromarray(expected).rotate(180 * (orientation == 3))
    stored.save(source := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    run_segment(source, "--cutouts")
    cutout = Image.open(output_directory / "a.cutouts/1.png")
    left, top = map(int, cutout.info["offset"].split(","))
    pixels = np.asarray(cutout)[y - top, x - left - 1 : x - left + 3]
    np.testing.assert_array_equal(pixels, expected[y, x - 1 : x + 3])


def make_cmyk_profile():
    """A lut8 profile in which every ink is neutral, and only K darkens."""
    ramp = bytes(range(256))
    matrix = (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + b"\xff\x80\x80\0\x80\x80" * 8 + ramp * 3
    header = make_profile(900, b"CMYK")[:128]
    header = header[4:8] + b"\2\x10\0\0prtrCMYKLab " + header[24:]
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    return struct.pack(">I", 144 + len(table)) + header + tags + table


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (make_cmyk_profile(), 255),
        (make_profile(900, b"CMYK"), 0),
        (make_profile(900), 0),
        (b"x", 0),
    ],
    ids=["valid", "no table", "rgb", "malformed"],
)
def test_cmyk_is_converted_through_a_valid_profile(image_format, profile, expected):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    cyan.save(file := io.BytesIO(), image_format, icc_profile=profile)
    for source in file.getvalue(), Image.open(file):
        np.testing.assert_allclose(images.read_image(source)[0, 0], [expected, 255, 255], atol=2)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1), "u1"), ((9, 7), "u1"), ((9, 7), "u2"), ((5, 1, 4), "u1")]
)
def test_encoded_png_is_read_back_by_pillow(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)[::-1]
    data = encode_png(pixels, make_profile(900), {"offset": "1,2"})
    Image.open(io.BytesIO(data)).verify()
    np.testing.assert_array_equal(image := Image.open(io.BytesIO(data)), pixels)
    assert image.info == {"icc_profile": make_profile(900), "offset": "1,2"}


def test_server_gives_the_result_and_overlay_of_segment_for_a_large_rotated_jpeg(
    run_segment, red_box_bundle, output_directory, tmp_path, monkeypatch
):
    (exif := Image.Exif())[0x0112] = 6
    source = save_image(tmp_path / "a.jpg", exif=exif, icc_profile=make_profile(900))
    monkeypatch.setattr(images, "_MIN_REDUCED_PIXELS", 0)
    run_segment(source)
    with run_server(red_box_bundle) as client:
        line = client("/segment?overlay=true", source.read_bytes()).parse_json()
    assert line["instances"] == read_result_lines(output_directory)[0]["instances"] != []
    overlay = base64.b64decode(line["overlay"].partition(",")[2])
    assert overlay == (output_directory / "a.overlay.jpg").read_bytes()
