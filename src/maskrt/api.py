"""Load a model from a preset, a bundle or an ONNX file, and predict masks for given boxes."""

import functools
import logging
from pathlib import Path

from numpy.typing import ArrayLike

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.labels import ClassSelection
from maskrt.core.masks import Masks
from maskrt.export.onnx_cache import is_onnx_path, load_cached_import
from maskrt.export.presets.head_paths import PORTABLE_HEAD, require_portable_head
from maskrt.export.presets.registry import get_preset_names, load_cached_preset
from maskrt.media.images import ImageLike
from maskrt.runtime.box_masks import BoxMasker
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.loading import load_model
from maskrt.runtime.model import Model
from maskrt.runtime.settings import DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)


def open_bundle(model: StrPath) -> Bundle:
    """A preset name takes precedence; pass ./name for a directory with the same name."""
    if model in get_preset_names():
        return load_cached_preset(str(model))
    if is_onnx_path(model):
        return load_cached_import(model)
    if not Path(model).exists():
        presets = ", ".join(get_preset_names())
        raise MaskrtError(
            f"{model} is neither a bundle directory nor a preset ({presets}) nor an ONNX file"
        )
    if Path(model).is_file():
        raise MaskrtError(
            f"{model} is a file, but not an .onnx one. Export a checkpoint to ONNX first (for "
            "Ultralytics: yolo export model=FILE format=onnx dynamic=True), import Darknet files "
            "with maskrt export --cfg --weights, or pass a bundle's directory"
        )
    return Bundle.read(model)


def load(
    model: StrPath = DEFAULT_MODEL,
    device: str = "auto",
    *,
    conf: float | None = None,
    iou: float = Settings.iou,
    max_instances: int = Settings.max_instances,
    batch_size: int = Settings.batch_size,
    threads: int | None = Settings.threads,
    count: int | None = None,
    clustering: str | None = None,
    engine: str | None = None,
    classes: ClassSelection | None = None,
) -> Model:
    """Load a preset, a bundle directory or an ONNX file. `Settings` documents the keywords."""
    settings = Settings(
        conf, iou, max_instances, batch_size, threads, count, clustering, engine, classes
    )
    loaded_model = load_model(open_bundle(model), device, settings)
    log.info("Running %s with %s", model, loaded_model.engine)
    if not loaded_model.gives_masks:
        log.warning(
            "%s has no mask head, so it gives boxes alone. To add masks: "
            "maskrt export %s --head portable -o NEW_BUNDLE",
            model,
            model,
        )
    return loaded_model


def masks_for(image: ImageLike, boxes: ArrayLike, *, head: str = PORTABLE_HEAD) -> Masks:
    """Predict a mask for each (left, top, right, bottom) box in pixels, with a portable head."""
    require_portable_head(head)
    return _load_portable_head(head)(image, boxes)


@functools.cache
def _load_portable_head(name: str) -> BoxMasker:
    from maskrt.export.presets.box_masker import load_box_masker

    return load_box_masker(name)
