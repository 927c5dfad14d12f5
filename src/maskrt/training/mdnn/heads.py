"""Trains the `mdnn` preset's heads on its frozen trunk."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, get_cache_directory
from maskrt.core.manifest import Origin
from maskrt.export.graph.attach_head import HEAD_ORIGIN, attach_head, detach_head
from maskrt.export.networks.probes import Reducer
from maskrt.export.networks.salient_heads import ExportableSalientHeads, SalientHeads
from maskrt.export.presets.dinov2 import DECODER_END
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.training.cache import (
    fill_cache,
    fit_reducers,
    load_cached_features,
    open_cache,
    quantize_features,
)
from maskrt.training.mdnn.sources import Sample, read_training_set
from maskrt.training.mdnn.targets import compute_loss, load_batch, make_example_dtype, write_example
from maskrt.training.mdnn.views import View, plan_views
from maskrt.training.muon import select_matrices
from maskrt.training.options import SalientOptions
from maskrt.training.training_loop import run_training_loop

log = logging.getLogger(__name__)

BATCH_SIZE = 16
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.05
VALIDATION_FRACTION = 0.04
_MAX_VALIDATION_IMAGES = 200


@dataclass(frozen=True)
class FitResult:
    bundle: Bundle
    read_errors: set[str]  # one message per skipped image
    validation_samples: list[Sample]  # salient images excluded from training


def fit_heads(
    bundle: Bundle,
    images: StrPath,
    annotations: StrPath,
    objects: tuple[StrPath, StrPath] | None = None,
    options: SalientOptions | None = None,
) -> FitResult:
    """Train new heads for `bundle` on the salient objects in `annotations`.

    `objects` is an additional (images, annotations) pair whose instances need not be salient.
    """
    options = options or SalientOptions()
    manifest = bundle.manifest
    rng = np.random.default_rng(options.seed)
    side = manifest.preprocessing.height
    torch.manual_seed(options.seed)
    salient_set, validation_set = read_training_set(images, annotations, True, VALIDATION_FRACTION)
    datasets = [
        salient_set,
        *([read_training_set(*objects, False, VALIDATION_FRACTION)[0]] if objects else []),
    ]
    views = plan_views(datasets, options.views, side, rng)
    probes = SalientHeads.select_probes(manifest.taps)
    dtype = make_example_dtype(side, probes)
    cache = open_cache(get_cache_directory(), dtype, len(views), options.cache_gb * 1e9)
    trunk = CpuEngine(
        detach_head(bundle, [tap.name for tap in manifest.taps]).graph("trunk"), threads=1
    )
    read_errors: set[str] = set()

    def load_view(view: View) -> Sample | None:
        try:
            return view().resize(side)
        except MaskrtError as error:
            read_errors.add(str(error))
            return None

    def extract_features(sample: Sample) -> dict[str, np.ndarray]:
        return trunk({"image": sample.image.transpose(2, 0, 1)[None]})

    reducers = fit_reducers(
        probes, map(extract_features, filter(None, map(load_view, views))), read_errors
    )

    def make_examples(view: View) -> np.ndarray:
        if (sample := load_view(view)) is None:
            return np.zeros(0, dtype)
        example = np.zeros(1, dtype)
        maps = extract_features(sample)
        write_example(example, sample)
        for probe, (matrix, offset) in zip(probes, reducers, strict=True):
            example[probe.tap.name] = quantize_features(
                torch.from_numpy(maps[probe.tap.name]) @ matrix + offset
            )
        return example

    examples = fill_cache(cache, make_examples, views, "Caching features")
    log.info("Training the heads on %d views", len(examples))
    heads = SalientHeads(probes)
    train_heads(heads, examples, options.epochs, rng)
    fitted_bundle = attach_heads(bundle, heads, reducers, f"maskrt fit: {options}")
    validation_samples = filter(
        None, map(load_view, validation_set.sources[:_MAX_VALIDATION_IMAGES])
    )
    return FitResult(fitted_bundle, read_errors, list(validation_samples))


def attach_heads(
    bundle: Bundle, heads: SalientHeads, reducers: Sequence[Reducer], source: str
) -> Bundle:
    manifest = bundle.manifest
    graph = ExportableSalientHeads(heads, reducers, manifest.preprocessing.height).export_graph()
    # A stored bundle's `neck` may name the tensors of another decoder.
    stage_ends = manifest.stage_ends | {"neck": (DECODER_END,)}
    bundle = bundle.replace_manifest_fields(stage_ends=stage_ends)
    return attach_head(bundle, graph, None, Origin(name=HEAD_ORIGIN, source=source))


def train_heads(
    heads: SalientHeads, examples: np.ndarray, epochs: int, rng: np.random.Generator
) -> None:
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(epochs)])
    step_count = max(len(order) // BATCH_SIZE, 10)
    batches = iter(np.resize(order, (step_count, BATCH_SIZE)))

    def compute_batch_loss() -> torch.Tensor:
        indices = next(batches)
        batch = load_batch(examples, indices)
        features = load_cached_features(examples, indices, heads.probes)
        return compute_loss(heads(batch["image"], features), batch)

    matrices = select_matrices(heads.parameters())
    run_training_loop(
        heads, compute_batch_loss, step_count, LEARNING_RATE, WEIGHT_DECAY, muon_parameters=matrices
    )
