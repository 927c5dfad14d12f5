"""Results as the tensors of the Open Inference Protocol, for the server and for Triton."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from maskrt.instances import Instances, MaskFormat

INPUT_NAME = "image"
# The first five concatenate the instances of all images. The last two have one row per image.
OUTPUTS = {
    "boxes": ("FP32", [-1, 4]),
    "scores": ("FP32", [-1]),
    "class_ids": ("INT32", [-1]),
    "labels": ("BYTES", [-1]),
    "masks": ("BYTES", [-1]),
    "counts": ("INT32", [-1]),
    "sizes": ("INT32", [-1, 2]),
}
DTYPES = {"FP32": "<f4", "INT32": "<i4"}


def get_output_names(has_masks: bool) -> list[str]:
    return [name for name in OUTPUTS if has_masks or name != "masks"]


def flatten_instances(
    instances: Instances, mask_format: MaskFormat = "rle"
) -> dict[str, list[Any]]:
    """Return one image's values for each output tensor, flattened."""
    records = [] if instances.masks is None else instances.records(mask_format)
    return {
        "boxes": instances.boxes.ravel().tolist(),
        "scores": instances.scores.tolist(),
        "class_ids": instances.class_ids.tolist(),
        "labels": instances.labels,
        "masks": [msgspec.json.encode(record["mask"]).decode() for record in records],
        "counts": [len(instances)],
        "sizes": list(instances.size),
    }
