"""Engines run one graph: named arrays in, named arrays out, on the device."""

from collections.abc import Callable, Mapping
from typing import Protocol

from maskrt.kernels.device import Array


class Engine(Protocol):
    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Run on the graph's inputs in `arrays`. On a GPU the next run overwrites the outputs."""


OpenEngine = Callable[[str], Engine]  # by the graph's role in its bundle
