"""Training examples in a memory-mapped file."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from maskrt.core.errors import MaskrtError
from maskrt.core.progress import show_progress
from maskrt.core.threads import map_in_order
from maskrt.export.networks.probes import Probe, Reducer

T = TypeVar("T")

# Features have at most unit variance, so int8 covers five standard deviations on each side.
STEPS_PER_UNIT = 24
_MIN_FREE_BYTES = 200_000_000


def make_feature_fields(probes: Sequence[Probe]) -> list[tuple[str, type, tuple[int, ...]]]:
    return [(probe.tap.name, np.int8, (probe.grid, probe.grid, probe.rank)) for probe in probes]


def open_cache(
    directory: Path, dtype: np.dtype, requested_count: int, max_bytes: float
) -> np.ndarray:
    """Allocate a memory map for `requested_count` examples, using at most `max_bytes`.

    The backing file is unlinked, so it is freed however the process exits.
    """
    row_count = max(min(requested_count, int(max_bytes // dtype.itemsize)), 1)
    directory.mkdir(parents=True, exist_ok=True)
    required_bytes = row_count * dtype.itemsize + _MIN_FREE_BYTES
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise MaskrtError(
            f"caching features needs {required_bytes / 1e9:.1f} GB in {directory}, which has "
            f"{free_bytes / 1e9:.1f} GB free; lower --cache-gb, or set MASKRT_CACHE to a directory "
            "on a larger disk"
        )
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.memmap(file, dtype, "w+", shape=(row_count,))


def fill_cache(
    cache: np.ndarray,
    make_examples: Callable[[T], np.ndarray],
    views: Sequence[T],
    description: str,
) -> np.ndarray:
    """Write the examples of `views` until `cache` is full, and return the filled slice."""
    # Parallelizing across images is faster than parallelizing within each image.
    thread_count = torch.get_num_threads()
    example_count = 0
    torch.set_num_threads(1)
    try:
        for examples in show_progress(
            map_in_order(make_examples, views, thread_count), description, "views", len(views)
        ):
            examples = examples[: len(cache) - example_count]
            cache[example_count : example_count + len(examples)] = examples
            example_count += len(examples)
            if example_count == len(cache):
                break
    finally:
        torch.set_num_threads(thread_count)
    return cache[:example_count]


def fit_reducers(
    probes: Sequence[Probe],
    feature_maps: Iterable[Mapping[str, np.ndarray]],
    read_errors: Collection[str],
) -> list[Reducer]:
    """Fit a PCA projection for each tap on the first 100 images, scaled for int8 storage."""
    vectors_by_tap: list[list[np.ndarray]] = [[] for _ in probes]
    for outputs in islice(feature_maps, 100):
        for tap_vectors, probe in zip(vectors_by_tap, probes, strict=True):
            rows = outputs[probe.tap.name].reshape(-1, probe.tap.channels)
            tap_vectors.append(rows[:: len(rows) // 200 + 1].copy())
    if not vectors_by_tap[0]:
        raise MaskrtError(f"no image could be read: {min(read_errors)}")
    reducers = []
    for tap_vectors, probe in zip(vectors_by_tap, probes, strict=True):
        rows = np.concatenate(tap_vectors)
        variances, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(rows.T)))
        variances = variances[::-1][: probe.rank]
        eigenvectors = eigenvectors[:, ::-1][:, : probe.rank]
        matrix = eigenvectors / np.sqrt(variances.clip(0) + 0.1 * variances.mean() + 1e-12)
        parts = matrix, -rows.mean(0) @ matrix
        reducers.append(Reducer(*(torch.tensor(part, dtype=torch.float32) for part in parts)))
    return reducers


def quantize_features(values: torch.Tensor) -> np.ndarray:
    return (values * STEPS_PER_UNIT).round().clamp(-127, 127).to(torch.int8).numpy()


def load_cached_features(
    examples: np.ndarray, indices: np.ndarray, probes: Sequence[Probe]
) -> list[torch.Tensor]:
    """Dequantize each tap's features at `indices` to the current training dtype."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    columns = (torch.from_numpy(examples[probe.tap.name][indices]) for probe in probes)
    return [column.to(dtype).div_(STEPS_PER_UNIT) for column in columns]
