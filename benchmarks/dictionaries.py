"""Reconstruction error (1 − mIoU) of each dictionary method on a test set."""

import argparse

import numpy as np
from PIL import Image

from maskrt.media.datasets.coco import import_mask_tools, read_dataset
from maskrt.training.objects import read_scenes
from maskrt.training.options import DICTIONARY_METHODS
from maskrt.training.usd.dictionary import compute_reconstruction_error, learn_dictionary

SHAPE_SIZE = 64  # as in the USD paper
MAX_SHAPES = 8000


def read_shapes(images: str, annotations: str) -> np.ndarray:
    """Return a random sample of masks, cropped to their boxes. Half of them are flipped."""
    scenes = read_scenes(read_dataset(images, annotations, labels=None))[0]
    masks = [mask for scene in scenes for mask in scene.masks]
    shapes = []
    for index in np.random.default_rng(0).permutation(len(masks))[:MAX_SHAPES]:
        mask = Image.fromarray(import_mask_tools().decode(masks[index]) * np.uint8(255))
        shape = mask.resize((SHAPE_SIZE,) * 2, Image.Resampling.BILINEAR, mask.getbbox())
        shapes.append(np.asarray(shape)[:, :: -1 if index % 2 else 1] > 127)
    return np.array(shapes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test"):
        parser.add_argument(f"--{name}", nargs=2, metavar=("IMAGES", "JSON"), required=True)
    args = parser.parse_args()
    train = read_shapes(*args.train)
    test = read_shapes(*args.test)
    for method in DICTIONARY_METHODS:
        errors = {
            atom_count: compute_reconstruction_error(
                test, learn_dictionary(train, atom_count, method)
            )
            for atom_count in (16, 32, 49)
        }
        print(
            f"{method:7}",
            "  ".join(f"{atom_count} atoms {error:.3f}" for atom_count, error in errors.items()),
        )
