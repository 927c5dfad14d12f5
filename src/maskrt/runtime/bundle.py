"""A bundle: a manifest and the files that it lists, in memory or in a directory."""

from __future__ import annotations

import io
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.files import (
    StrPath,
    compute_sha256,
    make_partial_path,
    read_bytes,
    read_text,
    require_creatable,
    write_atomically,
)
from maskrt.core.manifest import AccuracyCheckResult, Manifest

MANIFEST_FILE_NAME = "manifest.json"
DICTIONARY_FILE_NAME = "dictionary.npy"
ENGINES_DIRECTORY_NAME = "engines"  # the subdirectory of `build` outputs, which can be rebuilt
# The protobuf bytes of an ONNX external data entry. Searching for them avoids parsing graphs.
EXTERNAL_DATA_MARKER = b"\n\x08location\x12"


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    files: dict[str, bytes]
    directory: Path | None = field(default=None, compare=False)  # where it was read from

    @staticmethod
    def read(directory: StrPath) -> Bundle:
        """Read a bundle, and check every file against its hash."""
        directory = Path(directory)
        if not (directory / MANIFEST_FILE_NAME).is_file():
            raise MaskrtError(
                f"{directory} is not a bundle: it has no {MANIFEST_FILE_NAME}; see `maskrt export`"
            )
        manifest = _read_manifest(directory)
        files = {}
        for name, expected in manifest.files.items():
            path = directory / name
            files[name] = read_bytes(path) if path.is_file() else b""
            if compute_sha256(files[name]) != expected:
                problem = "does not match its hash" if path.is_file() else "is missing"
                raise MaskrtError(
                    f"the bundle {directory} is damaged: {name} {problem}; copy or export it again"
                )
            if EXTERNAL_DATA_MARKER in files[name]:
                raise MaskrtError(
                    f"{path} stores weights as ONNX external data, which a bundle must not use; "
                    "pass the network to maskrt export, which embeds them"
                )
        return Bundle(manifest, files, directory)

    def replace_manifest_fields(self, **fields: Any) -> Bundle:
        """Return a bundle in memory with the same files."""
        return Bundle(msgspec.structs.replace(self.manifest, **fields), self.files)

    def write(self, directory: StrPath, overwrite: bool = False) -> None:
        """Write the bundle to `directory` atomically."""
        directory = Path(directory).resolve()
        validate_output_directory(directory, overwrite)
        partial_path = make_partial_path(directory)
        backup_path = make_partial_path(directory)
        try:
            partial_path.mkdir(parents=True)
            for name, data in {**self.files, MANIFEST_FILE_NAME: self.manifest.to_json()}.items():
                (partial_path / name).write_bytes(data)
            if directory.exists():
                directory.rename(backup_path)
            partial_path.rename(directory)
        finally:
            if backup_path.exists() and not directory.exists():
                backup_path.rename(directory)
            shutil.rmtree(partial_path, ignore_errors=True)
            shutil.rmtree(backup_path, ignore_errors=True)

    def record_check(self, check: AccuracyCheckResult) -> None:
        """Add `check` to the manifest on disk, replacing any check with the same subject."""
        if self.directory:
            checks = (
                *(other for other in self.manifest.checks if other.subject != check.subject),
                check,
            )
            with write_atomically(self.directory / MANIFEST_FILE_NAME) as partial_path:
                partial_path.write_bytes(
                    msgspec.structs.replace(self.manifest, checks=checks).to_json()
                )

    def graph(self, role: str, variant: Literal["cpu", "gpu"] | None = None) -> bytes:
        """The serialised graph in that device's `variant`; the FP32 graph if it is None."""
        if role not in self.manifest.graphs:
            raise MaskrtError(f"the bundle is damaged: it has no {role} graph; export it again")
        return self.files[self.manifest.graphs[role].get_file_name(variant)]

    def dictionary(self) -> np.ndarray:
        if DICTIONARY_FILE_NAME not in self.files:
            raise MaskrtError(
                f"the bundle is damaged: it has no {DICTIONARY_FILE_NAME}; export it again"
            )
        return parse_dictionary(
            self.files[DICTIONARY_FILE_NAME], f"the bundle's {DICTIONARY_FILE_NAME}"
        )


def parse_dictionary(data: bytes, name: str) -> np.ndarray:
    """Parse a .npy file as (n, h, w) float32 atoms; (n, side²) is reshaped to square atoms."""
    try:
        atoms = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False).astype(np.float32)
        if atoms.ndim == 2:
            side = round(atoms.shape[1] ** 0.5)
            atoms = atoms.reshape(len(atoms), side, side)
    except (ValueError, TypeError) as error:
        raise MaskrtError(f"{name} is not a .npy array of square atoms: {error}") from error
    if atoms.ndim != 3 or atoms.size == 0 or not np.isfinite(atoms).all():
        raise MaskrtError(f"{name} has shape {atoms.shape}; expected finite atoms, as (n, h, w)")
    return np.ascontiguousarray(atoms)


def validate_output_directory(directory: StrPath, overwrite: bool) -> None:
    """Raise if writing a bundle to `directory` would fail or lose data. Call before long work."""
    directory = Path(directory)
    if Path.cwd().is_relative_to(directory.resolve()):
        raise MaskrtError(
            f"{directory} is or contains the working directory; choose another output directory"
        )
    require_creatable(directory)
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / MANIFEST_FILE_NAME).is_file():
        raise MaskrtError(
            f"{directory} exists and is not a bundle; choose a new or empty directory"
        )
    if not overwrite:
        raise MaskrtError(
            f"{directory} already contains a bundle; choose another directory, or pass --overwrite"
        )
    unknown_names = {path.name for path in directory.iterdir()} - {
        MANIFEST_FILE_NAME,
        ENGINES_DIRECTORY_NAME,
        *_read_manifest(directory).files,
    }
    if unknown_names:
        raise MaskrtError(
            f"{directory} contains {min(unknown_names)}, which is not part of the bundle; "
            "move it, or choose another directory"
        )


def _read_manifest(directory: Path) -> Manifest:
    return Manifest.from_json(
        read_text(directory / MANIFEST_FILE_NAME), str(directory / MANIFEST_FILE_NAME)
    )
