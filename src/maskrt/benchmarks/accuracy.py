"""Reads and validates an evaluation set in any supported annotation format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from maskrt.benchmarks import saliency
from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_bytes
from maskrt.core.labels import ClassSelection, resolve_class_ids
from maskrt.core.manifest import DEFAULT_CONF, Manifest
from maskrt.core.progress import show_progress
from maskrt.core.threads import map_in_order
from maskrt.media.datasets.label_maps import ImageMaskPair, find_pairs
from maskrt.media.datasets.loader import is_mask_directory, read_document
from maskrt.runtime.model import Model

_COCO_CONF = 0.005  # AP needs the whole precision-recall curve


class EvaluationSet(NamedTuple):
    paths: Sequence[Path]
    encoded_annotations: Iterable[bytes]  # hashed to identify the set
    evaluate: Callable[[Model], dict[str, Any]]


def get_default_conf(annotations: Path | None, bundle_conf: float = DEFAULT_CONF) -> float:
    return bundle_conf if annotations is None or is_mask_directory(annotations) else _COCO_CONF


def read_ground_truth(
    manifest: Manifest,
    images: Path,
    annotations: Path,
    mapping: Mapping[str, str] | None,
    classes: ClassSelection | None = None,
) -> EvaluationSet:
    """Read `annotations`, and raise if a model with `manifest` cannot be scored on them.

    With `classes`, the annotations of other classes are excluded.
    """
    if is_mask_directory(annotations):
        if not manifest.gives_masks:
            raise MaskrtError(
                f"{annotations} is a directory of masks, but this bundle predicts only boxes"
            )
        pairs = find_pairs(images, annotations)
        checks = map_in_order(ImageMaskPair.read_mask, pairs)
        for _ in show_progress(checks, "Checking masks", "images", len(pairs)):
            pass
        return EvaluationSet(
            [pair.image for pair in pairs],
            (read_bytes(pair.mask) for pair in pairs),
            lambda model: saliency.evaluate_saliency(model, pairs, ImageMaskPair.read),
        )
    if manifest.pipeline == "mdnn":
        raise MaskrtError(
            "a salient object model is evaluated on a directory of masks, "
            f"and {annotations} is not one; for COCO, pass a detector with -m"
        )
    from maskrt.benchmarks import coco

    document = read_document(images, annotations, manifest.labels, "val")
    if document.read_errors:
        raise MaskrtError(f"{document.read_errors[0]}; skipping an image would change the metrics")
    dataset = document.to_dataset(manifest.labels, mapping)
    if classes is not None:
        dataset = dataset.select_classes(resolve_class_ids(classes, manifest.labels))
    dataset.check_images()
    return EvaluationSet(
        [dataset.get_image_path(image_info) for image_info in dataset.image_infos],
        (
            msgspec.json.encode(dataset.annotations[image_info.id])
            for image_info in dataset.image_infos
        ),
        partial(
            coco.evaluate_coco,
            dataset=dataset,
            ground_truth=coco.make_ground_truth(dataset, manifest.gives_masks),
        ),
    )


def get_primary_ap(metrics: Mapping[str, Any]) -> tuple[str | None, float | None]:
    """Return the kind and value of the AP that AP_E uses, or (None, None) for binary masks."""
    for group, metric, kind in (
        ("mask", "ap", "mask AP"),
        ("box", "ap", "box AP"),
        ("instances", "ap_r50", "AP^r at 0.5"),
    ):
        if metrics.get(group):
            return kind, metrics[group][metric]
    return None, None
