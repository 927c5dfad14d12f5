"""A small COCO-format set of discs and wedges."""

import json

import numpy as np
from PIL import Image, ImageDraw

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_OUTLINES = {
    7: (np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1) + 1) / 2,
    3: np.array([[0, 0], [1, 1], [0, 1]]),
}


def write_dataset(directory, image_count=60):
    """Write images and set.json, and return its content. Category ids are not in label order."""
    rng = np.random.default_rng(0)
    categories = [{"id": 3, "name": "Wedge"}, {"id": 7, "name": "disc"}]
    content = {"images": [], "annotations": [], "categories": categories}
    for index in range(image_count):
        image = Image.new("RGB", (120, 90), tuple(rng.integers(0, 60, 3).tolist()))
        for left in (0, 60):
            category = int(rng.choice([3, 7]))
            corner = rng.uniform(2, 12, 2) + np.array([left, 10])
            sides = rng.uniform(30, 46, 2)
            points = (corner + _OUTLINES[category] * sides).ravel().tolist()
            ImageDraw.Draw(image).polygon(points, tuple(rng.integers(150, 256, 3).tolist()))
            annotation = {"image_id": index, "category_id": category, "bbox": [*corner, *sides]}
            content["annotations"].append(
                annotation | {"id": len(content["annotations"]), "segmentation": [points]}
            )
        image.save(directory / f"{index}.png")
        content["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": 120, "height": 90}
        )
    save_annotations(directory, content)
    return content


def save_annotations(directory, content):
    (directory / "set.json").write_text(json.dumps(content))
    return directory / "set.json"
