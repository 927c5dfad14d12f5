"""Cut-outs: soft alpha and foreground colours at the source resolution, from a binary mask.

Alpha is solved in a band around the mask's outline, from coarse to fine. The coarsest level moves
the outline onto the image's edges, and each finer level solves only where alpha is still soft.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from maskrt.core.jit import jit
from maskrt.core.masks import Masks
from maskrt.media.matting_solver import dilate_mask, solve_alpha

_BAND_FRACTION = 0.03  # the band's radius, as a fraction of the square root of the mask's area
_MIN_BAND_RADIUS = 2.0
_MAX_COARSE_RADIUS = 5  # the image is halved until the band's radius is at most this
_MAX_BAND_DEPTH = 0.6  # of a thin part or gap, whose core therefore stays fixed
_SOFT_BAND_FRACTION = 0.6  # of the radius, around the moved outline
_MIN_DISPLACEMENT = 0.25  # mean, in pixels of a level; below it the outline is already on the edges
_COARSE_ITERATIONS, _FINE_ITERATIONS = 16, 6
# The solver leaves a faint haze across the band, which a gain in contrast removes.
_COARSE_CONTRAST, _FINAL_CONTRAST = 1.6, 1.08
_AXIAL_STEP, _DIAGONAL_STEP = 5, 7  # of the chamfer distance


class Cutout(NamedTuple):
    left: int
    top: int
    pixels: np.ndarray  # (h, w, 4) uint8, not premultiplied; zero where alpha is zero


def extract_cutouts(
    image: np.ndarray, masks: Masks, source_rgba: np.ndarray | None = None
) -> Iterator[Cutout]:
    """Each is cropped to its nonzero alpha, or is one transparent pixel.

    If `image` was composited from `source_rgba`, no pixel is more opaque than it is there.
    """
    for (left, top, right, bottom), crop in zip(masks.windows.tolist(), masks.crops(), strict=True):
        radius = max(_BAND_FRACTION * math.sqrt(np.count_nonzero(crop)), _MIN_BAND_RADIUS)
        margin = math.ceil(2.5 * radius)  # both bands, and background beyond them
        x, y = max(left - margin, 0), max(top - margin, 0)
        window = np.s_[y : bottom + margin, x : right + margin]
        pixels = image[window].copy()
        alpha = np.zeros(pixels.shape[:2], np.uint8)
        alpha[top - y : bottom - y, left - x : right - x] = crop * np.uint8(255)
        alpha = _estimate_alpha(pixels, alpha, radius)
        if source_rgba is not None:
            np.minimum(alpha, source_rgba[window][..., 3], out=alpha)
        rows, columns = np.flatnonzero(alpha.any(axis=1)), np.flatnonzero(alpha.any(axis=0))
        if not len(rows):
            yield Cutout(left, top, np.zeros((1, 1, 4), np.uint8))
            continue
        rgba = _estimate_foreground(pixels, alpha)
        if source_rgba is not None:  # the file has these pixels' colours without a background
            is_translucent = (source_rgba[window][..., 3] < 255) & (alpha > 0)
            rgba[is_translucent, :3] = source_rgba[window][is_translucent, :3]
        rgba = rgba[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
        yield Cutout(x + int(columns[0]), y + int(rows[0]), rgba)


def _estimate_alpha(pixels: np.ndarray, alpha: np.ndarray, radius: float) -> np.ndarray:
    pyramid = [pixels]
    while radius > _MAX_COARSE_RADIUS:
        pyramid.append(np.asarray(Image.fromarray(pyramid[-1]).reduce(2)))
        radius /= 2
    mask, has_moved = _move_outline(pyramid, alpha, radius)
    if not has_moved and len(pyramid) > 1:  # an accurate mask needs a band of half the width
        pyramid.pop()
        mask, _ = _move_outline(pyramid, alpha, radius)
    alpha = mask * np.uint8(255)
    band = _find_band(mask, max(_SOFT_BAND_FRACTION * radius, _MIN_BAND_RADIUS))
    iteration_count = _COARSE_ITERATIONS
    while len(pyramid) > 1:
        solve_alpha(pyramid.pop(), alpha, band, iteration_count, _COARSE_CONTRAST)
        height, width = pyramid[-1].shape[:2]
        box = 0, 0, width / 2, height / 2
        alpha = np.array(
            Image.fromarray(alpha).resize((width, height), Image.Resampling.BILINEAR, box)
        )
        band, iteration_count = dilate_mask(_is_soft(alpha)), _FINE_ITERATIONS
    solve_alpha(pixels, alpha, band, iteration_count, _FINAL_CONTRAST)
    return alpha


def _move_outline(
    pyramid: list[np.ndarray], source_alpha: np.ndarray, radius: float
) -> tuple[np.ndarray, bool]:
    """The coarsest level's mask, moved onto edges within `radius`, and whether it moved."""
    alpha = np.array(Image.fromarray(source_alpha).reduce(2 ** (len(pyramid) - 1)))
    mask = alpha > 127
    band = _find_band(mask, radius)
    solve_alpha(pyramid[-1], alpha, band, _COARSE_ITERATIONS, contrast=1)
    smoothed = np.asarray(Image.fromarray(alpha).filter(ImageFilter.BoxBlur(0.5)))
    moved = np.where(band, smoothed, alpha) > 127
    perimeter = np.count_nonzero(dilate_mask(mask) != mask)
    if np.count_nonzero(moved != mask) > _MIN_DISPLACEMENT * perimeter:
        return moved, True
    return mask, False


