"""Draws the masks with the lowest predicted IoU, for a person to check."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

from maskrt.core.files import write_atomically
from maskrt.core.masks import Masks
from maskrt.instances import Instances
from maskrt.jobs.labelling.annotations import Box
from maskrt.media.datasets.coco import ImageInfo
from maskrt.media.datasets.document import Document
from maskrt.media.images import read_image
from maskrt.media.visualization import render_overlay

CELL_COUNT = 48
_COLUMN_COUNT = 8
_CELL_SIZE = 240
_CAPTION_HEIGHT = 32
_CAPTION_LENGTH = 34  # characters
_CONTEXT = 1.4  # a cell's side over its box's longer side
_MIN_SIDE = 48  # source pixels in a cell


class Cell(NamedTuple):
    predicted_iou: float
    image_info: ImageInfo
    annotation_id: str
    class_id: int  # an index into the document's categories
    box: Box
    mask: Masks


def write_contact_sheet(cells: Sequence[Cell], document: Document, path: Path) -> None:
    names = tuple(category.name for category in document.file.categories)
    row_count = -(-len(cells) // _COLUMN_COUNT)
    row_height = _CELL_SIZE + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (_CELL_SIZE * min(len(cells), _COLUMN_COUNT), row_height * row_count))
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    load_image = lru_cache(1)(lambda name: Image.fromarray(read_image(document.images / name)))
    # In the order of the files, so that each is decoded once.
    for index, cell in sorted(enumerate(cells), key=lambda item: item[1].image_info.file_name):
        row, column = divmod(index, _COLUMN_COUNT)
        left, top = column * _CELL_SIZE, row * row_height
        file_name = cell.image_info.file_name
        sheet.paste(_render_cell(load_image(file_name), cell, names), (left, top))
        lines = anyascii(file_name)[-_CAPTION_LENGTH:], f"id {anyascii(cell.annotation_id)}"
        caption = "\n".join(line[:_CAPTION_LENGTH] for line in lines)
        draw.text((left + 2, top + _CELL_SIZE), caption, "white", font, spacing=1)
    with write_atomically(path) as partial_path:
        sheet.save(partial_path, "JPEG", quality=90)


def _render_cell(image: Image.Image, cell: Cell, names: tuple[str, ...]) -> Image.Image:
    size = _CELL_SIZE - 4, _CELL_SIZE - 4
    corners = np.reshape(cell.box, (2, 2))
    side = round(max(_CONTEXT * np.ptp(corners, axis=0).max(), _MIN_SIDE))
    origin = (corners.mean(axis=0) - side / 2).round().astype(int)
    window = (*origin.tolist(), *(origin + side).tolist())
    # An integer reduction first bounds the size of the square crop.
    factor = max(side // (2 * _CELL_SIZE), 1)
    pixels = image.reduce(factor).transform(
        size, Image.Transform.EXTENT, [x / factor for x in window], Image.Resampling.BICUBIC
    )
    mask_window = np.subtract(window, np.tile(cell.mask.windows[0, :2], 2)).tolist()
    mask = Image.fromarray(next(cell.mask.crops())).transform(
        size, Image.Transform.EXTENT, mask_window
    )
    box = (corners - origin).reshape(1, 4) * size[0] / side
    scores, class_ids = np.array([cell.predicted_iou]), np.array([cell.class_id])
    masks = Masks.from_dense(np.array(mask)[None])
    return render_overlay(pixels, Instances(size, box, scores, class_ids, names, masks))
