"""The models that predict a mask for each box, and the cache of their predictions."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.files import compute_sha256, get_cache_directory, write_atomically
from maskrt.core.masks import Masks
from maskrt.core.threads import get_cpu_count
from maskrt.export.presets.box_masker import load_box_masker
from maskrt.export.presets.head_paths import PRETRAINED_HEADS_DIRECTORY
from maskrt.jobs.identity import hash_file
from maskrt.runtime.box_masks import BoxPrompts, ScoredMasks
from maskrt.runtime.concurrency import MAX_CONCURRENT_RUNS

_CACHE_VERSION = 2  # part of the cache key; increment it when the masks or scores would change


class Labeller(Protocol):
    name: str  # recorded with each mask
    fingerprint: str  # changes whenever the predictions may
    batch_size: int  # the most images in one call
    worker_count: int  # the most concurrent calls

    def __call__(self, batch: Sequence[BoxPrompts]) -> list[ScoredMasks]: ...


class PortableLabeller:
    batch_size = 1

    def __init__(self, head: str, class_names: Sequence[str], threads: int | None = None) -> None:
        threads = threads or get_cpu_count()
        self.name = head
        self.worker_count = min(threads, MAX_CONCURRENT_RUNS)
        self._masker = load_box_masker(head, class_names, threads // self.worker_count)
        self.fingerprint = hash_file(PRETRAINED_HEADS_DIRECTORY / head / "head.onnx")

    def __call__(self, batch: Sequence[BoxPrompts]) -> list[ScoredMasks]:
        return [self._masker.predict_scored_masks(prompts) for prompts in batch]


class _CacheEntry(msgspec.Struct, array_like=True):
    size: tuple[int, int]
    windows: list[tuple[int, int, int, int]]
    words: bytes
    predicted_ious: list[float]


def get_cache_path(
    labeller: Labeller, image_path: Path, boxes: np.ndarray, class_names: Sequence[str]
) -> Path:
    """The key is the image's content, so that a moved dataset stays cached."""
    fields = (
        _CACHE_VERSION,
        labeller.fingerprint,
        hash_file(image_path),
        boxes.tolist(),
        class_names,
    )
    key = compute_sha256(ascii(fields).encode())
    return get_cache_directory() / "labels" / key[:2] / key[2:32]


def read_cached_masks(path: Path) -> ScoredMasks | None:
    try:
        entry = msgspec.msgpack.decode(zlib.decompress(path.read_bytes()), type=_CacheEntry)
        words = np.frombuffer(entry.words, np.uint32)
        masks = Masks(entry.size, np.array(entry.windows, np.int32), words)
    except (FileNotFoundError, zlib.error, msgspec.DecodeError, MaskrtError):
        return None
    return ScoredMasks(masks, np.array(entry.predicted_ious))


def write_cached_masks(path: Path, scored_masks: ScoredMasks) -> None:
    masks, predicted_ious = scored_masks
    entry = _CacheEntry(
        masks.size, masks.windows.tolist(), masks.words.tobytes(), predicted_ious.tolist()
    )
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(zlib.compress(msgspec.msgpack.encode(entry), 1))
