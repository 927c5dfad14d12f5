"""Compares mask AP on large JPEGs that are decoded at full size and at a reduced scale.

python benchmarks/reduced_jpeg_accuracy.py IMAGE_DIRECTORY ANNOTATIONS.json MODEL

Each image is enlarged to 4000 px and saved as a JPEG. Masks are computed at the annotated size.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import maskrt
from maskrt.export.presets.coco_labels import COCO_CATEGORY_IDS
from maskrt.media.image_formats.jpeg import encode_jpeg
from maskrt.media.images import read_image, read_reduced_image

LONG_SIDE = 4000

if __name__ == "__main__":
    dataset, model = COCO(sys.argv[2]), maskrt.load(sys.argv[3], device="cpu", conf=0.01, threads=1)
    results = {"full size": [], "reduced": []}
    for image_id, info in dataset.imgs.items():
        image = Image.open(Path(sys.argv[1]) / info["file_name"]).convert("RGB")
        size = [round(side * LONG_SIDE / max(image.size)) for side in image.size]
        data = encode_jpeg(np.asarray(image.resize(size)))
        reduced = read_reduced_image(data, model.manifest.preprocessing)
        reduced = replace(reduced, shape=(image.height, image.width, 3))
        inputs = replace(reduced, pixels=read_image(reduced)), reduced
        for rows, model_input in zip(results.values(), inputs, strict=True):
            rows += [
                {
                    "image_id": image_id,
                    "category_id": COCO_CATEGORY_IDS[record["class_id"]],
                    "score": record["score"],
                    "segmentation": record["mask"],
                }
                for record in model(model_input).records()
            ]
    for name, rows in results.items():
        evaluation = COCOeval(dataset, dataset.loadRes(rows), "segm")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        print(f"{name}: mask AP {100 * evaluation.stats[0]:.2f}")
