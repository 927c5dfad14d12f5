"""Synthetic images with a known number of salient objects: cutouts pasted on backgrounds."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage

from maskrt.training.mdnn.sources import FRAGMENT_LABEL, Sample, Source, TrainingSet

T = TypeVar("T")

# The probabilities of pasting 0, 1, 2, ... objects.
_COUNT_PROBABILITIES = 0.08, 0.08, 0.24, 0.24, 0.16, 0.10, 0.06, 0.04
_MAX_ATTEMPTS = 6


def make_composite(datasets: Sequence[TrainingSet], side: int, rng: np.random.Generator) -> Sample:
    count = int(rng.choice(len(_COUNT_PROBABILITIES), p=_COUNT_PROBABILITIES))
    # The other datasets may contain unlabelled salient objects, so they rarely supply backgrounds.
    background_set = _choose_random(datasets, rng) if count and rng.random() < 0.5 else datasets[0]
    backgrounds = (
        _choose_background(_choose_random(background_set.sources, rng)(), rng)
        for _ in range(_MAX_ATTEMPTS * (rng.random() < 0.93))
    )
    canvas = (next(filter(None, backgrounds), None) or make_plain_background(rng)).resize(side)
    image = Image.fromarray(canvas.image)
    labels = canvas.labels
    has_instance_labels = canvas.has_instance_labels
    categories = [category for dataset in datasets for category in dataset.cutouts]
    if not categories:
        return canvas
    # Datasets have equal probability; within one, categories are weighted by frequency.
    sampling_weights = np.array(
        [
            len(category) / sum(map(len, dataset.cutouts))
            for dataset in datasets
            for category in dataset.cutouts
        ]
    )

    def choose_category() -> list[Source]:
        return categories[rng.choice(len(categories), p=sampling_weights / sampling_weights.sum())]

    category = choose_category()
    same_category = rng.random() < 0.75
    height = side * rng.uniform(0.35, 0.85)
    baseline_y = side * rng.uniform(0.7, 1.02)
    width_scale = rng.uniform(0.6, 1.1)
    previous_x = side * rng.uniform(0.15, 0.85)
    # Descending, to avoid the background's labels.
    for label in range(FRAGMENT_LABEL - 1, FRAGMENT_LABEL - 1 - count, -1):
        extracted = _extract_cutout(category if same_category else choose_category(), rng)
        if extracted is None:
            continue
        cutout, is_single_instance = extracted
        has_instance_labels = has_instance_labels and is_single_instance
        scale = min(height / cutout.height, side * 0.9 / count**0.7 / (width_scale * cutout.width))
        scale *= rng.uniform(0.7, 1.1)
        size = max(int(cutout.width * scale * width_scale), 2), max(int(cutout.height * scale), 2)
        cutout = cutout.resize(size, Image.Resampling.BILINEAR)
        for _ in range(_MAX_ATTEMPTS):
            # Often adjacent to the previous object, because touching objects are the hard case.
            adjacent_x = previous_x + rng.choice([-1, 1]) * size[0] * rng.uniform(0.5, 1.1)
            centre = adjacent_x if rng.random() < 0.55 else side * rng.uniform(0.08, 0.92)
            left = int(np.clip(centre - size[0] / 2, -0.1 * size[0], side - 0.9 * size[0]))
            top = max(
                int(baseline_y + side * rng.normal(0, 0.05 if same_category else 0.15) - size[1]), 0
            )
            stencil = Image.new("L", image.size)
            stencil.paste(cutout.getchannel("A"), (left, top))
            covered = np.asarray(stencil) > 127
            occluded_areas, areas = (
                np.bincount(values.ravel(), minlength=256)[1:FRAGMENT_LABEL]
                for values in (labels[covered], labels)
            )
            if (occluded_areas <= 0.4 * areas).all():
                image.paste(cutout, (left, top), cutout)
                labels[covered] = label
                previous_x = left + size[0] / 2
                break
    return Sample(np.asarray(image), labels, salient=True, has_instance_labels=has_instance_labels)


def _choose_random(items: Sequence[T], rng: np.random.Generator) -> T:
    return items[int(rng.integers(len(items)))]


def _choose_background(sample: Sample, rng: np.random.Generator) -> Sample | None:
    """Return `sample` with its salient objects, a crop with no labelled object, or None."""
    if sample.salient and rng.random() < 0.25 and (sample.labels > 0).mean() < 0.25:
        return sample
    return crop_background(sample, rng)


def crop_background(sample: Sample, rng: np.random.Generator) -> Sample | None:
    """Return a large crop with no labelled object, or None if there is none."""
    size = np.array(sample.labels.shape[::-1])
    for fraction in np.linspace(0.9, 0.25, 40):
        sides = (size * fraction * rng.uniform(0.7, 1.5, 2)).astype(int).clip(1, size)
        start = rng.integers(size - sides + 1)
        crop = sample.crop(*start, *(start + sides))
        if (crop.labels > 0).mean() < 0.01:
            return Sample(
                crop.image, np.zeros_like(crop.labels), salient=True, has_instance_labels=True
            )
    return None


def make_plain_background(rng: np.random.Generator) -> Sample:
    """Return a uniform colour or a low-contrast gradient."""
    colours = (rng.uniform(-60, 315, 3) + rng.normal(0, rng.choice([0, 15]), (2, 2, 3))).clip(
        0, 255
    )
    return Sample(
        colours.astype(np.uint8), np.zeros((2, 2), np.uint8), salient=True, has_instance_labels=True
    )


def _extract_cutout(
    category: Sequence[Source], rng: np.random.Generator
) -> tuple[Image.Image, bool] | None:
    """Return a random object as an RGBA image, and whether it is known to be a single instance.

    Objects that are fragmented, or truncated by the image's top or sides, are skipped.
    """
    for _ in range(_MAX_ATTEMPTS):
        sample = _choose_random(category, rng)()
        boxes = ndimage.find_objects(sample.labels, FRAGMENT_LABEL - 1)
        present_indices = [index for index, box in enumerate(boxes) if box]
        if not present_indices:
            continue
        index = _choose_random(present_indices, rng)
        rows, columns = boxes[index]
        mask = sample.labels[rows, columns] == index + 1
        is_truncated = min(rows.start, columns.start, sample.labels.shape[1] - columns.stop) < 2
        if is_truncated or mask.mean() < 0.25 or ndimage.label(mask)[1] > 2:
            continue
        cutout = Image.fromarray(sample.image[rows, columns])
        cutout.putalpha(
            Image.fromarray(mask * np.uint8(255)).filter(ImageFilter.BoxBlur(rng.uniform(0, 1)))
        )
        return ImageOps.mirror(cutout) if rng.random() < 0.5 else cutout, sample.has_instance_labels
    return None
