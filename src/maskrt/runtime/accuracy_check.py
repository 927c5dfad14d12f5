"""The accuracy check: compares a changed model with FP32 on real images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.geometry import box_iou
from maskrt.core.manifest import DEFAULT_CONF, AccuracyCheckResult
from maskrt.core.masks import Masks
from maskrt.core.progress import show_progress
from maskrt.instances import Instances
from maskrt.media.file_discovery import find_images
from maskrt.media.images import downscale_image, read_image, sample_photos
from maskrt.runtime.backends.cpu import CpuBackend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.pipelines import MdnnPipeline, Pipeline, make_pipeline
from maskrt.runtime.settings import DEFAULT_SETTINGS, Settings

log = logging.getLogger(__name__)

MAX_IMAGES = 128
MAX_IMAGE_SIDE = 1280
CONF = DEFAULT_CONF
# An instance just above the threshold may slip under it in any precision, so only those that
# clear it by this much must be found by the other side.
SCORE_MARGIN = 0.1
MIN_METRICS = {"recall": 0.9, "precision": 0.9, "box_iou": 0.88, "mask_iou": 0.88}
MAX_SCORE_ERROR = 0.05


def read_check_images(directory: StrPath | None) -> list[np.ndarray]:
    """An even spread of a directory's images, or with none the sample photos."""
    paths = [path for path, _ in find_images([Path(directory)])] if directory else sample_photos()
    images = []
    for index in np.linspace(0, len(paths) - 1, min(len(paths), MAX_IMAGES)).round().astype(int):
        image = Image.fromarray(read_image(paths[index]))
        # Not smoothed, as the runtime does not: the ranges must be those that it will meet.
        images.append(np.asarray(downscale_image(image, MAX_IMAGE_SIDE, Image.Resampling.NEAREST)))
    return images


class AccuracyChecker:
    """`plain` runs graphs as written, with none of ONNX Runtime's rewrites."""

    def __init__(
        self,
        bundle: Bundle,
        images: Sequence[np.ndarray],
        plain: bool = False,
        settings: Settings = DEFAULT_SETTINGS,
    ) -> None:
        self.bundle = bundle
        self.images = images
        self.settings = replace(settings, conf=CONF, classes=None)
        self.reference = self._make_pipeline({}, plain)
        self.expected = self._run_pipeline(self.reference)

    def prepare_inputs(self) -> list[np.ndarray]:
        """Each image as the networks take it."""
        return [self.reference.prepare([image]) for image in self.images]

    def check_graphs(
        self, subject: str, graphs: Mapping[str, bytes], plain: bool = False
    ) -> AccuracyCheckResult:
        """Check the bundle with those graphs in place of its own."""
        return self.check_pipeline(subject, self._make_pipeline(graphs, plain))

    def check_pipeline(self, subject: str, pipeline: Pipeline) -> AccuracyCheckResult:
        actual = self._run_pipeline(pipeline)
        return compare_results(subject, self.expected, actual, self.settings.max_instances)

    def _make_pipeline(self, graphs: Mapping[str, bytes], plain: bool) -> Pipeline:
        def open_engine(role: str) -> CpuEngine:
            return CpuEngine(graphs.get(role) or self.bundle.graph(role), optimise=not plain)

        return make_pipeline(self.bundle, CpuBackend(), self.settings, open_engine)

    def _run_pipeline(self, pipeline: Pipeline) -> list[Instances]:
        images = show_progress(self.images, "Checking", "images")
        options = [self.settings.to_call_options()]
        results = [pipeline([image], options)[0] for image in images]
        if isinstance(self.reference, MdnnPipeline) and self.reference.clustering == "spectral":
            return list(map(_merge_instances, results))
        return results


def _merge_instances(instances: Instances) -> Instances:
    """One instance that covers all, whose class is their number.

    A single pixel can move a spectral cut, so the cut says nothing about precision.
    """
    if instances.masks is None or not len(instances):
        return instances
    region = Masks.from_dense(instances.masks.label_map()[None])
    score = np.average(instances.scores, weights=instances.masks.areas())
    return Instances(
        instances.size,
        region.boxes(),
        np.array([score]),
        np.array([len(instances)]),
        ("",) * (len(instances) + 1),
        region,
    )


def compare_results(
    subject: str,
    expected_results: Sequence[Instances],
    actual_results: Sequence[Instances],
    max_instances: int = DEFAULT_SETTINGS.max_instances,
) -> AccuracyCheckResult:
    samples: dict[str, list[float]] = {name: [] for name in (*MIN_METRICS, "score_error")}
    for expected, actual in zip(expected_results, actual_results, strict=True):
        pairs = _match_instances(expected, actual)
        for name, side, matched, other in (
            ("recall", expected, pairs.keys(), actual),
            ("precision", actual, pairs.values(), expected),
        ):
            # Where the other side reached `max_instances`, its last score is the threshold.
            threshold = other.scores.min() if len(other) == max_instances else CONF
            required = np.flatnonzero(side.scores > threshold + SCORE_MARGIN)
            samples[name] += [index in matched for index in required]
        for i, j in pairs.items():
            samples["box_iou"].append(box_iou(expected.boxes[[i]], actual.boxes[[j]])[0, 0])
            samples["score_error"].append(abs(expected.scores[i] - actual.scores[j]))
            if expected.masks is not None and actual.masks is not None:
                a, b = expected.masks[i].dense(), actual.masks[j].dense()
                samples["mask_iou"].append(
                    (np.count_nonzero(a & b) + 1) / (np.count_nonzero(a | b) + 1)
                )
    metrics = {name: round(float(np.mean(values)), 4) for name, values in samples.items() if values}
    is_accurate = all(metrics.get(name, 1) >= minimum for name, minimum in MIN_METRICS.items())
    status: Literal["passed", "unverified", "failed"] = "passed" if metrics else "unverified"
    if not (is_accurate and metrics.get("score_error", 0) <= MAX_SCORE_ERROR):
        status = "failed"
    return AccuracyCheckResult(
        subject, status, len(expected_results), sum(map(len, expected_results)), metrics
    )


def enforce_check(check: AccuracyCheckResult) -> None:
    """Log the result, and raise if the model has degraded."""
    metrics = ", ".join(
        f"{name.replace('_', ' ')} {value:.3f}" for name, value in check.figures.items()
    )
    summary = (
        f"{check.subject}: {check.status} on {check.images} images with {check.instances} instances"
    )
    if check.status == "failed":
        minima = ", ".join(f"{name.replace('_', ' ')} {low}" for name, low in MIN_METRICS.items())
        raise MaskrtError(
            f"{summary} ({metrics}); it needs at least {minima}, and a score error under "
            f"{MAX_SCORE_ERROR}. Use a higher precision, or for INT8 more typical images"
        )
    if check.status == "unverified":
        log.warning(
            "%s. To verify it, pass --calibration with images that show its objects", summary
        )
    else:
        log.info("%s (%s)", summary, metrics)


def _match_instances(expected: Instances, actual: Instances) -> dict[int, int]:
    """Best first, each with the free instance of its class that overlaps it most."""
    is_same_class = expected.class_ids[:, None] == actual.class_ids
    overlaps = box_iou(expected.boxes, actual.boxes) * is_same_class
    pairs = {}
    for index, row in enumerate(overlaps):
        if len(row) and row.max() >= 0.5:
            pairs[index] = int(row.argmax())
            overlaps[:, pairs[index]] = 0
    return pairs
