"""How each public function's time grows with pixels, instances and annotations.

python benchmarks/scaling.py IMAGE COCO_IMAGES COCO_JSON

It measures CPU time, with the networks on one thread, so other load has little effect.
"""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

import maskrt
from maskrt.media.datasets.loader import read_annotations
from maskrt.training.objects import read_scenes

Jobs = Mapping[str, Callable[[], object]]

IMAGE_PATH, IMAGES, ANNOTATIONS = sys.argv[1:]
usd, mdnn = (maskrt.load(name, "cpu", threads=1) for name in ("usd-yolov4-tiny", "mdnn"))


def print_table(title: str, sizes: list[int], make_jobs: Callable[[int], Jobs]) -> None:
    rows: dict[str, list[float]] = {}
    for size in sizes:
        for name, job in make_jobs(size).items():
            times = []
            while len(times) < 2 or (len(times) < 5 and sum(times) < 0.5):
                start = time.process_time()
                job()
                times.append(time.process_time() - start)
            rows.setdefault(name, []).append(1000 * min(times))
    print(tabulate([[k, *v] for k, v in rows.items()], [title, *sizes], "github", ".1f"), "\n")


def fill_mask_windows(masks: maskrt.Masks) -> np.ndarray:
    """A lower bound on the work of `Masks.dense`."""
    dense = np.zeros((len(masks), *masks.size), bool)
    for plane, (left, top, right, bottom) in zip(dense, masks.windows, strict=True):
        plane[top:bottom, left:right] = True
    return dense


def make_result_jobs(image: np.ndarray, instances: maskrt.Instances) -> Jobs:
    masks = instances.masks
    return {
        "`records`": instances.records,
        "`masks.dense`": masks.dense,
        "`masks.label_map`": masks.label_map,
        "`masks.areas`, `boxes`": lambda: (masks.areas(), masks.boxes()),
        "Iterating": lambda: list(instances),
        "`plot`": lambda: instances.plot(image),
        "`to_supervision`": instances.to_supervision,
        "`masks_for`": lambda: maskrt.masks_for(image, instances.boxes),
        "NumPy alone: a copy of the image": image.copy,
        "NumPy alone: filling each mask's window": lambda: fill_mask_windows(masks),
    }


def make_width_jobs(width: int) -> Jobs:
    pil_image = Image.open(IMAGE_PATH).resize((width, width * 3 // 4), Image.Resampling.BILINEAR)
    pil_image.save(file := io.BytesIO(), "JPEG")
    image = np.asarray(pil_image)
    return {
        "USD, an array": lambda: usd(image),
        "USD, a flipped view": lambda: usd(image[..., ::-1]),
        "USD, a PIL image": lambda: usd(pil_image),
        "USD, a JPEG": lambda: usd(file.getvalue()),
        "MDNN, an array": lambda: mdnn(image),
        "MDNN, with `saliency`": lambda: mdnn(image).saliency,
        **make_result_jobs(image, usd(image)),
    }


def make_instance_jobs(count: int) -> Jobs:
    image = np.asarray(Image.open(IMAGE_PATH).resize((1920, 1080)))
    model = maskrt.load(
        "usd-yolov4-tiny", "cpu", threads=1, conf=1e-6 if count else 1, max_instances=count or 1
    )
    assert len(model(image)) == count
    return {"USD, an array": lambda: model(image), **make_result_jobs(image, model(image))}


def make_annotation_jobs(copy_count: int) -> Jobs:
    content = json.loads(Path(ANNOTATIONS).read_text())
    for key, field in (("images", "id"), ("annotations", "image_id")):
        content[key] = [
            x | {field: f"{n}-{x[field]}"} for n in range(copy_count) for x in content[key]
        ]
    file = Path(directory, "copies.json")
    file.write_text(json.dumps(content))
    dataset = read_annotations(IMAGES, file, usd.labels)
    return {
        "Reading": lambda: read_annotations(IMAGES, file, usd.labels),
        "Checking masks, as `fit` does": lambda: read_scenes(dataset),
    }


print_table("ms, by width of a 4:3 image", [64, 816, 2580, 8160], make_width_jobs)
print_table("ms, by instances at 1080p", [0, 10, 100, 1000], make_instance_jobs)
with tempfile.TemporaryDirectory() as directory:
    print_table("ms, by copies of the annotations", [1, 10], make_annotation_jobs)
