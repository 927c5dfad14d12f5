"""Find the instances in an image, keep the confident ones, and save them in three forms."""

import json
from pathlib import Path

from PIL import Image

import maskrt
from maskrt.media.images import sample_photos

model = maskrt.load("usd-yolov4-tiny")
image = sample_photos()[0]  # or any path, bytes, PIL image or RGB array

instances = model(image)
instances = instances[instances.scores > 0.5]
areas = instances.masks.areas()
for label, score, area in zip(instances.labels, instances.scores, areas, strict=True):
    print(f"{label}: score {score:.2f}, {area} pixels")

Image.fromarray(instances.plot(image)).save("overlay.jpg")
Image.fromarray(instances.masks.dense().any(axis=0)).save("mask.png")
Path("instances.json").write_text(json.dumps(instances.records()))  # with masks as COCO RLE
