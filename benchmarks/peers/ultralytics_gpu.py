"""YOLO26n-seg in FP16 on a GPU, with seeded weights, through Ultralytics' own `predict`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ultralytics_models import find_threshold, import_ultralytics, make_seeded_model


def make_predictors(
    frame: np.ndarray, side: int, object_count: int, directory: Path
) -> dict[str, Callable[[], None]]:
    """For each of its engines, a call that leaves that many full-size masks on the GPU."""
    yolo = import_ultralytics(directory)
    import torch

    bgr_frame = np.ascontiguousarray(frame[..., ::-1])
    model = make_seeded_model(yolo, "YOLO26n-seg", bgr_frame[None], side)
    model.model.pt_path = str(directory / "model.pt")  # the export is written beside it
    path = model.export(format="onnx", imgsz=side, device=0, half=True, simplify=False)

    def predict_and_wait(predict: Callable[[], object]) -> None:
        predict()
        torch.cuda.synchronize()

    predictors = {}
    for name, runner in {"ONNX Runtime": yolo(path, task="segment"), "PyTorch": model}.items():
        options = {"imgsz": side, "device": 0, "half": True, "verbose": False}
        predict = partial(runner.predict, bgr_frame, retina_masks=True, **options)
        # FP16 scores tie, so the threshold alone may not give the exact number.
        conf = 0.999 * find_threshold(predict, object_count)
        predict = partial(predict, conf=conf, max_det=object_count)
        assert predict()[0].masks.data.shape == (object_count, *frame.shape[:2])
        predictors[name] = partial(predict_and_wait, predict)
    return predictors
