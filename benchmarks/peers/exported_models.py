"""Runs an exported ONNX file with its exporter's own predictor, for `compare_exports.py`.

For each image it saves the 10 best instances and the threshold that gives them, then serves
timing jobs at those thresholds.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ultralytics_models import import_ultralytics
from worker import Jobs, serve_jobs

OBJECT_COUNT = 10
IOU = 0.5


def find_threshold(scores: Any) -> float:
    scores = np.sort(np.asarray(scores))[::-1]
    return float(scores[OBJECT_COUNT - 1 : OBJECT_COUNT + 1].mean())


def run_ultralytics(model: Any, image: np.ndarray) -> tuple[dict[str, Any], Jobs]:
    bgr = np.ascontiguousarray(image[..., ::-1])
    predict = partial(model.predict, bgr, device="cpu", iou=IOU, verbose=False, max_det=20)
    conf = find_threshold(predict(conf=1e-4, retina_masks=False)[0].boxes.conf)
    predict = partial(predict, conf=conf)
    (result,) = predict(retina_masks=True)
    boxes = result.boxes.numpy()
    instances = {"conf": conf, "boxes": boxes.xyxy, "class_ids": boxes.cls}
    return instances | {"masks": result.masks.data.numpy() > 0}, {
        "peer, default masks": partial(predict, retina_masks=False),
        "peer, retina_masks": partial(predict, retina_masks=True),
        "peer, retina_masks, then dense masks": lambda: predict(retina_masks=True)[0].masks.data,
    }


def run_rfdetr(model: Any, image: np.ndarray) -> tuple[dict[str, Any], Jobs]:
    predict = partial(model.predict, image, include_source_image=False)
    conf = find_threshold(predict(threshold=1e-4).confidence)
    result = predict(threshold=conf)
    instances = {"conf": conf, "boxes": result.xyxy, "class_ids": result.class_id}
    # RF-DETR does not clip a mask to its box, and maskrt does. Seeded masks ignore their boxes.
    y, x = (np.arange(side) + 0.5 for side in image.shape[:2])
    left, top, right, bottom = result.xyxy.T[:, :, None, None]
    inside = (x >= left) & (x < right) & (y[:, None] >= top) & (y[:, None] < bottom)
    instances["masks"] = np.asarray(result.mask) & inside
    return instances, {"peer, dense masks": partial(predict, threshold=conf)}


def make_jobs(directory: Path, thread_count: int) -> Jobs:
    path = json.loads((directory / "model.json").read_text())
    if Path(path).name.startswith("rfdetr"):
        from rfdetr import RFDETRInference

        model = RFDETRInference(path, device="cpu", runtime_options={"num_threads": thread_count})
        run_model = partial(run_rfdetr, model)
    else:
        run_model = partial(run_ultralytics, import_ultralytics(directory)(path, task="segment"))
    jobs = {}
    for index, image in enumerate(np.load(directory / "images.npz").values()):
        instances, image_jobs = run_model(image)
        np.savez(directory / f"expected{index}.npz", **instances)
        jobs |= {f"{index} {name}": job for name, job in image_jobs.items()}
    return jobs


if __name__ == "__main__":
    serve_jobs(make_jobs, "ultralytics", "rfdetr", "onnxruntime")
