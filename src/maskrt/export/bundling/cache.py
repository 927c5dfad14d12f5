"""The cache of bundles that are built on first use. A cache hit does not import ONNX."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from maskrt.core.errors import MaskrtError
from maskrt.core.files import is_writable, read_bytes
from maskrt.runtime.bundle import Bundle

log = logging.getLogger(__name__)

_EXPORT_DIRECTORY = Path(__file__).parents[1]


def compute_fingerprint(input_paths: Iterable[Path]) -> str:
    """Hash the files at `input_paths` and all source files of `maskrt.export`."""
    digest = hashlib.sha256()
    for path in [*sorted(_EXPORT_DIRECTORY.rglob("*.py")), *input_paths]:
        digest.update(read_bytes(path))
    return digest.hexdigest()[:12]


def load_cached_bundle(directory: Path, name: str, build_bundle: Callable[[], Bundle]) -> Bundle:
    """Read the bundle in `directory`, after building and validating it if it is not there."""
    if bundle := _read_cached_bundle(directory):
        return bundle
    from maskrt.export.bundling.validation import validate_bundle

    if not is_writable(directory.parent):
        log.warning("Cannot write to %s, so %s is rebuilt at every load", directory.parent, name)
        validate_bundle(bundle := build_bundle())
        return bundle
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if bundle := _read_cached_bundle(directory):  # another process built it during the wait
                return bundle
            log.info("Building %s in %s", name, directory)
            bundle = build_bundle()
            validate_bundle(bundle)
            shutil.rmtree(directory, ignore_errors=True)
            bundle.write(directory)
            return replace(bundle, directory=directory)
    except OSError as error:
        raise MaskrtError(
            f"cannot write to {directory.parent}: {error.strerror}; "
            "set MASKRT_CACHE to a writable directory"
        ) from error


def _read_cached_bundle(directory: Path) -> Bundle | None:
    try:
        return Bundle.read(directory) if directory.exists() else None
    except MaskrtError:
        return None  # the caller rebuilds a corrupt cache entry
