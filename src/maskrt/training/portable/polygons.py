"""Generated objects with no texture, like machined parts. Photos have few of these."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from maskrt.training.portable.dataset import Sample, Source, encode_png, make_sample

_MIN_AREA = 120  # pixels
_MIN_CONTRAST = 25  # between the object and the background, in one channel at least


def generate_polygons(count: int, seed: int = 0) -> Iterator[Sample]:
    """Two-colour images of one polygon each, which the image's edges may touch or cut."""
    rng = np.random.default_rng(seed)
    while count:
        size = (rng.uniform(70, 300) * rng.uniform(0.75, 1.33, 2)).astype(int)
        make_vertices = _make_half_plane if rng.random() < 0.3 else _make_polygon
        image = Image.new("P", tuple(size))
        ImageDraw.Draw(image).polygon((make_vertices(rng) * (size - 1)).ravel().tolist(), 1)
        mask, colours = np.asarray(image), rng.integers(0, 256, (2, 3))
        if _MIN_AREA < mask.sum() < 0.97 * mask.size and np.ptp(colours, 0).max() > _MIN_CONTRAST:
            image.putpalette(colours.ravel().tolist())
            yield make_sample(encode_png(image), [mask], [0], Source.POLYGON)
            count -= 1


def _make_half_plane(rng: np.random.Generator) -> np.ndarray:
    """A quadrilateral, in normalized coordinates, with only one edge inside the image."""
    offsets = np.array([1, 1 + 1j, -1 + 1j, -1]) * 3 * np.exp(2j * np.pi * rng.random())
    return np.column_stack([offsets.real, offsets.imag]) + rng.uniform(0.15, 0.85, 2)


def _make_polygon(rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.2:  # a right triangle that fills half of its box
        vertices = np.delete([[0, 0], [1, 0], [1, 1], [0, 1]], rng.integers(4), axis=0)
    else:
        count = rng.choice([3, 4, 5, 6, 9, 14, 40])
        angles = (np.arange(count) + rng.uniform(0, 0.7, count)) / count + rng.random()
        radii = 1 - rng.random(count) * rng.choice([0, 0.3, 0.7]) * (count < 40)
        points = radii * np.exp(2j * np.pi * angles)
        vertices = np.column_stack([points.real, points.imag])
    vertices = (vertices - vertices.min(0)) / np.ptp(vertices, axis=0)
    # Each side of the box is inside the image, on its edge, or past it.
    is_at_edge = rng.random((2, 2)) < rng.choice([0.1, 0.6])
    overhang = rng.uniform(-0.3, 0.3, (2, 2)).clip(0)
    start, end = np.where(is_at_edge, -overhang, rng.uniform(0.03, 0.42, (2, 2)))
    return start + vertices * (1 - start - end)
