"""The preset names and their bundle cache. Loading a cached preset does not import ONNX."""

from maskrt.core.errors import MaskrtError
from maskrt.core.files import get_cache_directory
from maskrt.export.bundling.cache import compute_fingerprint, load_cached_bundle
from maskrt.export.presets.head_paths import (
    LARGE_PORTABLE_HEAD,
    PORTABLE_HEAD,
    PRETRAINED_HEADS_DIRECTORY,
)
from maskrt.runtime.bundle import Bundle

HEADS = {  # each preset's pretrained head
    "mdnn": "mdnn",
    "usd-detr": LARGE_PORTABLE_HEAD,
    "usd-yolov4": PORTABLE_HEAD,
    "usd-yolov4-tiny": "usd-yolov4-tiny",
    "usd-yolox-nano": "usd-yolox-nano",
}
# Each has the best F1 in benchmarks/thresholds.py. The other presets use the general default.
DEFAULT_CONFS = {"usd-detr": 0.85, "usd-yolov4-tiny": 0.15, "usd-yolox-nano": 0.2}


def get_preset_names() -> list[str]:
    return list(HEADS)


def make_preset(name: str, size: tuple[int, int] | None = None) -> Bundle:
    from maskrt.export.presets.definitions import PRESET_DEFINITIONS
    from maskrt.export.presets.pretrained_heads import attach_pretrained_head

    if name not in PRESET_DEFINITIONS:
        raise MaskrtError(
            f"unknown preset {name!r}; available presets: {', '.join(get_preset_names())}"
        )
    bundle = attach_pretrained_head(PRESET_DEFINITIONS[name].build_bundle(size), HEADS[name])
    return bundle.replace_manifest_fields(conf=DEFAULT_CONFS.get(name))


def load_cached_preset(name: str) -> Bundle:
    fingerprint = compute_fingerprint(sorted((PRETRAINED_HEADS_DIRECTORY / HEADS[name]).iterdir()))
    directory = get_cache_directory() / "presets" / f"{name}-{fingerprint}"
    return load_cached_bundle(directory, name, lambda: make_preset(name))
