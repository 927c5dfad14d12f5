"""A model's result for one image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from PIL import Image

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.labels import ClassSelection, Labels, resolve_class_ids
from maskrt.core.masks import Masks, resolve_indices

if TYPE_CHECKING:
    from maskrt.media.images import ImageLike

MaskFormat = Literal["rle", "polygon"]
MASK_FORMATS: tuple[MaskFormat, ...] = get_args(MaskFormat)

_SALIENCY_BAND_ROWS = 128


@dataclass(frozen=True, eq=False)
class Instances:
    """Objects in one image by descending score. Immutable; indexing returns new `Instances`."""

    size: tuple[int, int]  # (height, width) of the upright source image
    boxes: np.ndarray  # (N, 4) float32, xyxy
    scores: np.ndarray  # (N,) float32
    class_ids: np.ndarray  # (N,) int32, into `names`
    names: tuple[str, ...]  # all of the model's class names
    masks: Masks | None = None  # None from a bundle with no mask head
    small_saliency: np.ndarray | None = None  # at the network's working size; MDNN only
    track_ids: np.ndarray | None = None  # (N,) int64, -1 if unconfirmed; None without tracking

    def __post_init__(self) -> None:
        count = len(self.scores)
        for name, dtype, shape in (
            ("boxes", np.float32, (count, 4)),
            ("scores", np.float32, (count,)),
            ("class_ids", np.int32, (count,)),
            *([] if self.track_ids is None else [("track_ids", np.int64, (count,))]),
        ):
            array = np.array(getattr(self, name), dtype)
            if array.shape != shape:
                raise MaskrtError(f"expected {name} of shape {shape}, got {array.shape}")
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        class_ids = self.class_ids.tolist()  # faster than NumPy on a few values
        if count and not 0 <= min(class_ids) <= max(class_ids) < len(self.names):
            raise MaskrtError(f"class_ids must index the {len(self.names)} names")
        if self.masks is not None and (len(self.masks), self.masks.size) != (count, self.size):
            raise MaskrtError(f"expected {count} masks of size {self.size}, got {self.masks}")

    @cached_property
    def saliency(self) -> np.ndarray | None:
        """(H, W) float32 in 0..1. Upsampled on first access, which is slow for a large image."""
        if self.small_saliency is None:
            return None
        source = Image.fromarray(self.small_saliency)
        height, width = self.size
        output = np.empty(self.size, np.float32)
        row_step = source.height / height
        for top in range(0, height, _SALIENCY_BAND_ROWS):  # in one call Pillow makes two copies
            band = output[top : top + _SALIENCY_BAND_ROWS]
            box = 0, top * row_step, source.width, min((top + len(band)) * row_step, source.height)
            band[:] = np.asarray(source.resize((width, len(band)), Image.Resampling.BILINEAR, box))
        output.flags.writeable = False
        return output

    @property
    def labels(self) -> Labels:
        """The class names as a list. `labels == "person"` gives a boolean array for indexing."""
        return Labels(self.names[class_id] for class_id in self.class_ids.tolist())

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Instances]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Instances:
        indices = resolve_indices(index, len(self))
        return replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            class_ids=self.class_ids[indices],
            masks=None if self.masks is None else self.masks[indices],
            track_ids=None if self.track_ids is None else self.track_ids[indices],
        )

    def filter(
        self,
        classes: ClassSelection | None = None,
        min_score: float | None = None,
        min_area: float | None = None,
    ) -> Instances:
        """The instances of `classes` (names or IDs) with at least `min_score` and `min_area`.

        The area is the mask's pixel count, or the box's area if there are no masks.
        """
        for name, value, maximum in ("min_score", min_score, 1), ("min_area", min_area, np.inf):
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= maximum):
                raise MaskrtError(f"expected {name} from 0 to {maximum}, got {value!r}")
        is_selected = self.scores >= np.float32(min_score or 0)
        if classes is not None:
            is_selected &= np.isin(self.class_ids, resolve_class_ids(classes, self.names))
        if min_area:
            box_areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1)
            is_selected &= (box_areas if self.masks is None else self.masks.areas()) >= min_area
        return self[is_selected]

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).items())
        return f"Instances({counts or 'none'} on {self.size[1]}x{self.size[0]})"

    def records(self, mask_format: MaskFormat = "rle") -> list[dict[str, Any]]:
        """Return one dict per instance, in the format of results.jsonl."""
        masks = self._encode_masks(mask_format)
        columns = self.labels, self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist()
        records: list[dict[str, Any]] = [
            {
                "label": label,
                "class_id": class_id,
                "score": round(score, 6),
                "box": [round(coordinate, 3) for coordinate in box],
                "mask": mask,
            }
            for label, class_id, score, box, mask in zip(*columns, masks, strict=True)
        ]
        if self.track_ids is not None:
            for record, track_id in zip(records, self.track_ids.tolist(), strict=True):
                record["track_id"] = None if track_id < 0 else track_id
        return records

    def _encode_masks(self, mask_format: MaskFormat) -> list[Any]:
        if mask_format not in MASK_FORMATS:
            raise MaskrtError(f"expected mask_format 'rle' or 'polygon', got {mask_format!r}")
        if self.masks is None:
            return [None] * len(self)
        if mask_format == "rle":
            return self.masks.rle()
        return [[ring.ravel().tolist() for ring in rings] for rings in self.masks.polygons()]

    def plot(self, image: ImageLike) -> np.ndarray:
        """A copy of `image` with the instances drawn on it, as an (H, W, 3) RGB array."""
        from maskrt.media.visualization import draw_on_copy

        return draw_on_copy(image, self)

    def to_supervision(self) -> Any:
        """A `supervision.Detections` with its own arrays, dense masks and `class_name`."""
        with require_extra("supervision"):
            import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=None if self.masks is None else self.masks.dense(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.labels, str)},
        )
