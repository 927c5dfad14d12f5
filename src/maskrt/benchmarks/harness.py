"""Times a bundle end to end and per stage, and evaluates its accuracy."""

import dataclasses
import hashlib
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from maskrt.api import open_bundle
from maskrt.benchmarks import machine
from maskrt.benchmarks.accuracy import get_default_conf, get_primary_ap, read_ground_truth
from maskrt.benchmarks.cold_start import measure_in_subprocess
from maskrt.benchmarks.runs import ColdStart, Latency, Run, Workload
from maskrt.benchmarks.staged import make_staged_model
from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_bytes
from maskrt.core.geometry import compute_canvas
from maskrt.core.progress import show_progress
from maskrt.core.tracing import STAGES, Tracer, compute_e_indices
from maskrt.media.file_discovery import find_images
from maskrt.media.images import check_size, downscale_image, read_image, sample_photos
from maskrt.media.visualization import render_overlay
from maskrt.runtime.loading import load_model
from maskrt.runtime.model import Model
from maskrt.runtime.settings import DEFAULT_MODEL, Settings

# Each round runs untraced and then traced, so that drift affects both equally.
ROUND_COUNT = 5
MAX_RUNS = 100_000
_MAX_IMAGES = 20  # limits the memory of decoded images
_MAX_OVERLAYS = 4
_OVERLAY_SIDE = 560
_TRANSFERS = "upload", "download"

Batch = list[Any]


