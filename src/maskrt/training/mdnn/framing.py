"""Generates close-ups of an object, and views with no object, which the heads must distinguish."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from maskrt.training.mdnn.composites import crop_background, make_plain_background
from maskrt.training.mdnn.sources import Sample, Source

_MIN_CLOSE_UP_SIDE = 48  # in source pixels
_MAX_ATTEMPTS = 4


def make_close_up(sources: list[Source], rng: np.random.Generator) -> Sample:
    """Return a crop that a salient object fills, or that cuts it."""
    # The larger of two objects needs less enlarging, so blur does not identify a close-up.
    candidates = (sources[index]() for index in rng.integers(len(sources), size=2))
    sample = max(candidates, key=lambda sample: np.count_nonzero(sample.labels))
    foreground = sample.labels > 0
    if not foreground.any():
        return sample
    if rng.random() < 0.12:
        sample = _replace_background(sample, rng)
    if rng.random() < 0.5:  # the largest instance alone
        foreground = sample.labels == np.bincount(sample.labels[foreground]).argmax()
    rows, columns = ndimage.find_objects(foreground.view(np.uint8))[0]
    low, high = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
    size = np.array(foreground.shape[::-1])
    for _ in range(_MAX_ATTEMPTS):
        sides = (high - low) * rng.uniform(0.55, 1.1) * rng.uniform(0.85, 1.15, 2)
        sides = np.minimum(sides.astype(int).clip(_MIN_CLOSE_UP_SIDE), size)
        centre = (low + high) / 2 + (high - low) * rng.normal(0, 0.12, 2)
        start = (centre - sides / 2).astype(int).clip(0, size - sides)
        crop = sample.crop(*start, *(start + sides))
        if 0.15 < (crop.labels > 0).mean() < rng.uniform(0.9, 1.03):
            return crop.flip_horizontally() if rng.random() < 0.5 else crop
    return sample


def _replace_background(sample: Sample, rng: np.random.Generator) -> Sample:
    """Return `sample` on a plain background, as in a product photo."""
    image = Image.fromarray(sample.image)
    colours = make_plain_background(rng).image
    if rng.random() < 0.5:
        colours = np.full_like(colours, rng.integers(235, 256))
    background = Image.fromarray(colours).resize(image.size, Image.Resampling.BILINEAR)
    alpha = Image.fromarray((sample.labels > 0) * np.uint8(255)).filter(ImageFilter.BoxBlur(0.5))
    return replace(sample, image=np.asarray(Image.composite(image, background, alpha)))


def make_empty_view(sources: list[Source], side: int, rng: np.random.Generator) -> Sample:
    """Return the background of a photo, a mosaic of one, or a generated texture."""
    kind = rng.random()
    crops = (
        crop_background(sources[index](), rng)
        for index in rng.integers(len(sources), size=_MAX_ATTEMPTS if kind < 0.85 else 0)
    )
    image = crop.image if (crop := next(filter(None, crops), None)) else _make_texture(side, rng)
    if kind < 0.12:  # mirrored tiles keep a small crop sharp, as real textures are
        padding = [(0, int(length * rng.uniform(0.5, 3))) for length in image.shape[:2]]
        image = np.pad(image, [*padding, (0, 0)], "symmetric")
    labels = np.zeros(image.shape[:2], np.uint8)
    return Sample(image, labels, salient=True, has_instance_labels=True)


def _make_texture(side: int, rng: np.random.Generator) -> np.ndarray:
    """Return noise at a few scales, sometimes over stripes or a grid."""
    pixels = rng.uniform(20, 235) + rng.normal(0, 30, 3) + np.zeros((side, side, 1))
    for _ in range(rng.integers(1, 4)):
        rows, columns = (side ** rng.uniform(0.25, 1) * rng.uniform(0.5, 1, 2)).astype(int) + 1
        noise = rng.integers(0, 256, (rows, columns, rng.choice([1, 3])), np.uint8)
        layer = Image.fromarray(noise.repeat(3 // noise.shape[2], axis=2))
        layer = layer.resize((side, side), Image.Resampling.BICUBIC)
        pixels += (np.asarray(layer) - 128.0) * rng.uniform(0.1, 1) ** 2
    if rng.random() < 0.4:
        y, x = np.indices((side, side)) / side * rng.uniform(4, 30)
        angle = rng.choice([0, rng.uniform(0, np.pi)])
        phases = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        duty_cycle = rng.choice([0.1, 0.5])
        lines = sum(
            phase % 1 < duty_cycle for phase in rng.permutation(phases)[: rng.integers(1, 3)]
        )
        pixels += (np.asarray(lines) % 2)[..., None] * (rng.normal(0, 80) + rng.normal(0, 25, 3))
    return pixels.clip(0, 255).astype(np.uint8)
