"""Draws instances over their image."""

from __future__ import annotations

import colorsys
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from maskrt.core.errors import MaskrtError
from maskrt.core.jit import jit
from maskrt.media.fonts import select_font
from maskrt.media.images import ImageLike, read_image

if TYPE_CHECKING:
    from maskrt.instances import Instances

Color = tuple[int, int, int]

_UNCONFIRMED_COLOR = (200, 200, 200)  # of an instance that has no track yet
_TINT_WEIGHT = 104  # of 256
_SHADOW_OPACITY = 0.6


def render_overlay(image: ImageLike, instances: Instances) -> Image.Image:
    return Image.fromarray(draw_on_copy(image, instances))


def draw_on_copy(image: ImageLike, instances: Instances) -> np.ndarray:
    pixels = np.array(read_image(image), order="C")
    if pixels.shape[:2] != instances.size:
        raise MaskrtError(
            f"these instances are from a {instances.size[1]}x{instances.size[0]} image, "
            f"but the image to draw on is {pixels.shape[1]}x{pixels.shape[0]}"
        )
    draw_instances(pixels, instances)
    return pixels


def draw_instances(pixels: np.ndarray, instances: Instances) -> None:
    """Draw in place, on a contiguous RGB array of the size `instances.size`."""
    line_width = max(round(min(instances.size) / 500), 1)
    colors = _select_colors(instances)
    if instances.masks is not None:
        masks = instances.masks[::-1]  # the highest score is drawn last
        for window, crop, color in zip(masks.windows, masks.crops(), colors[::-1], strict=True):
            _blend_mask(pixels, crop, window[0], window[1], line_width + 1, color)
    boxes = instances.boxes.clip(0, np.array(instances.size[::-1] * 2) - 1).astype(np.int64)
    labels, font_size = instances.labels, 6 + 6 * line_width
    for index in reversed(range(len(instances))):
        tag = _render_tag(labels[index], f"{instances.scores[index]:.2f}", font_size)
        if instances.track_ids is not None and (track_id := instances.track_ids[index]) >= 0:
            tag = np.hstack([_render_tag(f"#{track_id}", "", font_size), tag])
        _draw_box(pixels, boxes[index], line_width, tag, colors[index])


def _select_colors(instances: Instances) -> list[Color]:
    """By track, else by class, else from left to right. An order by score would flicker."""
    if instances.track_ids is not None:
        indices = instances.track_ids
    elif len(instances.names) > 1:
        indices = instances.class_ids
    else:
        indices = np.argsort(np.argsort(instances.boxes[:, 0] + instances.boxes[:, 2]))
    return [_get_color(index) if index >= 0 else _UNCONFIRMED_COLOR for index in indices.tolist()]


def _get_color(index: int) -> Color:
    """Consecutive indices have hues a golden angle apart, so that they are easy to distinguish."""
    saturation = (0.75, 0.55, 0.35)[index % 3]  # for indices 8, 13 or 26 apart, whose hues are near
    red, green, blue = colorsys.hsv_to_rgb((0.33 + index * 0.618034) % 1, saturation, 255)
    return round(red), round(green), round(blue)


@lru_cache(maxsize=1024)
def _render_tag(label: str, score: str, size: int) -> np.ndarray:
    """Return the text's coverage mask. It is cached: rendering costs more than the overlay."""
    default_font = cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    text, font_path = select_font(label)
    if font_path is None:
        runs = [(f"{text} {score}", default_font)]
    else:  # a font for one script may have no digits
        runs = [(text, ImageFont.truetype(font_path, size)), (f" {score}", default_font)]
    offsets = [0, *accumulate(int(font.getlength(run)) for run, font in runs)]
    tag = Image.new("L", (offsets[-1] + 4, size + size // 4 + 1))
    baseline = default_font.getmetrics()[0]
    for offset, (run, font) in zip(offsets, runs, strict=False):
        ImageDraw.Draw(tag).text((offset + 2, baseline), run, fill=255, font=font, anchor="ls")
    return np.array(tag)


@jit
def _draw_box(
    pixels: np.ndarray,
    box: np.ndarray,
    line_width: int,
    tag: np.ndarray,
    color: Color,
) -> None:
    """Draw the outline inside the inclusive `box`, and above it `tag` in black on `color`."""
    box_pixels = pixels[box[1] : box[3] + 1, box[0] : box[2] + 1]
    left = max(min(box[0], pixels.shape[1] - tag.shape[1]), 0)
    top = max(box[1] - tag.shape[0], 0)
    tag_pixels = pixels[top : top + tag.shape[0], left : left + tag.shape[1]]
    for channel in range(3):
        box_pixels[:line_width, :, channel] = box_pixels[-line_width:, :, channel] = color[channel]
        box_pixels[:, :line_width, channel] = box_pixels[:, -line_width:, channel] = color[channel]
        for y in range(tag_pixels.shape[0]):
            for x in range(tag_pixels.shape[1]):
                tag_pixels[y, x, channel] = color[channel] * (255 - tag[y, x]) // 255


@jit
def _blend_mask(
    pixels: np.ndarray, mask: np.ndarray, left: int, top: int, border_width: int, color: Color
) -> None:
    """Tint `mask`, with an opaque border inside its outline and a shadow outside.

    The shadow separates touching masks of one colour. The count of mask pixels in a square around
    a pixel is linear in its distance to the outline, which gives anti-aliased edges.
    """
    radius, (height, width) = border_width, mask.shape
    side = 2 * radius + 1
    start, stop = max(left - radius, 0), min(left + width + radius, pixels.shape[1])
    column_counts = np.zeros(width + 4 * radius + 1, np.int32)
    mask_columns = column_counts[2 * radius + 1 :]
    tint = np.empty(3 * (stop - start), np.uint16)
    for index in range(len(tint)):
        tint[index] = color[index % 3] * _TINT_WEIGHT
    for y in range(-radius, min(height + radius, len(pixels) - top)):
        for row, sign in ((y + radius, 1), (y - radius - 1, -1)):
            if 0 <= row < height:
                source = mask[row]
                for x in range(width):
                    mask_columns[x] += sign * source[x]
        if top + y < 0:
            continue
        output = pixels[top + y].reshape(-1)[3 * start :]
        leaving = column_counts[start - left + radius :]
        entering, count, x = leaving[side:], leaving[:side].sum(), 0
        while x < stop - start:
            count += entering[x] - leaving[x]
            end = x + 1
            if count == 0 or count == side * side:
                while end < stop - start and entering[np.uint64(end)] == leaving[np.uint64(end)]:
                    end += 1
                span = output[3 * x : 3 * end]
                for index in range(len(span) if count else 0):
                    span[index] = np.uint16(span[index] * (256 - _TINT_WEIGHT) + tint[index]) >> 8
            else:
                depth = count / side - radius  # 1 in the outermost mask pixel of a straight edge
                coverage = min(max(depth, 0), 1)
                border = min(max(border_width + 1 - depth, 0), 1)
                weight = coverage * (_TINT_WEIGHT + (256 - _TINT_WEIGHT) * border) / 256
                shadow = _SHADOW_OPACITY * min(max(depth + border_width / 2, 0), 1) * (1 - coverage)
                column = start + x - left
                if depth < 0 and 0 <= y < height and 0 <= column < width and mask[y, column]:
                    weight, shadow = 1.0, 0.0  # a part that is thinner than the border
                for channel in range(3):
                    output[3 * x + channel] = (
                        output[3 * x + channel] * (1 - weight - shadow)
                        + color[channel] * weight
                        + 0.5
                    )
            x = end
