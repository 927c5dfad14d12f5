"""Mask IoU in true boxes, before and after `maskrt fit --head portable` on a few images.

Each saliency mask is one object. Use images that the portable head was not trained on.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from maskrt.api import open_bundle
from maskrt.export.presets.pretrained_heads import attach_pretrained_head
from maskrt.media.datasets.coco import Dataset, import_mask_tools, read_dataset
from maskrt.training.objects import read_scenes
from maskrt.training.options import UsdOptions
from maskrt.training.usd.fit import fit_usd
from maskrt.training.usd.scoring import compare_heads
from maskrt.training.usd.sources import SceneReader


def write_dataset(paths: list[Path], args: argparse.Namespace, directory: Path) -> Dataset:
    content = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "object"}]}
    for index, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        (ImageOps.invert(image) if args.negative else image).save(directory / path.name, quality=95)
        mask = np.asarray(Image.open(args.masks / f"{path.stem}.png").convert("L")) > 127
        rle = import_mask_tools().encode(np.asfortranarray(mask, np.uint8))
        size = {"width": image.width, "height": image.height}
        content["images"].append({"id": index, "file_name": path.name, **size})
        segmentation = rle | {"counts": rle["counts"].decode()}
        content["annotations"].append(
            {"id": index, "image_id": index, "category_id": 0, "segmentation": segmentation}
        )
    (directory / "set.json").write_text(json.dumps(content))
    return read_dataset(directory, directory / "set.json", labels=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--train", type=int, default=50, help="the number of labelled images")
    parser.add_argument("--test", type=int, default=150, help="the number of held-back images")
    parser.add_argument("--negative", action="store_true", help="invert colours, as a new domain")
    args = parser.parse_args()
    paths = list(np.random.default_rng(0).permutation(sorted(args.images.iterdir())))
    bundle = attach_pretrained_head(open_bundle("usd-yolox-nano"))
    with tempfile.TemporaryDirectory() as directory:
        train = write_dataset(paths[: args.train], args, Path(directory))
        test = write_dataset(paths[args.train :][: args.test], args, Path(directory))
        tuned = fit_usd(bundle, train, UsdOptions(head="portable")).bundle
        bundles = {"pretrained head": bundle, "tuned head": tuned}
        ious = compare_heads(bundles, read_scenes(test)[0], SceneReader(test).read_image)
    print(", ".join(f"{name} {iou:.3f}" for name, iou in ious.items()))


if __name__ == "__main__":
    main()
