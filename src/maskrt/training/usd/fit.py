"""Trains a shape dictionary and a mask head for a frozen detector."""

import itertools
import logging
import math
import time
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Origin
from maskrt.core.progress import show_progress
from maskrt.export.graph.attach_head import HEAD_ORIGIN, attach_head
from maskrt.export.networks.heads import HEADS, ExportableHead
from maskrt.export.presets.head_paths import PORTABLE_HEAD
from maskrt.export.presets.pretrained_heads import attach_pretrained_head
from maskrt.media.datasets.coco import Dataset
from maskrt.runtime.bundle import Bundle
from maskrt.training.objects import read_scenes
from maskrt.training.options import FEATURE_HEADS, UsdOptions
from maskrt.training.training_loop import get_training_device
from maskrt.training.usd.dictionary import compute_reconstruction_error, learn_dictionary
from maskrt.training.usd.example_buffer import ExampleBuffer
from maskrt.training.usd.features import (
    MAX_EXAMPLES_PER_VIEW,
    FeatureExtractor,
    make_example_dtype,
)
from maskrt.training.usd.heads import train_head
from maskrt.training.usd.portable_tuning import tune_portable_head
from maskrt.training.usd.scoring import compare_heads
from maskrt.training.usd.sources import ChunkSource, SceneReader

log = logging.getLogger(__name__)

_CHUNK_SIZES = {"cpu": 8, "cuda": 64}  # images
_DEFAULT_VIEWS = 8  # of each image
_MAX_DEFAULT_VIEW_COUNT = 16_000
_MAX_DICTIONARY_SHAPES = 8000
_MAX_FILL_FRACTION = 0.25  # of the time limit, for filling the cache before training starts
_VALIDATION_FRACTION = 0.04
_MIN_VALIDATION_IMAGES = 10  # but at most a tenth of the images
_MAX_VALIDATION_IMAGES = 200


@dataclass(frozen=True)
class FitResult:
    bundle: Bundle
    skipped_counts: dict[str, int]  # masks, by reason
    read_errors: set[str]  # one message per skipped image
    reconstruction_error: float | None  # None for a portable head, whose dictionary is fixed
    # Mask IoU of the "fitted head", the "portable head" and the "filled box" on the validation
    # images. Empty if the dataset is too small for a validation split.
    validation_ious: dict[str, float]


def require_fittable(bundle: Bundle, options: UsdOptions) -> None:
    if bundle.manifest.is_segmenter:
        raise MaskrtError("this model predicts its own masks, so it has no mask head to fit")
    if options.head in FEATURE_HEADS and not bundle.manifest.taps:
        raise MaskrtError(
            "this bundle has no feature maps to fit on; pass --head portable, or export it again "
            "and name its maps with --tap"
        )


