"""Pipelines turn a batch of images into `Instances`, with the same code on every backend."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.manifest import Manifest
from maskrt.instances import Instances
from maskrt.kernels.device import Array
from maskrt.runtime.backends import Backend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines import OpenEngine
from maskrt.runtime.pipelines.mdnn import MdnnPipeline
from maskrt.runtime.pipelines.usd import UsdPipeline
from maskrt.runtime.settings import Settings


class Pipeline(Protocol):
    manifest: Manifest  # on a GPU, it has a static input size
    gives_masks: bool

    def __call__(
        self, images: Sequence[Array], options: Sequence[CallOptions] | None = None
    ) -> list[Instances]:
        """At most `batch_size` images. `options` has an item for each; None uses the settings."""

    def prepare(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """The networks' input, computed on the CPU."""

    def infer(self, images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The networks' input and outputs at the full input size, by name. CPU backend only."""


def make_pipeline(
    bundle: Bundle, backend: Backend, settings: Settings, open_engine: OpenEngine | None = None
) -> Pipeline:
    """`open_engine` replaces the backend's own way of opening the bundle's graphs."""
    open_engine = open_engine or partial(backend.open_engine, bundle)
    settings = settings.resolve(bundle.manifest)
    if bundle.manifest.pipeline == "mdnn":
        return MdnnPipeline(bundle, backend, settings, open_engine)
    return UsdPipeline(bundle, backend, settings, open_engine)
