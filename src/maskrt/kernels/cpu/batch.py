from collections.abc import Sequence
from typing import Any

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.kernels.resize import ResizePlan


class CpuBatch:
    """One for each call, so that any number of threads can run one pipeline."""

    def __init__(
        self,
        images: Sequence[np.ndarray],
        plans: Sequence[ResizePlan],
        options: Sequence[CallOptions],
    ) -> None:
        self.size = len(images)
        self.frames = list(zip(images, plans, strict=True))
        self.canvas: tuple[int, int] | None = plans[0].canvas
        self.options = options
        self.row_capacity = max([image_options.max_instances for image_options in options])
        self.arrays: dict[str, np.ndarray] = {}
        self.downloads: dict[str, np.ndarray] = {}
        self.words = np.zeros(0, np.uint32)

    def get_buffer(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def enqueue_download(self, name: str, array: np.ndarray) -> None:
        self.downloads[name] = array

    def enqueue_table_download(self, tables: np.ndarray) -> None:
        self.downloads["tables"] = tables

    def grow_words(self, word_count: int) -> bool:
        return False  # the loops allocate `words` once they know its size
