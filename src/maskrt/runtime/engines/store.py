"""Built engines on disk: `NAME.engine`, and its build metadata in `NAME.json`."""

import logging
import platform
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from maskrt.core.files import compute_sha256, get_cache_directory, is_writable, write_atomically
from maskrt.runtime.bundle import ENGINES_DIRECTORY_NAME, Bundle
from maskrt.runtime.engines.building import ShapeProfile, build_engine, is_rtx

log = logging.getLogger(__name__)


class EngineKey(msgspec.Struct, frozen=True):
    """Everything that an engine depends on, except its shapes."""

    graph: str  # SHA-256
    tensorrt: str
    gpu: str
    system: str


class EngineMetadata(msgspec.Struct, frozen=True):
    key: EngineKey
    shapes: ShapeProfile
    sha256: str


class EngineStore:
    def __init__(self, bundle: Bundle, trt: Any, gpu: str, shapes: ShapeProfile) -> None:
        self.bundle = bundle
        self.trt = trt
        self.shapes = shapes
        self.gpu = "any RTX" if is_rtx(trt) else gpu

    def get_bundle_path(self, role: str) -> Path | None:
        return (
            self.bundle.directory
            and self.bundle.directory / ENGINES_DIRECTORY_NAME / f"{role}.engine"
        )

    def get_cache_path(self, role: str) -> Path:
        name = compute_sha256(msgspec.json.encode((self._make_key(role), self._get_shapes(role))))[
            :16
        ]
        return get_cache_directory() / "engines" / f"{role}-{name}.engine"

    def load_plan(self, role: str) -> bytes:
        """The bundle's engine if it is compatible; otherwise the cached one, built if needed."""
        path = self.get_bundle_path(role)
        return (path and self._read_compatible(role, path)) or self.load_cached_plan(role)

    def load_cached_plan(self, role: str, rejected_plan: bytes | None = None) -> bytes:
        """The cached engine, built if needed. With a read-only cache, every load builds it."""
        path = self.get_cache_path(role)
        plan = self._read_compatible(role, path)
        if plan is not None and plan != rejected_plan:
            return plan
        if is_writable(path.parent):
            return self.ensure_plan(role, path, rejected_plan)
        log.warning("Cannot write to %s, so the %s engine is not cached", path.parent, role)
        return self._build_plan(role, path)

    def ensure_plan(self, role: str, path: Path, rejected_plan: bytes | None = None) -> bytes:
        """The engine at `path`, rebuilt if missing, incompatible or equal to `rejected_plan`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # so that two processes build it once
            plan = self._read_compatible(role, path)
            if plan is None or plan == rejected_plan:
                plan = self._build_plan(role, path)
                metadata = msgspec.json.format(
                    msgspec.json.encode(
                        EngineMetadata(
                            self._make_key(role), self._get_shapes(role), compute_sha256(plan)
                        )
                    )
                )
                for target, data in ((path, plan), (path.with_suffix(".json"), metadata)):
                    with write_atomically(target) as partial_path:
                        partial_path.write_bytes(data)
        return plan

    def _build_plan(self, role: str, path: Path) -> bytes:
        key = self._make_key(role)
        log.info("Building %s with %s; this can take minutes", path, key.tensorrt)
        machine_hash = compute_sha256(f"{key.tensorrt} {key.gpu}".encode())[:16]
        timing_cache_path = get_cache_directory() / "engines" / f"timings-{machine_hash}.cache"
        graph = self.bundle.manifest.graphs[role]
        onnx_bytes = self.bundle.graph(role, "gpu")
        return build_engine(self.trt, onnx_bytes, graph, self._get_shapes(role), timing_cache_path)

    def _make_key(self, role: str) -> EngineKey:
        manifest = self.bundle.manifest
        library = f"{self.trt.__name__} {self.trt.__version__}"
        system = f"{platform.system()} {platform.machine()}"
        return EngineKey(
            manifest.files[manifest.graphs[role].get_file_name("gpu")], library, self.gpu, system
        )

    def _get_shapes(self, role: str) -> ShapeProfile:
        """Dimensions that the graph lacks are set to 1, so changing them causes no rebuild."""
        dimensions = {
            size for tensor in self.bundle.manifest.graphs[role].inputs for size in tensor.shape
        }
        return ShapeProfile(
            self.shapes.batch if "batch" in dimensions else (1, 1, 1),
            self.shapes.kept if "kept" in dimensions else 1,
        )

    def _read_compatible(self, role: str, path: Path) -> bytes | None:
        """The engine at `path`, or None. Logs the reason if it exists and is incompatible."""
        if not path.exists():
            return None
        try:
            plan = path.read_bytes()
            metadata = msgspec.json.decode(
                path.with_suffix(".json").read_bytes(), type=EngineMetadata
            )
        except (OSError, msgspec.DecodeError):
            log.warning("Not using %s: its metadata file is missing or damaged", path)
            return None
        key = self._make_key(role)
        built = metadata.key
        shapes = self._get_shapes(role)
        for is_mismatch, reason in (
            (metadata.sha256 != compute_sha256(plan), "is damaged"),
            (built.graph != key.graph, "was built from another graph"),
            (
                built.tensorrt != key.tensorrt,
                f"was built with {built.tensorrt}, not {key.tensorrt}",
            ),
            (built.gpu != key.gpu, f"was built for {built.gpu}, not {key.gpu}"),
            (built.system != key.system, f"was built on {built.system}, not {key.system}"),
            (not metadata.shapes.covers(shapes), f"supports {metadata.shapes}, not {shapes}"),
        ):
            if is_mismatch:
                log.warning("Not using %s: it %s", path, reason)
                return None
        return plan
