"""Ultralytics' YOLO26n-seg at 416 on ONNX Runtime, through its own export and `predict`.

It has seeded weights, and is as fast as with trained ones. Each frame gets the score threshold at
which it gives as many masks as maskrt does.
"""

import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from seeded_exports import export_ultralytics
from ultralytics_models import find_threshold, import_ultralytics
from worker import Jobs, serve_jobs

YOLO = import_ultralytics(Path(sys.argv[1]))
INPUT_SIZE = 416
# Each job's export, and whether its masks have the source's size.
SETTINGS = {
    "default output": ("yolo26n-seg-dense", False),
    "full-size masks": ("yolo26n-seg-dense", True),
    "NMS-free": ("yolo26n-seg", False),
    "NMS-free, at the frame's aspect ratio": ("yolo26n-seg-dynamic", False),
}


def make_jobs(directory: Path, thread_count: int) -> Jobs:
    data = np.load(directory / "frames.npz")
    frames = np.ascontiguousarray(data["frames"][..., ::-1])
    models, jobs = {}, {}
    for description, (name, is_full_size) in SETTINGS.items():
        path = Path(str(data["export_directory"]), f"{name}.onnx")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            with torch.no_grad():
                path.write_bytes(export_ultralytics(name, data["frames"], directory).read_bytes())
        if name not in models:
            models[name] = YOLO(path, task="segment")
        predict = partial(models[name].predict, imgsz=INPUT_SIZE, device="cpu", verbose=False)
        for index, (frame, count) in enumerate(zip(frames, data["counts"], strict=True)):
            conf = find_threshold(partial(predict, frame, retina_masks=False), count)
            job = partial(predict, frame, retina_masks=is_full_size, conf=conf, max_det=300)
            assert abs(len(job()[0].masks) - count) <= 2  # it drops empty masks
            jobs[f"{index} YOLO26n-seg, {description}"] = job
    # Ultralytics defaults to one PyTorch thread fewer than the core count. Use the faster setting.
    first_job = next(iter(jobs.values()))
    times = {}
    for count in {torch.get_num_threads(), thread_count}:
        torch.set_num_threads(count)
        times[count] = np.median(timeit.repeat(first_job, number=1, repeat=7))
    torch.set_num_threads(min(times, key=times.__getitem__))
    return jobs


if __name__ == "__main__":
    serve_jobs(make_jobs, "ultralytics", "torch", "onnxruntime")