def _is_soft(alpha: np.ndarray) -> np.ndarray:
    return (alpha > 0) & (alpha < 255)


@jit
def _measure_depth(mask: np.ndarray) -> np.ndarray:
    """The chamfer distance to the nearest pixel of the other value, in units of `_AXIAL_STEP`."""
    height, width = mask.shape
    depth = np.full(mask.shape, 1 << 20, np.int32)
    for sign in (1, -1):
        for y in range(height) if sign > 0 else range(height - 1, -1, -1):
            for x in range(width) if sign > 0 else range(width - 1, -1, -1):
                for dy, dx in ((-1, -1), (-1, 0), (-1, 1), (0, -1)):
                    row, column = y + sign * dy, x + sign * dx
                    if 0 <= row < height and 0 <= column < width:
                        step = _DIAGONAL_STEP if dx and dy else _AXIAL_STEP
                        distance = depth[row, column] * (mask[row, column] == mask[y, x]) + step
                        depth[y, x] = min(depth[y, x], distance)
    return depth


@jit
def _find_band(mask: np.ndarray, radius: float) -> np.ndarray:
    """The pixels within `radius` of the outline, except the cores of thin parts and gaps."""
    depth, extent = _measure_depth(mask), math.ceil(radius)
    band = np.zeros_like(mask)
    for y, x in np.ndindex(mask.shape):
        if depth[y, x] <= radius * _AXIAL_STEP:
            top, bottom = max(y - extent, 0), min(y + extent + 1, mask.shape[0])
            left, right = max(x - extent, 0), min(x + extent + 1, mask.shape[1])
            max_depth = 0
            for step in (2 * extent, 1):  # one of the corners is usually deep enough
                for row in range(top, bottom, step):
                    for column in range(left, right, step):
                        is_same_side = mask[row, column] == mask[y, x]
                        max_depth = max(max_depth, is_same_side * depth[row, column])
                if depth[y, x] <= _MAX_BAND_DEPTH * max_depth:
                    band[y, x] = True
                    break
    return band


def _estimate_foreground(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """RGBA, without the background's share of each soft pixel (Forte and Pitié, 2021)."""
    is_soft = _is_soft(alpha)
    foreground, background = (
        _propagate_colors(pixels, alpha == value, is_soft) for value in (255, 0)
    )
    output = np.zeros((*alpha.shape, 4), np.uint8)
    _write_visible_pixels(pixels, alpha, foreground, background, output)
    return output


@jit
def _write_visible_pixels(
    pixels: np.ndarray,
    alpha: np.ndarray,
    foreground: np.ndarray,
    background: np.ndarray,
    output: np.ndarray,
) -> None:
    for y in range(alpha.shape[0]):
        for x in range(alpha.shape[1]):
            if alpha[y, x] == 255:
                for channel in range(3):
                    output[y, x, channel] = pixels[y, x, channel]
            elif alpha[y, x]:
                weight = alpha[y, x] / 255
                for channel in range(3):
                    color = foreground[y, x, channel]
                    blend = weight * color + (1 - weight) * background[y, x, channel]
                    residual = pixels[y, x, channel] - blend
                    output[y, x, channel] = min(max(color + weight * residual + 0.5, 0), 255)
            output[y, x, 3] = alpha[y, x]


def _propagate_colors(pixels: np.ndarray, is_source: np.ndarray, is_soft: np.ndarray) -> np.ndarray:
    """A copy of `pixels` whose soft pixels are filled from the nearest source pixels."""
    is_adjacent = dilate_mask(is_source)
    queue = np.flatnonzero(is_soft & is_adjacent)
    output, size = pixels.copy(), len(queue)
    queue = np.resize(queue, np.count_nonzero(is_soft))
    _fill_breadth_first(output, is_source, is_soft & ~is_adjacent, queue, size)
    return output


@jit
def _fill_breadth_first(
    pixels: np.ndarray, is_filled: np.ndarray, is_pending: np.ndarray, queue: np.ndarray, size: int
) -> None:
    """Set each pixel in `queue[:size]` to its filled neighbours' mean, and queue pending ones."""
    height, width = is_filled.shape
    position = 0
    while position < size:
        y, x = divmod(queue[position], width)
        red = green = blue = count = 0
        for row in range(max(y - 1, 0), min(y + 2, height)):
            for column in range(max(x - 1, 0), min(x + 2, width)):
                if is_filled[row, column]:
                    red, green = red + pixels[row, column, 0], green + pixels[row, column, 1]
                    blue, count = blue + pixels[row, column, 2], count + 1
                elif is_pending[row, column]:
                    is_pending[row, column] = False
                    queue[size], size = row * width + column, size + 1
        for channel, total in enumerate((red, green, blue)):
            pixels[y, x, channel] = total / count + 0.5
        is_filled[y, x], position = True, position + 1
