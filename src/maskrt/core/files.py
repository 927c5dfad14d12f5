"""File reading with user-facing errors, and atomic file writing."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from maskrt.core.errors import MaskrtError

StrPath = str | os.PathLike[str]


def get_cache_directory() -> Path:
    """The directory for downloads, preset bundles, engines and training features."""
    return Path(
        os.environ.get("MASKRT_CACHE") or platformdirs.user_cache_dir("maskrt")
    ).expanduser()


def resolve_directories(path: Path) -> Path:
    """Resolve the directories of `path`. A symlinked file keeps the name of the link."""
    # Unlike pathlib, os.path does not raise for a link loop or an unreadable directory.
    if os.path.isdir(path):  # noqa: PTH112
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def is_writable(directory: Path) -> bool:
    """Whether `directory` is writable, or can be created if it does not exist."""
    existing = _find_existing_ancestor(directory)
    return existing.is_dir() and os.access(existing, os.W_OK)


def require_creatable(path: Path) -> None:
    """Raise unless `path` and its missing parents can be created. Call it before long work."""
    parent = _find_existing_ancestor(path.resolve().parent)
    if not is_writable(parent):
        raise MaskrtError(f"cannot create {path}: {parent} is not a writable directory")


def _find_existing_ancestor(path: Path) -> Path:
    # Unlike `Path.exists`, this does not raise below a directory that cannot be searched.
    return next(filter(os.path.exists, (path, *path.parents)))


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_bytes(path: StrPath) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise MaskrtError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: StrPath) -> str:
    """Read UTF-8 text, and strip any byte order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MaskrtError(
            f"{path} is not UTF-8 text (byte {error.start}); "
            "check that it is the right file, and save it as UTF-8"
        ) from error


def make_partial_path(path: Path) -> Path:
    """A unique hidden path in the directory of `path`, to write and then rename."""
    return path.with_name(f".maskrt-{uuid.uuid4().hex[:12]}.partial")


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block does not raise."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = make_partial_path(path)
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
