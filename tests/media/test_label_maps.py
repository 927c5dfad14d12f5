import numpy as np
import pytest
from PIL import Image, ImageFilter

from maskrt import MaskrtError
from maskrt.media.datasets.label_maps import find_pairs, read_label_map

LABELS = np.zeros((48, 64), np.uint8)
LABELS[8:40, 8:24] = 1
LABELS[8:40, 24:48] = 2
WHITE = Image.fromarray((LABELS > 0) * np.uint8(255))
COLORS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def add_ignored_row(labels, ignore_index):
    labels = labels.copy()
    labels[7] = ignore_index
    return Image.fromarray(labels)


def add_noise(image):
    pixels = np.array(image)
    pixels[::5, 50::3] = 1
    return Image.fromarray(pixels)


def make_voc_label_map():
    image = add_ignored_row(LABELS, 255)
    image.putpalette([*COLORS.ravel().tolist(), *[224, 224, 192] * 253])
    return image


MASK_FILES = {
    "numbers.png": (Image.fromarray(LABELS), True),
    "16-bit numbers.png": (Image.fromarray(LABELS * np.uint16(1000)), True),
    "spread greys.png": (Image.fromarray(LABELS * np.uint8(127)), True),
    "colours.png": (Image.fromarray(COLORS[LABELS]), True),
    "voc.png": (make_voc_label_map(), True),
    "ignore index.png": (add_ignored_row(LABELS, 255), True),
    "ignore index in rgb.png": (add_ignored_row(LABELS, 255).convert("RGB"), True),
    "ignore index and sparse ids.tif": (add_ignored_row(LABELS * 13, 255), True),
    "ignore index in 16 bits.png": (add_ignored_row(LABELS.astype(np.uint16), 255), True),
    "16-bit ignore index.png": (add_ignored_row(LABELS * np.uint16(1000), 65535), True),
    "negative ignore index.tif": (add_ignored_row(LABELS.astype(np.int32), -1), True),
    "greys up to white.png": (Image.fromarray(np.uint8([0, 128, 255])[LABELS]), True),
    "noisy white.png": (add_noise(WHITE), False),
    "white.png": (WHITE, False),
    "one bit.png": (WHITE.convert("1"), False),
    "white rgb.bmp": (WHITE.convert("RGB"), False),
    "16-bit white.png": (Image.fromarray((LABELS > 0) * np.uint16(65535)), False),
    "alpha.png": (Image.merge("LA", [Image.new("L", WHITE.size, 255), WHITE]), False),
    "black alpha.png": (Image.merge("LA", [Image.new("L", WHITE.size, 0), WHITE]), False),
    "soft.png": (WHITE.filter(ImageFilter.GaussianBlur(0.6)), False),
    "lossy.jpg": (WHITE, False),
}


@pytest.mark.parametrize("name", MASK_FILES)
def test_mask_encodings_give_the_same_labels(name, tmp_path):
    image, separate = MASK_FILES[name]
    image.save(tmp_path / name)
    label_map = read_label_map(tmp_path / name)
    assert label_map.separate == separate
    np.testing.assert_array_equal(label_map.labels, LABELS if separate else LABELS > 0)


def test_ignore_index_is_recognized_among_many_consecutive_ids(tmp_path):
    expected = np.arange(201, dtype=np.uint8).repeat(4)[None].repeat(8, axis=0)
    add_ignored_row(expected, 255).save(tmp_path / "a.png")
    expected[7] = 0
    np.testing.assert_array_equal(read_label_map(tmp_path / "a.png").labels, expected)


def test_jpeg_label_map_is_rejected(tmp_path):
    Image.fromarray(LABELS).save(tmp_path / "a.jpg")
    with pytest.raises(MaskrtError, match="lossy"):
        read_label_map(tmp_path / "a.jpg")


def test_pairs_are_matched_by_name_and_mismatches_are_reported(tmp_path):
    for name in ("images/a.JPG", "images/b.png", "masks/a.png", "masks/b_mask.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        WHITE.resize((64, 40 if "b_" in name else 48)).save(tmp_path / name)
    first, second = find_pairs(tmp_path / "images", tmp_path / "masks")
    assert (first.mask.name, second.mask.name) == ("a.png", "b_mask.png")
    with pytest.raises(MaskrtError, match="64x48 when upright, but its mask is 64x40"):
        second.read()
    first.mask.unlink()
    with pytest.raises(MaskrtError, match=r"one mask named a .* found 0"):
        find_pairs(tmp_path / "images", tmp_path / "masks")
