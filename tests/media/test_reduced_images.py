import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from maskrt import MaskrtError
from maskrt.core.manifest import Preprocessing
from maskrt.media import images
from maskrt.media.images import read_image, read_reduced_image, sample_photos

PREPROCESSING = Preprocessing(32, 32)


@pytest.fixture(autouse=True)
def reduce_small_images(monkeypatch):
    monkeypatch.setattr(images, "_MIN_REDUCED_PIXELS", 100 * 100)


def encode_large_jpeg(size, orientation=1, mode="RGB", image_format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    # Smooth, so that resampling filters agree and only a shift changes the pixels.
    photo = Image.open(sample_photos()[0]).resize((12, 12)).resize(size).convert(mode)
    photo.save(file := io.BytesIO(), image_format, exif=exif, quality=95, **options)
    return file.getvalue()


@pytest.mark.parametrize("size", [(400, 320), (401, 313)])
@pytest.mark.parametrize(
    "options",
    [*({"orientation": n} for n in range(1, 9)), {"mode": "L"}, {"progressive": True}],
    ids=str,
)
def test_reduced_pixels_span_exactly_the_upright_image(size, options, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(data := encode_large_jpeg(size, **options))
    upright = ImageOps.exif_transpose(Image.open(path)).convert("L")
    reduced = read_reduced_image(path, PREPROCESSING)
    path.unlink()
    assert reduced.shape == (upright.height, upright.width, 3) and reduced.pixels.shape[0] <= 51
    expected = np.array(upright.resize(reduced.pixels.shape[1::-1], Image.Resampling.BOX), int)
    assert np.abs(Image.fromarray(reduced.pixels).convert("L") - expected).mean() < 1.2
    np.testing.assert_array_equal(read_image(reduced), read_image(data))


@pytest.mark.parametrize(
    ("preprocessing", "expected_width"),
    [
        (Preprocessing(64, 64), 320),
        (Preprocessing(64, 64, letterbox=True), 80),
        (Preprocessing(16, 160), 160),
    ],
)
def test_reduction_keeps_the_network_resolution(preprocessing, expected_width):
    reduced = read_reduced_image(encode_large_jpeg((640, 160)), preprocessing)
    assert reduced.pixels.shape[1] == expected_width


@pytest.mark.parametrize(
    "data",
    [
        encode_large_jpeg((96, 96)),
        encode_large_jpeg((400, 40)),
        encode_large_jpeg((400, 320), mode="CMYK"),
        encode_large_jpeg((400, 320), image_format="WEBP"),
        encode_large_jpeg((400, 320))[:-2] + b"padding before the end marker\xff\xd9",
    ],
    ids=["small", "narrow", "cmyk", "webp", "harmless warning"],
)
def test_other_files_are_decoded_at_full_size(data):
    np.testing.assert_array_equal(read_reduced_image(data, PREPROCESSING), read_image(data))


@pytest.mark.parametrize("progressive", [False, True])
def test_reduced_decoding_rejects_the_same_damage(progressive):
    data = encode_large_jpeg((400, 320), progressive=progressive)
    rng, rejected_count = np.random.default_rng(0), 0
    for start in rng.integers(700, len(data) - 100, 10):
        for tail in (b"", b"\xff\xd9", data[start + 50 :]):
            damaged = data[:start] + tail
            try:
                expected = read_image(damaged)
            except MaskrtError:
                rejected_count += 1
                with pytest.raises(MaskrtError, match="cannot read"):
                    read_reduced_image(damaged, PREPROCESSING)
            else:
                image = read_reduced_image(damaged, PREPROCESSING)
                np.testing.assert_array_equal(read_image(image), expected)
    assert rejected_count >= 20
