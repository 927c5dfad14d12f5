"""Measures cut-outs against binary alpha on composites whose alpha is known.

python benchmarks/cutout_accuracy.py IMAGE_DIRECTORY MASK_DIRECTORY [MODEL]

Each composite is an object of a saliency data set, enlarged and feathered, over another photo.
The edge error is the sum of absolute alpha differences within 2% of the object's size, and at
least 4 px, of the true outline. The colour error is that of the visible pixels in the same band.
"""

import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

import maskrt
from maskrt.media.cutouts import extract_cutouts
from maskrt.media.images import read_image

COMPOSITE_COUNT = 24


def make_coarse_mask(alpha: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a mask head gives it: 64x64 over the object, with a smooth error."""
    left, top, width, height = cv2.boundingRect((alpha > 0.01).view(np.uint8))
    window = np.s_[top : top + height, left : left + width]
    shape = cv2.GaussianBlur(
        cv2.resize(alpha[window], (64, 64), interpolation=cv2.INTER_AREA), (0, 0), 0.8
    )
    shape += cv2.resize(rng.normal(0, 0.15, (12, 12)), (64, 64)).clip(-0.3, 0.3)
    mask = np.zeros(alpha.shape, bool)
    mask[window] = cv2.resize(shape, (width, height)) > 0.5
    return mask


def measure_errors(
    image: np.ndarray, foreground: np.ndarray, alpha: np.ndarray, mask: np.ndarray
) -> list[float]:
    """The cut-out's edge error and colour error, as fractions of the binary mask's."""
    [(left, top, pixels)] = extract_cutouts(image, maskrt.Masks.from_dense(mask[None]))
    cutout = np.zeros((*mask.shape, 4))
    cutout[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    side = 2 * round(max(0.02 * alpha.sum() ** 0.5, 4)) + 1
    inside = (alpha > 0.5).view(np.uint8)
    band = cv2.morphologyEx(inside, cv2.MORPH_GRADIENT, np.ones((side, side))) > 0
    errors = [
        (
            np.abs(opacity - alpha[band]).sum(),
            np.average(np.abs(colors - foreground[band]).sum(axis=1), weights=opacity),
        )
        for opacity, colors in (
            (cutout[band, 3] / 255, cutout[band, :3]),
            (mask[band], image[band]),
        )
    ]
    return list(np.divide(*errors))


if __name__ == "__main__":
    image_paths, mask_paths = (sorted(Path(name).iterdir()) for name in sys.argv[1:3])
    model = maskrt.load(sys.argv[3], device="cpu") if sys.argv[3:] else None
    rng, ratios = np.random.default_rng(0), defaultdict(list)
    for index in range(COMPOSITE_COUNT):
        choice, other = rng.choice(len(image_paths), 2, replace=False)
        shape = cv2.GaussianBlur(read_image(mask_paths[choice])[..., 0] / 255, (0, 0), 1.5)
        scale = 2 + 3 * (index % 4 == 0)
        size = shape.shape[1] * scale, shape.shape[0] * scale
        # The threshold excludes the photo's own edge, whose colours are mixed.
        alpha = cv2.GaussianBlur(
            1.0 * (cv2.resize(shape, size) > 0.9), (0, 0), (0.6, 1, 2)[index % 3]
        )
        foreground, background = (
            cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC).astype(np.float32)
            for pixels in (read_image(image_paths[choice]), read_image(image_paths[other])[::-1])
        )
        image = background + alpha[..., None] * (foreground - background)
        image = (image + rng.normal(0, 1.5, image.shape)).clip(0, 255).round().astype(np.uint8)
        masks = {"exact outline": alpha > 0.5, "64x64 mask": make_coarse_mask(alpha, rng)}
        if model and (mask := model(image).masks.dense().any(axis=0))[alpha > 0.5].mean() > 0.5:
            masks["the model's mask"] = mask
        for name, mask in masks.items():
            ratios[name].append(measure_errors(image, foreground, alpha, mask))
    for name, values in ratios.items():
        edge, colour = np.mean(values, axis=0)
        print(
            f"{name:17} {len(values)} composites: edge error {edge:.2f}, colour error {colour:.2f}"
        )
