"""Writes an export's files into a directory that may also hold the user's."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.core.files import require_creatable, write_atomically


def validate_output_files(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise if writing `paths` would fail or lose data. Call it before long work."""
    for path in paths:
        require_creatable(path)
        if path.is_dir():
            raise MaskrtError(f"cannot write the file {path}: it is a directory")
        if not overwrite and (path.exists() or path.is_symlink()):
            raise MaskrtError(f"{path} already exists; choose another output, or pass --overwrite")


def write_files(files: Mapping[Path, bytes], stale_paths: Iterable[Path] = ()) -> None:
    """Replace existing files, and delete `stale_paths`, only after every write has succeeded."""
    with ExitStack() as stack:
        for path, data in files.items():
            stack.enter_context(write_atomically(path)).write_bytes(data)
        for path in stale_paths:
            path.unlink(missing_ok=True)
