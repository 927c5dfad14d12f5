"""Ultralytics' models from their configs, with seeded weights, as fast as trained ones."""

import os
from pathlib import Path
from typing import Any

import numpy as np


def import_ultralytics(config_directory: Path) -> Any:
    """Import Ultralytics in offline mode, and return its `YOLO` class."""
    # It would otherwise send analytics, install packages, and write to the user's own settings.
    os.environ |= {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(config_directory),
        "YOLO_VERBOSE": "false",
    }
    from ultralytics import YOLO

    return YOLO


def make_seeded_model(yolo: Any, name: str, frames: np.ndarray, side: int) -> Any:
    import torch

    torch.manual_seed(0)
    model = yolo(f"{name.lower()}.yaml")
    # Without batch statistics, activations vanish and all scores tie.
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        model.model.train()(torch.nn.functional.interpolate(pixels, (side, side)))
    return model


def find_threshold(predict: Any, count: int) -> float:
    """The score threshold at which `predict` gives `count` objects."""
    scores = predict(conf=1e-7, max_det=2 * int(count))[0].boxes.conf
    return float(scores[count - 1 : count + 1].float().mean())
