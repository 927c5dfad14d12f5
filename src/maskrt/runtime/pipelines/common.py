"""The first and last steps that both pipelines take."""

from typing import NamedTuple

import numpy as np

from maskrt.core.manifest import Preprocessing
from maskrt.core.tracing import trace
from maskrt.kernels.batch import Batch, view_tables
from maskrt.kernels.device import Array, Device
from maskrt.runtime.backends import Step, StepRunner


class ImageResult(NamedTuple):
    """A copy of one image's part of a batch, which outlives the batch."""

    rows: np.ndarray  # of `kernels.batch.ROW`
    words: np.ndarray
    mask_count: int  # in a detector's table, the rows after these have no mask


def enqueue_resize(batch: Batch, device: Device, preprocessing: Preprocessing) -> Array:
    """Fill the networks' input, and give it."""
    with trace("pre"):
        canvas = batch.canvas or (preprocessing.height, preprocessing.width)
        shape = batch.size, preprocessing.channels, *canvas
        image = batch.arrays["image"] = batch.get_buffer("image", shape, np.uint8)
        device.loops("resize").resize_frames(batch.frames, image)
    return image


def run_until_masks_fit(runner: StepRunner, step: Step, batch: Batch) -> np.ndarray:
    """Run a step that downloads "tables", and give those. It repeats only if `words` must grow."""
    while True:
        runner.run_step(step, batch)
        tables = view_tables(batch.downloads["tables"])
        if not batch.grow_words(int(tables["word_stop"][-1])):
            return tables


def copy_results(tables: np.ndarray, words: np.ndarray) -> list[ImageResult]:
    results = []
    for table in tables:
        rows = table["rows"][: table["count"]]
        owned_rows = np.frombuffer(rows.tobytes(), rows.dtype)  # `copy` would go field by field
        owned_words = words[table["word_start"] : table["word_stop"]].copy()
        results.append(ImageResult(owned_rows, owned_words, int(table["mask_count"])))
    return results
