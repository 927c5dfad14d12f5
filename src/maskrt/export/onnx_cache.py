"""Loads an ONNX file as a model: it is imported with the default options once, then cached."""

import os
import shlex
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, compute_sha256, get_cache_directory, read_bytes
from maskrt.export.bundling.cache import compute_fingerprint, load_cached_bundle
from maskrt.export.presets.head_paths import PORTABLE_HEAD, PRETRAINED_HEADS_DIRECTORY
from maskrt.runtime.bundle import EXTERNAL_DATA_MARKER, Bundle


def is_onnx_path(model: StrPath) -> bool:
    return Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def load_cached_import(path: StrPath) -> Bundle:
    """Return the bundle of the ONNX file at `path`. A detector gets the portable head."""
    path = Path(path)
    head_paths = sorted((PRETRAINED_HEADS_DIRECTORY / PORTABLE_HEAD).iterdir())
    fingerprint = compute_fingerprint([path, *_find_external_data(path), *head_paths])
    name_hash = compute_sha256(os.fsencode(path.name))[:6]  # the manifest records the file's name
    directory = get_cache_directory() / "imports" / f"{fingerprint}-{name_hash}"
    return load_cached_bundle(directory, str(path), lambda: _import_with_masks(path))


def _import_with_masks(path: Path) -> Bundle:
    from maskrt.export.importers.onnx_detector import import_detector
    from maskrt.export.presets.pretrained_heads import attach_pretrained_head

    try:
        bundle = import_detector(path)
    except MaskrtError as error:
        if " --" not in str(error):
            raise
        command = f"maskrt export --onnx {shlex.quote(str(path))} -o BUNDLE"
        raise MaskrtError(f"{error}. Such options belong to `{command}`") from error
    return bundle if bundle.manifest.is_segmenter else attach_pretrained_head(bundle)


def _find_external_data(path: Path) -> list[Path]:
    """Return the files that hold the model's weights, which can change while `path` does not."""
    if EXTERNAL_DATA_MARKER not in read_bytes(path):
        return []
    from maskrt.export.importers.onnx_model import list_external_data

    return list_external_data(path)
