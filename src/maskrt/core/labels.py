"""Class names: the lookup of a user's names and IDs, and the list that `Instances` returns."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, cast

from maskrt.core.errors import MaskrtError

ClassSelection = str | int | Iterable[str | int]

# Normalised names from Pascal VOC and Darknet's coco.names, and COCO's own for the same classes.
_COCO_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}
_MAX_LISTED_NAMES = 12


class Labels(list[str]):
    """A list of class names. Comparing it with one string gives a boolean array."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            import numpy as np  # the command line imports this module before `--help`

            return np.array([label == other for label in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


def normalize_class_name(name: str) -> str:
    """A key that ignores case, spaces, `_`, `-`, the Unicode form and COCO's older spellings."""
    key = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _COCO_SYNONYMS.get(key, key)


def resolve_class_ids(classes: ClassSelection, names: Sequence[str]) -> tuple[int, ...]:
    """The sorted, unique indices into `names` that `classes` selects.

    A string is matched as an exact name, then as a decimal ID, then as a normalised name.
    """
    items: Any = classes.tolist() if hasattr(classes, "tolist") else classes  # an array or tensor
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        items = [items]
    return tuple(sorted({index for item in items for index in _resolve_class(item, names)}))


def _resolve_class(item: Any, names: Sequence[str]) -> list[int]:
    if isinstance(item, str):
        if matches := [index for index, name in enumerate(names) if name in (item, item.strip())]:
            return matches
        if not re.fullmatch(r"[+-]?\d{1,18}", item.strip()):
            key, keys = normalize_class_name(item), [normalize_class_name(name) for name in names]
            if matches := [index for index, other in enumerate(keys) if other == key]:
                return matches
            raise MaskrtError(f"unknown class {item[:100]!r}; {_suggest_names(key, keys, names)}")
        item = int(item)
    if isinstance(item, bool) or not isinstance(item, Real) or item % 1 != 0:
        raise MaskrtError(f"expected class names or integer IDs in `classes`, got {item!r:.100}")
    class_id = int(cast(float, item))
    if not 0 <= class_id < len(names):
        raise MaskrtError(
            f"class ID {class_id} is out of range; the model's IDs are 0 to {len(names) - 1}"
        )
    return [class_id]


def _suggest_names(key: str, keys: list[str], names: Sequence[str]) -> str:
    if "," in key:
        return "pass several classes as a list, with one name in each item"
    nearest = difflib.get_close_matches(key[:100], keys, cutoff=0.5)
    nearest = [other for other in keys if len(key) > 2 and key in other][:3] or nearest
    if nearest:
        return f"did you mean {' or '.join(repr(names[keys.index(other)]) for other in nearest)}?"
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    unlisted_count = len(names) - _MAX_LISTED_NAMES
    return f"the model's classes are {listed}" + (
        f" and {unlisted_count} more" if unlisted_count > 0 else ""
    )
