import ctypes
import math
import mmap
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.core.manifest import Preprocessing
from maskrt.kernels import resize, shrink
from maskrt.kernels.device import CPU
from maskrt.kernels.resize import plan_resize

SIDES = st.integers(1, 150)


def run_resize(device, image, shape, letterbox=False):
    out = device.xp.empty(shape, np.uint8)
    placement = resize(device.upload(image), out, letterbox)
    return device.download(out).transpose(1, 2, 0), placement


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@given(rows=SIDES, columns=SIDES, height=SIDES, width=SIDES)
@example(rows=1080, columns=1920, height=416, width=416)
@example(rows=1, columns=30000, height=32, width=32)
@example(rows=1, columns=1, height=5, width=7)
def test_resize_matches_opencv(device, rows, columns, height, width):
    image = make_noise(rows, columns, 3)
    out, _ = run_resize(device, image, (3, height, width))
    difference = np.abs(out.astype(int) - cv2.resize(image, (width, height)))
    # Builds of OpenCV differ from one another in the last bit.
    assert difference.max() <= 1


@pytest.mark.parametrize(
    ("size", "expected"),
    [((30, 90), (0, 13, 64, 21)), ((90, 31), (24, 0, 16, 48)), ((1, 900), (0, 23, 64, 1))],
)
def test_letterbox_centres_the_image_on_grey(device, size, expected):
    out, placement = run_resize(
        device, np.full((*size, 3), 7, np.uint8), (3, 48, 64), letterbox=True
    )
    expected_image = np.full((48, 64, 3), 128)
    expected_image[
        placement.top : placement.top + placement.height,
        placement.left : placement.left + placement.width,
    ] = 7
    assert placement == expected
    np.testing.assert_array_equal(out, expected_image)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({}, slice(13, 34)),
        ({"anchor": "top_left"}, slice(0, 21)),
        ({"rounding": "nearest"}, slice(13, 35)),
    ],
)
def test_letterbox_follows_the_manifest(device, fields, rows):
    plan = plan_resize((30, 89), Preprocessing(48, 64, letterbox=True, pad_value=114, **fields))
    out = device.xp.empty((3, 48, 64), np.uint8)
    device.loops("resize").resize_image(np.full((30, 89, 3), 7, np.uint8), plan, out)
    expected = np.full((3, 48, 64), 114)
    expected[:, rows] = 7
    np.testing.assert_array_equal(device.download(out), expected)


def test_single_plane_output_is_luma(device):
    image = make_noise(20, 30, 3)
    out, _ = run_resize(device, image, (1, 20, 30))
    np.testing.assert_allclose(
        out[..., 0].astype(int), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), atol=1
    )


def test_cpu_and_gpu_results_are_bit_identical(device):
    image = make_noise(211, 97, 3)[::-1, ::2]
    cpu_output = np.empty((3, 64, 80), np.uint8)
    resize(image, cpu_output)
    np.testing.assert_array_equal(
        run_resize(device, image, (3, 64, 80))[0], cpu_output.transpose(1, 2, 0)
    )


@pytest.mark.parametrize(
    "image", [make_noise(4, 4), make_noise(4, 4, 4), make_noise(0, 4, 3), np.zeros((4, 4, 3))]
)
def test_invalid_images_are_rejected(image):
    with pytest.raises(MaskrtError):
        resize(image, np.empty((3, 8, 8), np.uint8))


@pytest.mark.parametrize("size", [(40, 50), (190, 100), (190, 185)])
def test_shrink_matches_opencv_area_resize(device, size):
    image = cv2.GaussianBlur(make_noise(*size, 3), None, 0.7)
    out = device.xp.empty((3, 32, 32), np.uint8)
    shrink(device.upload(image), out)
    expected = cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA).astype(int)
    assert np.abs(device.download(out).transpose(1, 2, 0) - expected).mean() < 3


@given(rows=SIDES, columns=SIDES, height=st.integers(1, 30), width=st.integers(1, 30))
def test_shrink_is_the_rounded_mean_of_a_larger_resize(device, rows, columns, height, width):
    row_samples, column_samples = (
        min(math.ceil(a / b / 2), 3) for a, b in ((rows, height), (columns, width))
    )
    image = make_noise(rows, columns, 3)
    out = device.xp.empty((3, height, width), np.uint8)
    samples, _ = run_resize(device, image, (3, height * row_samples, width * column_samples))
    shrink(device.upload(image), out)
    means = samples.reshape(height, row_samples, width, column_samples, 3).mean(axis=(1, 3))
    np.testing.assert_array_equal(device.download(out).transpose(1, 2, 0), np.floor(means + 0.5))


@pytest.mark.skipif(sys.platform != "linux", reason="it protects a page through Linux's libc")
@pytest.mark.parametrize("columns", [1, 2, 3, 50])
def test_no_byte_past_the_image_is_read(columns):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    image = make_noise(4, columns, 3)
    page = np.frombuffer(memory, np.uint8, mmap.PAGESIZE)
    guard_page = ctypes.c_void_p(page.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard_page, mmap.PAGESIZE, 0) == 0
    page[-image.size :] = image.ravel()
    out, _ = run_resize(CPU, page[-image.size :].reshape(image.shape), (3, 9, 70))
    assert np.abs(out.astype(int) - cv2.resize(image, (70, 9))).max() <= 1


@pytest.mark.parametrize("plane_count", [1, 3])
def test_reversed_channels_equal_their_copy(plane_count):
    view = make_noise(31, 45, 3)[..., ::-1]
    actual, expected = (run_resize(CPU, x, (plane_count, 20, 19))[0] for x in (view, view.copy()))
    np.testing.assert_array_equal(actual, expected)


@given(rows=SIDES, columns=SIDES, height=st.integers(1, 40), width=st.integers(1, 40))
@settings(max_examples=15)
def test_devices_give_identical_pixels(gpu, rows, columns, height, width):
    image = make_noise(rows, columns, 3)
    actual, expected = (run_resize(device, image, (3, height, width))[0] for device in (gpu, CPU))
    np.testing.assert_array_equal(actual, expected)


def test_a_view_with_its_channels_reversed_is_not_copied():
    frame = make_noise(900, 1200, 3)
    out = np.empty((3, 32, 48), np.uint8)
    expected = run_resize(CPU, frame[..., ::-1], out.shape, letterbox=True)[0]  # that makes a copy
    tracemalloc.start()
    resize(frame[..., ::-1], out, letterbox=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out.transpose(1, 2, 0), expected)
    assert peak < frame.nbytes / 10
