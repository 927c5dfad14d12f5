"""A ring buffer of training examples: in a memory-mapped file on the CPU, in memory on a GPU."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from maskrt.core.files import get_cache_directory
from maskrt.training.cache import open_cache


class ExampleBuffer:
    def __init__(
        self, dtype: np.dtype, requested_count: int, max_bytes: float, device: str
    ) -> None:
        if device == "cpu":
            records = open_cache(get_cache_directory(), dtype, requested_count, max_bytes)
            self.capacity = len(records)
        else:
            max_bytes = min(max_bytes, torch.cuda.mem_get_info()[0] / 2)
            self.capacity = max(min(requested_count, int(max_bytes // dtype.itemsize)), 1)
            records = np.zeros(1, dtype)
        self.columns = {name: torch.from_numpy(records[name]) for name in dtype.names or ()}
        if device != "cpu":
            self.columns = {
                name: column.new_empty(self.capacity, *column.shape[1:], device=device)
                for name, column in self.columns.items()
            }
        self.added_count = 0
        self._cumulative_weights: Tensor | None = None

    def __len__(self) -> int:
        return min(self.added_count, self.capacity)

    def add_examples(self, examples: Mapping[str, Tensor]) -> None:
        """Append `examples`. When the buffer is full they replace the oldest."""
        class_ids = examples["class_id"][: self.capacity]
        rows = (torch.arange(len(class_ids), device=class_ids.device) + self.added_count) % (
            self.capacity
        )
        for name, column in self.columns.items():
            column[rows] = examples[name][: self.capacity]
        self.added_count += len(class_ids)
        self._cumulative_weights = None

    def sample_rows(self, count: int) -> Tensor:
        """Draw row indices, each weighted by the inverse square root of its class's frequency.

        AP weights all classes equally, but full balancing overfits the rare ones.
        """
        if self._cumulative_weights is None:
            class_ids = self.columns["class_id"][: len(self)].long()
            self._cumulative_weights = (class_ids.bincount()[class_ids].double() ** -0.5).cumsum(0)
        weights = self._cumulative_weights
        draws = torch.rand(count, dtype=weights.dtype, device=weights.device) * weights[-1]
        return torch.searchsorted(weights, draws)
