import cv2
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.kernels import decode_masks


def run_decoding(device, coefficients, dictionary, boxes, size):
    return decode_masks(
        *(device.upload(a, np.float32) for a in (coefficients, dictionary, boxes)), size
    )


def test_integer_boxes_match_opencv_resize(device):
    rng = np.random.default_rng(0)
    dictionary = rng.normal(size=(32, 64, 64))
    coefficients = rng.normal(size=(4, 32))
    boxes = [[0, 0, 333, 201], [17, 5, 49, 69], [300, 100, 301, 101], [3, 190, 330, 197]]
    masks = run_decoding(device, coefficients, dictionary, boxes, (201, 333)).dense()
    for mask, weights, (left, top, right, bottom) in zip(masks, coefficients, boxes, strict=True):
        expected = np.full(mask.shape, -1.0)
        shape = np.tensordot(weights, dictionary, 1)
        expected[top:bottom, left:right] = cv2.resize(shape, (right - left, bottom - top))
        is_unambiguous = np.abs(expected) > 1e-3
        np.testing.assert_array_equal(mask[is_unambiguous], expected[is_unambiguous] > 0)


@given(
    seed=st.integers(0, 999),
    height=st.integers(4, 200),
    width=st.integers(4, 200),
    atom_count=st.integers(1, 9),
    rows=st.sampled_from([1, 12, 63, 65, 128]),
)
def test_fractional_boxes_match_scipy_interpolation(device, seed, height, width, atom_count, rows):
    rng = np.random.default_rng(seed)
    dictionary = rng.normal(size=(atom_count, rows, 20))
    coefficients = rng.normal(size=(3, atom_count))
    corners = rng.uniform(-3, [width - 2, height - 2], (3, 2))
    boxes = np.hstack([corners, corners + rng.uniform(4, [width + 1, height + 1], (3, 2))]).astype(
        np.float32
    )
    masks = run_decoding(device, coefficients, dictionary, boxes, (height, width)).dense()
    y, x = np.indices((height, width)) + 0.5
    for mask, weights, (left, top, right, bottom) in zip(masks, coefficients, boxes, strict=True):
        coordinates = [
            (y - top) / (bottom - top) * rows - 0.5,
            (x - left) / (right - left) * 20 - 0.5,
        ]
        shape = np.tensordot(weights, dictionary, 1)
        values = scipy.ndimage.map_coordinates(shape, coordinates, order=1, mode="nearest")
        inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        is_unambiguous = np.abs(values) > 1e-3
        np.testing.assert_array_equal(mask[is_unambiguous], (inside & (values > 0))[is_unambiguous])


def test_a_box_between_pixel_centres_gets_its_pixel(device):
    masks = run_decoding(device, [[1]], np.ones((1, 4, 4)), [[2.6, 1.1, 2.9, 1.3]], (3, 5))
    assert np.argwhere(masks.dense()[0]).tolist() == [[1, 2]]


def test_no_boxes_give_no_masks(device):
    masks = run_decoding(device, np.zeros((0, 2)), np.ones((2, 4, 4)), np.zeros((0, 4)), (3, 5))
    assert masks.dense().shape == (0, 3, 5) and masks.rle() == []


@pytest.mark.parametrize(("atom_count", "box"), [(3, [0, 0, 1, 1]), (2, [0, 0, np.nan, 1])])
def test_mismatched_coefficients_and_nan_boxes_are_rejected(atom_count, box):
    with pytest.raises(MaskrtError):
        decode_masks(np.ones((1, atom_count)), np.ones((2, 4, 4)), np.array([box]), (5, 5))
