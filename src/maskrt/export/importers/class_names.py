"""Reads class names: one per line, or from a YOLO data.yaml or a Hugging Face config.json."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_text
from maskrt.media.datasets.yolo_config import read_config

_UNUSED_COCO_IDS = 0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83


class _HubConfig(msgspec.Struct):
    id2label: dict[int, str]


def read_class_names(
    names: StrPath | Sequence[str] | None, class_count: int | None
) -> tuple[str, ...]:
    """Return the labels in the file `names`, or the class indices as strings if it is None.

    `names` may also be the labels. `class_count`, unless it is None, is their required number.
    """
    if names is None:
        return tuple(map(str, range(class_count or 0)))
    if isinstance(names, str | os.PathLike):
        source, labels = str(names), _read_labels(Path(names), class_count)
    else:
        source, labels = "the list of labels", list(names)
    if not labels or class_count not in (None, len(labels)):
        raise MaskrtError(
            f"{source} has {len(labels)} names, but the network has {class_count or 'some'} "
            "classes; pass the names file that it was trained with: one name per line, "
            "a data.yaml or a config.json"
        )
    return tuple(labels)


def read_sparse_class_names(names: StrPath | Sequence[str], class_count: int) -> dict[int, str]:
    """Return names by class ID for RF-DETR, whose last class is unused, or which has COCO's IDs."""
    labels = read_class_names(names, None)
    coco_ids = [index for index in range(91) if index not in _UNUSED_COCO_IDS]
    if (len(labels), class_count) == (len(coco_ids), 91):
        return dict(zip(coco_ids, labels, strict=True))
    return dict(
        enumerate(
            labels if len(labels) == class_count - 1 else read_class_names(names, class_count)
        )
    )


def _read_labels(path: Path, class_count: int | None) -> list[str]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return sort_by_class_id(path, read_config(path).names_by_id)
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            config = msgspec.json.decode(text, type=_HubConfig | list[str])
        except (msgspec.DecodeError, RecursionError) as error:
            raise MaskrtError(
                f"{path} is neither a config.json with `id2label` nor a list of names: {error}"
            ) from error
        return config if isinstance(config, list) else sort_by_class_id(path, config.id2label)
    names = [line.strip() for line in text.splitlines() if line.strip()]
    # A label may start with '#', so such lines are comments only if the count does not match.
    if len(names) != class_count:
        names = [name for name in names if not name.startswith("#")]
    # A trailing comment starts with " # ". Without the second space it is text ("bolt #4").
    return [name.expandtabs(1).partition(" # ")[0].strip() for name in names]


def sort_by_class_id(path: StrPath, names: Mapping[int, str]) -> list[str]:
    if missing_ids := set(range(len(names))) - names.keys():
        raise MaskrtError(
            f"{path} has no name for class {min(missing_ids)}; "
            f"expected the IDs 0 to {len(names) - 1}"
        )
    return [names[class_id] for class_id in range(len(names))]
