from collections.abc import Sequence

import numpy as np

from maskrt.core.intrinsics import prefetch
from maskrt.core.jit import jit
from maskrt.core.reduced import get_pixels
from maskrt.kernels.cpu.bilinear import LANES, LOAD_BYTES, interpolate_pixels
from maskrt.kernels.device import CPU
from maskrt.kernels.resize import ResizePlan

# Weights are fixed point and sums are rounded as in OpenCV, so that a detector gets the same
# pixels as there, and the CPU and GPU results are bit-identical.
_WEIGHT_SCALE = 2048
_TAIL_ROWS = 3  # the two rows from which a load can leave the image, and the row above them


@jit
def _find_neighbours(index: int, source: int, target: int) -> tuple[int, int, int]:
    """The two source pixels around a target pixel's centre, and the second's weight."""
    position = np.float32((index + 0.5) * (source / target) - 0.5)
    first = int(np.floor(position))
    weight = int(np.rint((position - np.float32(first)) * np.float32(_WEIGHT_SCALE)))
    return max(first, 0), min(first + 1, source - 1), weight


@jit
def _find_rows(image: np.ndarray, tail: np.ndarray, y: int, height: int) -> tuple[int, int, int]:
    """The addresses of a target row's two source rows, and the second's weight."""
    rows, row_bytes = image.shape
    first, second, weight = _find_neighbours(y, rows, height)
    if weight == 0:
        second = first
    base = np.int64(image.ctypes.data)
    if second >= rows - 2:
        base = np.int64(tail.ctypes.data) - max(rows - _TAIL_ROWS, 0) * row_bytes
    return base + first * row_bytes, base + second * row_bytes, weight


@jit
def _resize_bilinear(
    image: np.ndarray,
    out: np.ndarray,
    left: int,
    top: int,
    width: int,
    height: int,
    pad_value: int,
    is_bgr: bool,
) -> None:
    rows, columns = image.shape[0], image.shape[1] // 3
    if width < out.shape[2] or height < out.shape[1]:
        out.fill(pad_value)
    # A load may end past its row, so the last rows are read from a padded copy.
    last_rows = image[max(rows - _TAIL_ROWS, 0) :].ravel()
    tail = np.empty(len(last_rows) + LOAD_BYTES, np.uint8)
    for index in range(len(last_rows)):
        tail[index] = last_rows[index]
    padded_width = width + -width % LANES
    offsets, x_weights = np.empty(padded_width, np.uint32), np.empty((padded_width, 2), np.int16)
    for x in range(padded_width):
        first, second, weight = _find_neighbours(min(x, width - 1), columns, width)
        weight *= second - first
        offsets[x], x_weights[x, 0], x_weights[x, 1] = 3 * first, _WEIGHT_SCALE - weight, weight
    line = np.empty((3, padded_width), np.uint8)
    for y in range(height):
        upper, lower, weight = _find_rows(image, tail, y, height)
        next_upper, next_lower, _ = _find_rows(image, tail, min(y + 1, height - 1), height)
        green = np.int64(line.ctypes.data) + padded_width
        step = -padded_width if is_bgr else padded_width
        for x in range(0, padded_width, LANES):
            for lane in range(0, LANES, 4):  # skipping rows defeats hardware prefetch
                prefetch(next_upper + offsets[np.uintp(x + lane)])
                prefetch(next_lower + offsets[np.uintp(x + lane)])
            interpolate_pixels(
                (upper, lower),
                (_WEIGHT_SCALE - weight, weight),
                np.int64(offsets.ctypes.data) + 4 * x,
                np.int64(x_weights.ctypes.data) + 4 * x,
                (green + x - step, green + x, green + x + step),
            )
        if len(out) == 1:
            for x in range(width):
                line[0, x] = (77 * line[0, x] + 150 * line[1, x] + 29 * line[2, x] + 128) >> 8
        for plane in range(len(out)):
            source, target = line[plane], out[plane, top + y][left:]
            for x in range(width):
                target[x] = source[x]


def resize_image(image: np.ndarray, plan: ResizePlan, out: np.ndarray) -> None:
    is_bgr = image.strides[2] < 0  # OpenCV's users pass frame[..., ::-1], which needs no copy
    rows = CPU.upload(image[..., ::-1] if is_bgr else image).reshape(len(image), -1)
    rows.flags.writeable = False  # avoids a Numba specialisation for writable arrays
    if plan.row_samples * plan.column_samples == 1:
        _resize_bilinear(rows, out, *plan.placement, plan.pad_value, is_bgr)
    else:
        height = out.shape[1] * plan.row_samples
        width = out.shape[2] * plan.column_samples
        samples = np.empty((len(out), height, width), np.uint8)
        _resize_bilinear(rows, samples, 0, 0, width, height, plan.pad_value, is_bgr)
        _average_blocks(samples, out)


def resize_frames(frames: Sequence[tuple[np.ndarray, ResizePlan]], out: np.ndarray) -> None:
    for (image, plan), planes in zip(frames, out, strict=True):
        resize_image(get_pixels(image), plan, planes)


@jit
def _average_blocks(samples: np.ndarray, out: np.ndarray) -> None:
    """Each pixel of the planes `out` is the rounded mean of its block of `samples`."""
    planes, height, width = out.shape
    block_height, block_width = samples.shape[1] // height, samples.shape[2] // width
    sums, reciprocal = (
        np.empty(samples.shape[2], np.uint16),
        np.float32(1 / (block_height * block_width)),
    )
    rounding = np.float32(block_height * block_width // 2 + 0.5)
    for plane in range(planes):
        for y in range(height):
            sums.fill(0)
            for row in range(y * block_height, (y + 1) * block_height):
                source = samples[plane, row]
                for x in range(len(sums)):
                    sums[x] += source[x]
            target = out[plane, y]
            for x in range(width):
                # Constant strides, so that the loop vectorises.
                if block_width == 3:
                    total = sums[3 * x] + sums[3 * x + 1] + sums[3 * x + 2]
                else:
                    total = sums[2 * x] + sums[2 * x + 1] if block_width == 2 else sums[x]
                target[x] = np.int32((np.float32(np.int32(total)) + rounding) * reciprocal)
