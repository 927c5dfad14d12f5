"""Saliency metrics and region average precision (AP^r) against ground-truth masks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from maskrt.core.masks import Masks
from maskrt.core.progress import show_progress
from maskrt.runtime.concurrency import configure_for_throughput, map_in_parallel
from maskrt.runtime.model import Model

_EPS = np.spacing(1)
_BETA_SQUARED = 0.3
_REGION_IOUS = {"ap_r50": 0.5, "ap_r70": 0.7}

T = TypeVar("T")

# An image, its label map, and whether the labels distinguish instances.
LabelledImage = tuple[np.ndarray, tuple[np.ndarray, bool]]


def evaluate_saliency(
    model: Model, items: Sequence[T], read_item: Callable[[T], LabelledImage]
) -> dict[str, Any]:
    """Return {"images": count, "saliency": metrics, "instances": metrics or None}.

    "saliency" is None for a model that predicts no saliency map.
    """
    model = configure_for_throughput(model)

    def score_item(item: T) -> tuple[dict[str, Any] | None, np.ndarray, bool]:
        image, (labels, has_instance_labels) = read_item(item)
        instances = model(image)
        metrics = (
            None
            if instances.saliency is None
            else compute_saliency_metrics(instances.saliency, labels > 0)
        )
        assert instances.masks is not None
        return metrics, compute_matched_precisions(instances.masks, labels), has_instance_labels

    totals: dict[str, Any] = {}
    matches = []
    any_instance_labels = False
    for metrics, precisions, has_instance_labels in show_progress(
        map_in_parallel(model, score_item, items), "Evaluating", "images", len(items)
    ):
        totals = {name: totals.get(name, 0) + value for name, value in (metrics or {}).items()}
        matches.append(precisions)
        any_instance_labels |= has_instance_labels
    means = np.concatenate(matches).mean(axis=0).tolist() if any_instance_labels else None
    return {
        "images": len(items),
        "saliency": {name: float(np.max(total) / len(items)) for name, total in totals.items()}
        or None,
        "instances": means and dict(zip(_REGION_IOUS, means, strict=True)),
    }


def compute_matched_precisions(masks: Masks, labels: np.ndarray) -> np.ndarray:
    """Return the pixel precision of the best mask for each ground-truth instance and IoU threshold.

    It is 0 for an unmatched instance. AP^r is the mean over all ground-truth instances.
    """
    areas = np.bincount(labels.ravel())
    # The last row stays zero and represents no match.
    intersections = np.zeros((len(masks) + 1, len(areas)))
    for row, (left, top, right, bottom), crop in zip(
        intersections, masks.windows, masks.crops(), strict=False
    ):
        row[:] = np.bincount(labels[top:bottom, left:right][crop], minlength=len(areas))
    mask_areas = intersections.sum(axis=1, keepdims=True).clip(1)
    ious = intersections / (mask_areas + areas - intersections)
    precisions = intersections / mask_areas
    instance_labels = np.flatnonzero(areas[1:]) + 1
    best = ious[:, instance_labels].argmax(axis=0)
    return precisions[best, instance_labels, None] * (
        ious[best, instance_labels, None] >= list(_REGION_IOUS.values())
    )


def compute_saliency_metrics(saliency: np.ndarray, ground_truth: np.ndarray) -> dict[str, Any]:
    """Return one image's metrics. F and E are curves over 256 thresholds, to average over images.

    By convention, `saliency` is quantized to eight bits and min-max normalized.
    """
    values = np.rint(saliency * 255).astype(np.float64) / 255
    if values.max() > values.min():
        values = (values - values.min()) / (values.max() - values.min())
    levels = (values * 255).astype(np.uint8)
    pixel_count = ground_truth.size
    foreground_count = np.count_nonzero(ground_truth)
    true_positives, false_positives = (
        np.bincount(levels[part], minlength=256)[::-1].cumsum()
        for part in (ground_truth, ~ground_truth)
    )
    precision, recall = (
        true_positives / np.maximum(true_positives + false_positives, 1),
        true_positives / max(foreground_count, 1),
    )
    f_measure = (
        (1 + _BETA_SQUARED)
        * precision
        * recall
        / np.maximum(_BETA_SQUARED * precision + recall, _EPS)
    )
    return {
        "max_f": f_measure,
        "mae": np.abs(values - ground_truth).mean(),
        "s": _compute_s_measure(values, ground_truth),
        "max_e": _compute_e_measure(
            true_positives, false_positives, int(foreground_count), pixel_count
        ),
    }


def _compute_e_measure(
    true_positives: np.ndarray, false_positives: np.ndarray, foreground_count: int, pixel_count: int
) -> np.ndarray:
    """Compute the E-measure (Fan et al., 2018) from the four confusion matrix counts."""
    positives = true_positives + false_positives
    if foreground_count in (0, pixel_count):
        return (positives if foreground_count else pixel_count - positives) / (
            pixel_count - 1 + _EPS
        )
    total = np.zeros(len(true_positives))
    confusion_counts = (
        (1, 1, true_positives),
        (1, 0, false_positives),
        (0, 1, foreground_count - true_positives),
        (0, 0, pixel_count - foreground_count - false_positives),
    )
    for predicted, expected, count in confusion_counts:
        a, b = predicted - positives / pixel_count, expected - foreground_count / pixel_count
        total += count * (2 * a * b / (a * a + b * b + _EPS) + 1) ** 2 / 4
    return total / (pixel_count - 1 + _EPS)


def _compute_s_measure(values: np.ndarray, ground_truth: np.ndarray) -> float:
    """Compute the S-measure (Fan et al., 2017): the mean of an object and a region score."""
    foreground_fraction = ground_truth.mean()
    if foreground_fraction in (0, 1):
        return values.mean() if foreground_fraction else 1 - values.mean()
    object_score = 0.0
    for weight, part in (
        (foreground_fraction, values[ground_truth]),
        (1 - foreground_fraction, 1 - values[~ground_truth]),
    ):
        deviation = part.std(ddof=1) if len(part) > 1 else 0
        object_score += weight * 2 * part.mean() / (part.mean() ** 2 + 1 + deviation + _EPS)
    y, x = np.argwhere(ground_truth).mean(axis=0).round().astype(int) + 1
    quadrants = [
        (rows, columns) for rows in (np.s_[:y], np.s_[y:]) for columns in (np.s_[:x], np.s_[x:])
    ]
    region_score = sum(
        ground_truth[quadrant].size * _compute_ssim(values[quadrant], ground_truth[quadrant])
        for quadrant in quadrants
        if ground_truth[quadrant].size
    )
    return max((object_score + region_score / ground_truth.size) / 2, 0)


def _compute_ssim(values: np.ndarray, ground_truth: np.ndarray) -> float:
    a = values - values.mean()
    b = ground_truth - ground_truth.mean()
    degrees_of_freedom = values.size - 1 + _EPS
    numerator = 4 * values.mean() * ground_truth.mean() * (a * b).sum() / degrees_of_freedom
    denominator = (
        (values.mean() ** 2 + ground_truth.mean() ** 2) * (a * a + b * b).sum() / degrees_of_freedom
    )
    return numerator / (denominator + _EPS) if numerator else float(denominator == 0)
