"""Loads a model for use: whatever runs on a GPU first passes the accuracy check there."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskrt.core.files import compute_sha256, get_cache_directory
from maskrt.core.manifest import AccuracyCheckResult
from maskrt.runtime.accuracy_check import AccuracyChecker, enforce_check, read_check_images
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.settings import DEFAULT_SETTINGS, Settings
from maskrt.runtime.static_shapes import fix_input_size

log = logging.getLogger(__name__)


def load_model(
    bundle: Bundle, device: str = "auto", settings: Settings = DEFAULT_SETTINGS
) -> Model:
    model = Model(bundle, device, settings)
    if model.device != "cpu" and not _get_marker_path(model).exists():
        check_gpu_model(model, bundle, read_check_images(None))
    return model


def check_gpu_model(
    model: Model, bundle: Bundle, images: Sequence[np.ndarray]
) -> AccuracyCheckResult:
    """Compare its engines with FP32 on the CPU, and raise if they fail. Only a pass is cached."""
    subject = f"{bundle.manifest.precision.upper()} with {model.engine}"
    checker = AccuracyChecker(fix_input_size(bundle), images, settings=model.settings)
    check = checker.check_pipeline(subject, model.pipeline)
    enforce_check(check)
    if check.status == "passed":
        marker = _get_marker_path(model)
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            log.info("Cannot write %s (%s), so every load repeats the check", marker, error)
    return check


def _get_marker_path(model: Model) -> Path:
    key = ascii((model.backend.device_name, model.backend.engine_hashes))
    return get_cache_directory() / "engines" / f"passed-{compute_sha256(key.encode())[:16]}"