def fit_usd(
    bundle: Bundle, dataset: Dataset, options: UsdOptions | None = None, labeller: str = ""
) -> FitResult:
    """Train on `dataset`. `labeller` names the model that generated its masks, if any."""
    options = options or UsdOptions()
    manifest = bundle.manifest
    require_fittable(bundle, options)
    scenes, skipped_counts = read_scenes(dataset)
    if skipped_counts:
        log.info(
            "Skipped masks: %s",
            ", ".join(f"{count} {reason}" for reason, count in skipped_counts.items()),
        )
    if not scenes:
        raise MaskrtError("no annotation has a valid mask; fit needs polygons, RLE, or only boxes")
    rng = np.random.default_rng(options.seed)
    torch.manual_seed(options.seed)
    scenes = [scenes[index] for index in rng.permutation(len(scenes))]
    validation_count = min(
        max(
            int(len(scenes) * _VALIDATION_FRACTION), min(len(scenes) // 10, _MIN_VALIDATION_IMAGES)
        ),
        _MAX_VALIDATION_IMAGES,
    )
    validation_scenes, scenes = scenes[:validation_count], scenes[validation_count:]

    device = get_training_device()
    reader = SceneReader(dataset)
    image_size = max(manifest.preprocessing.height, manifest.preprocessing.width)
    source = ChunkSource(
        reader, scenes, image_size, _CHUNK_SIZES[device], manifest.labels, options.shards
    )
    if options.head in FEATURE_HEADS:
        baseline = attach_pretrained_head(bundle, PORTABLE_HEAD)
        head, dictionary, error = _fit_feature_head(bundle, source, options, device, rng)
        licence = "unknown"
    else:
        baseline = attach_pretrained_head(bundle, options.head)
        head, dictionary = tune_portable_head(manifest, source, options, device, rng)
        error, licence = None, baseline.manifest.origins[-1].licence

    label_note = f", on masks model-labelled by {labeller}" if labeller else ""
    origin = Origin(name=HEAD_ORIGIN, licence=licence, source=f"maskrt fit: {options}{label_note}")
    fitted_bundle = attach_head(bundle, head, dictionary, origin)
    ious = compare_heads(
        {"fitted head": fitted_bundle, "portable head": baseline},
        validation_scenes,
        reader.read_image,
    )
    return FitResult(fitted_bundle, dict(skipped_counts), reader.errors, error, ious)


def _fit_feature_head(
    bundle: Bundle, source: ChunkSource, options: UsdOptions, device: str, rng: np.random.Generator
) -> tuple[onnx.ModelProto, np.ndarray, float]:
    """Return the head, its dictionary and the dictionary's reconstruction error."""
    start_time, time_limit = time.monotonic(), options.time_limit or math.inf
    head_type = HEADS[options.head]
    probes = head_type.select_probes(bundle.manifest.taps, options.width)
    view_count = (
        options.views * source.image_count
        if options.views
        else min(_DEFAULT_VIEWS * source.image_count, _MAX_DEFAULT_VIEW_COUNT)
    )
    examples_per_view = min(source.object_count / source.image_count, MAX_EXAMPLES_PER_VIEW)
    buffer = ExampleBuffer(
        make_example_dtype(probes, head_type.SHAPE_SIZE),
        math.ceil(view_count * examples_per_view),
        options.cache_gb * 1e9,
        device,
    )
    extractor = FeatureExtractor(bundle, probes, head_type.SHAPE_SIZE, device)
    chunks = source.iterate_chunks(rng)
    extractor.fit_reducers(chunks)
    done_view_count = 0

    def cache_next_chunk() -> None:
        nonlocal done_view_count
        chunk = next(chunks)
        buffer.add_examples(extractor.make_examples(chunk))
        done_view_count += len(chunk.images)

    for _ in show_progress(itertools.count(), "Caching features", "batches"):
        cache_next_chunk()
        is_late = time.monotonic() - start_time > _MAX_FILL_FRACTION * time_limit
        if done_view_count >= view_count or len(buffer) == buffer.capacity or is_late:
            break
    if not len(buffer):
        raise MaskrtError("every object is too small at the network's input size; export it larger")
    cached_view_count = done_view_count

    def refill_buffer(progress: float) -> None:
        """The views that did not fit in the cache replace the oldest ones during training."""
        while done_view_count < cached_view_count + progress * (view_count - cached_view_count):
            cache_next_chunk()

    rows = buffer.sample_rows(min(_MAX_DICTIONARY_SHAPES, 4 * len(buffer))).unique()
    shapes = (buffer.columns["target"][rows] > 127).cpu().numpy()
    dictionary = learn_dictionary(shapes, options.atom_count, options.dictionary, options.seed)

    head = head_type(probes, len(bundle.manifest.labels), dictionary, options.width)
    head.dropout = min(0.3, 0.3 * (15_000 / source.object_count) ** 0.5)
    example_count = round(buffer.added_count * view_count / cached_view_count)
    log.info("Training the %s head on %d boxes, with %s", options.head, example_count, device)
    deadline = start_time + time_limit
    train_head(head, buffer, refill_buffer, dictionary, options.epochs * example_count, deadline)
    log.debug("Used %d views, with %d boxes", done_view_count, buffer.added_count)
    graph = ExportableHead(head, extractor.reducers).export_graph()
    return graph, dictionary, compute_reconstruction_error(shapes, dictionary)