def bench(
    model: StrPath = DEFAULT_MODEL,
    images: StrPath | None = None,
    annotations: StrPath | None = None,
    *,
    device: str = "auto",
    runs: int = 100,
    warmup: int = 5,
    frame_size: tuple[int, int] | None = None,
    cold_start: bool = True,
    mapping: Mapping[str, str] | None = None,
    conf: float | None = None,
    **settings: Any,
) -> Run:
    """Benchmark a preset or a bundle directory. `settings` are other keywords of `maskrt.load`.

    `images` is a directory or a file, and defaults to the sample images. `runs` calls are timed,
    after `warmup` untimed calls. Images are first resized to `frame_size`, a (height, width).
    """
    _validate_arguments(model, images, annotations, mapping, runs, warmup, frame_size)
    annotations_path = None if annotations is None else Path(annotations)
    paths = [path for path, _ in find_images([Path(images)])] if images else sample_photos()
    bundle = open_bundle(model)
    if conf is None:
        conf = get_default_conf(annotations_path, bundle.manifest.default_conf)
    model_settings = Settings(conf, **settings)
    if model_settings.batch_size > 1 and not bundle.manifest.supports_batches:
        raise MaskrtError(f"{model} supports only batch_size=1, got {model_settings.batch_size}")
    model_settings = model_settings.resolve(bundle.manifest)
    class_ids = model_settings.to_call_options().class_ids
    evaluation_set = (
        read_ground_truth(bundle.manifest, Path(images), annotations_path, mapping, class_ids)
        if images and annotations_path
        else None
    )
    paths = list(evaluation_set.paths) if evaluation_set else paths
    loaded_model = load_model(bundle, device, model_settings)

    image_count = min(len(paths), _MAX_IMAGES, -(-runs // ROUND_COUNT))
    paths = [paths[index * len(paths) // image_count] for index in range(image_count)]
    frames = [_resize_image(read_image(path), frame_size) for path in paths]
    batches = [
        [frames[(i + j) % image_count] for j in range(model_settings.batch_size)]
        for i in range(image_count)
    ]
    staged_model = make_staged_model(loaded_model, bundle)
    timing = _time_batches(loaded_model, staged_model.model, batches, runs, warmup)
    stages = staged_model.group_stage_times(timing.stages)
    e_index_values = compute_e_indices(timing.stages) if stages["backbone"] else (None, None)

    accuracy = evaluation_set.evaluate(loaded_model) if evaluation_set else None
    kind, ap = get_primary_ap(accuracy or {})
    ap_e, ap_e_legacy = (
        None if ap is None or e_index is None else ap * e_index for e_index in e_index_values
    )
    cold_start_fields = {}
    if cold_start and bundle.directory:
        largest_batch = max(batches, key=lambda batch: sum(frame.size for frame in batch))
        cold_start_fields = measure_in_subprocess(
            bundle.directory,
            loaded_model.device,
            dataclasses.asdict(model_settings),
            largest_batch[:image_count],
        )
        cold_start_fields["cold_start_ms"] = ColdStart(*cold_start_fields["cold_start_ms"])
    spec = loaded_model.pipeline.manifest.preprocessing
    backend = loaded_model.backend
    p50, p90, p99 = np.percentile(timing.calls, (50, 90, 99)).tolist()
    return Run(
        model=os.fsencode(model).decode(errors="replace"),
        pipeline=bundle.manifest.pipeline,
        # The CPU has no FP16 variant, and runs the FP32 graphs of an FP16 bundle.
        precision=bundle.manifest.precision
        if any(backend.graph_form in graph.forms for graph in bundle.manifest.graphs.values())
        else "fp32",
        device=loaded_model.device,
        engine=backend.engine_name,
        input_size=max((compute_canvas(frame.shape[:2], spec) for frame in frames), key=math.prod),
        threads=model_settings.threads and int(model_settings.threads),
        count=model_settings.count and int(model_settings.count),
        clustering=model_settings.clustering,
        workload=Workload(
            images=image_count,
            digest=_compute_digest(map(read_bytes, paths)),
            frame_size=frame_size,
            batch_size=int(model_settings.batch_size),
            conf=float(conf),
            iou=float(model_settings.iou),
            max_instances=int(model_settings.max_instances),
            annotations=_compute_digest(evaluation_set.encoded_annotations)
            if evaluation_set
            else None,
            classes=class_ids,
        ),
        instances=timing.instances,
        stages_ms=stages,
        parts_ms=timing.parts,
        total_ms=timing.total,
        stage_gap=sum(timing.stages.values()) / timing.total - 1,
        noise=timing.noise,
        latency_ms=Latency(p50, p90, p99, timing.calls.round(4).tolist()),
        throughput=1000 * model_settings.batch_size / float(timing.calls.mean()),
        e_index=e_index_values[0],
        e_index_legacy=e_index_values[1],
        ap_kind=kind,
        ap=ap,
        ap_e=ap_e,
        ap_e_legacy=ap_e_legacy,
        accuracy=accuracy,
        machine=machine.get_hardware()
        | ({"gpu": backend.device_name} if loaded_model.device == "cuda" else {}),
        versions=machine.get_versions(),
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        overlays=[
            _render_overlay(loaded_model, frame)
            for frame in frames[:: -(-image_count // _MAX_OVERLAYS)]
        ],
        **cold_start_fields,
    )


def _validate_arguments(
    model: object,
    images: object,
    annotations: object,
    mapping: object,
    runs: int,
    warmup: int,
    frame_size: tuple[int, int] | None,
) -> None:
    if not isinstance(model, str | os.PathLike):
        raise MaskrtError(
            f"expected a preset name or a bundle directory, got a {type(model).__name__}; "
            "to time a loaded model, use maskrt.Tracer"
        )
    for name, value, minimum in (("runs", runs, ROUND_COUNT), ("warmup", warmup, 0)):
        if not (isinstance(value, int) and minimum <= value <= MAX_RUNS):
            raise MaskrtError(
                f"{name} must be an integer from {minimum} to {MAX_RUNS}, got {value}"
            )
    if mapping and not annotations:
        raise MaskrtError("--map requires --annotations, whose categories it renames")
    if annotations and not images:
        raise MaskrtError("--annotations requires --images")
    if annotations and frame_size:
        raise MaskrtError("time and AP are measured on the same frames; omit --frame-size")
    if frame_size:
        if np.shape(frame_size) != (2,) or min(frame_size) < 1:
            raise MaskrtError(f"frame_size must be a height and a width, got {frame_size}")
        check_size(*frame_size)


class _Timing(NamedTuple):
    """Times are in milliseconds per image, except `calls`, which is per batch."""

    calls: np.ndarray
    total: float
    noise: float
    stages: dict[str, float]
    parts: dict[str, float]
    instances: float


def _time_batches(
    untraced_model: Model, staged_model: Model, batches: Sequence[Batch], runs: int, warmup: int
) -> _Timing:
    batch_size = len(batches[0])
    batch_indices = np.arange(runs) % len(batches)
    # Warm up on every batch, because any image may be the first to trigger a kernel's compilation.
    for index in range(max(warmup, len(batches)) if warmup else 0):
        for model in (untraced_model, staged_model):
            model(batches[index % len(batches)])
    if not warmup and staged_model.manifest.preprocessing.stride:
        for batch in batches:  # the graph is partitioned on the first call with each input shape
            staged_model(batch)
    calls = np.zeros(runs)
    stages = []
    parts = []
    instance_count = 0
    rounds = np.array_split(np.arange(runs), ROUND_COUNT)
    for round_runs in show_progress(rounds, "Timing", "rounds"):
        # An untimed call reloads each model's weights into the CPU caches.
        previous_batch = batches[batch_indices[round_runs[0] - 1]]
        untraced_model(previous_batch)
        for run in round_runs:
            start = perf_counter()
            results = untraced_model(batches[batch_indices[run]])
            calls[run] = 1000 * (perf_counter() - start)
            instance_count += sum(map(len, results))
        staged_model(previous_batch)
        for run in round_runs:
            with Tracer() as tracer:
                staged_model(batches[batch_indices[run]])
            stages.append(tracer.stages_ms())
            parts.append(_collect_sub_spans(tracer.totals_ms()))

    def compute_batch_medians(values: Any) -> np.ndarray:
        return np.array(
            [np.median(np.array(values)[batch_indices == i]) for i in range(len(batches))]
        )

    def average_per_image(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """The median per batch rejects outliers; the mean over batches keeps stages additive."""
        names = dict.fromkeys(name for row in rows for name in row)
        return {
            name: float(
                compute_batch_medians([row.get(name, 0) for row in rows]).mean() / batch_size
            )
            for name in names
        }

    relative = calls / compute_batch_medians(calls)[batch_indices]
    return _Timing(
        calls,
        total=float(compute_batch_medians(calls).mean() / batch_size),
        noise=float(np.std([np.median(relative[round_runs]) for round_runs in rounds], ddof=1)),
        stages=average_per_image(stages),
        parts=average_per_image(parts),
        instances=instance_count / runs / batch_size,
    )


def _collect_sub_spans(totals: Mapping[str, float]) -> dict[str, float]:
    """Return the spans nested in stages. Uploads and downloads are summed across stages."""
    parts: dict[str, float] = {}
    for path, ms in totals.items():
        name = path.rpartition("/")[2]
        if name not in (*STAGES, "network"):
            key = name if name in _TRANSFERS else path
            parts[key] = parts.get(key, 0) + ms
    return parts


def _resize_image(image: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    if size is None:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def _compute_digest(contents: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()[:16]


def _render_overlay(model: Model, frame: np.ndarray) -> bytes:
    instances = model(frame)
    # At AP's low score threshold, low-confidence instances would cover the image.
    image = render_overlay(frame, instances[instances.scores > model.manifest.default_conf])
    image = downscale_image(image, _OVERLAY_SIDE)
    image.save(file := io.BytesIO(), "JPEG", quality=82)
    return file.getvalue()
