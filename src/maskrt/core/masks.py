"""Binary masks of one image, stored as one bit for each pixel of each mask's window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from maskrt.core import packed
from maskrt.core.errors import MaskrtError
from maskrt.core.polygons import merge_rings, trace_rings


def compute_word_offsets(windows: np.ndarray) -> np.ndarray:
    """The offset of each window in the concatenated words, followed by the total word count."""
    bands = (windows[:, 3] - windows[:, 1] + (packed.BAND_ROWS - 1)) // packed.BAND_ROWS
    offsets = np.zeros(len(windows) + 1, np.int64)
    np.cumsum(bands.astype(np.int64) * (windows[:, 2] - windows[:, 0]), out=offsets[1:])
    return offsets


def resolve_indices(index: Any, count: int) -> np.ndarray:
    """The indices that an integer, slice, list or boolean array selects from `count` items."""
    return np.atleast_1d(np.arange(count)[index])


@dataclass(frozen=True, eq=False)
class Masks:
    """`size` is the image's (height, width); mask i is empty outside the xyxy `windows[i]`."""

    size: tuple[int, int]
    windows: np.ndarray
    words: np.ndarray

    def __post_init__(self) -> None:
        self.windows.flags.writeable = self.words.flags.writeable = False
        # The compiled loops do no bounds checks.
        if packed.count_words(self.windows, *self.size) != len(self.words):
            raise MaskrtError(
                "`windows` do not match `size` or the length of `words`; use Masks.from_dense"
            )

    @classmethod
    def from_dense(cls, masks: np.ndarray) -> Masks:
        """Pack an (N, H, W) boolean array."""
        masks = np.asarray(masks, bool)
        if masks.ndim != 3 or 0 in masks.shape[1:]:
            raise MaskrtError(f"expected masks of shape (N, H, W), got {masks.shape}")
        windows = np.tile(np.array([0, 0, 1, 1], np.int32), (len(masks), 1))
        for mask, window in zip(masks, windows, strict=True):
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if len(rows):
                window[:] = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
        crops = [mask[w[1] : w[3], w[0] : w[2]] for mask, w in zip(masks, windows, strict=True)]
        return cls.from_crops(masks.shape[1:], windows, crops)

    @classmethod
    def from_crops(
        cls, size: Sequence[int], windows: np.ndarray, crops: Sequence[np.ndarray]
    ) -> Masks:
        """Pack one boolean array for each window, of that window's size."""
        windows = np.array(windows, np.int32).reshape(-1, 4)
        offsets = compute_word_offsets(windows)
        words = np.zeros(offsets[-1], np.uint32)
        for crop, (left, top, right, bottom), start in zip(
            crops, windows, offsets[:-1], strict=True
        ):
            if crop.shape != (bottom - top, right - left):
                raise MaskrtError(
                    f"expected a crop of shape ({bottom - top}, {right - left}), got {crop.shape}"
                )
            packed.pack_mask(np.ascontiguousarray(crop, bool), words[start:])
        return cls((int(size[0]), int(size[1])), windows, words)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: Any) -> Masks:
        indices = resolve_indices(index, len(self))
        offsets = compute_word_offsets(self.windows)
        chunks = [self.words[offsets[i] : offsets[i + 1]] for i in indices]
        return Masks(self.size, self.windows[indices], np.concatenate([self.words[:0], *chunks]))

    def __repr__(self) -> str:
        return f"Masks({len(self)} on {self.size[1]}x{self.size[0]})"

    def _iterate_packed(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each mask's window and words."""
        offsets = compute_word_offsets(self.windows).tolist()
        for index, window in enumerate(self.windows):
            yield window, self.words[offsets[index] : offsets[index + 1]]

    def crops(self) -> Iterator[np.ndarray]:
        """Each mask as a boolean array of its window's size."""
        for (left, top, right, bottom), words in self._iterate_packed():
            crop = np.empty((bottom - top, right - left), bool)
            packed.unpack_mask(words, crop.view(np.uint8), 0, 0, crop.shape[1], crop.shape[0])
            yield crop

    def dense(self) -> np.ndarray:
        """An (N, H, W) boolean array."""
        output = np.zeros((len(self), *self.size), bool)
        for plane, (window, words) in zip(
            output.view(np.uint8), self._iterate_packed(), strict=True
        ):
            packed.unpack_mask(words, plane, *window.tolist())
        return output

    def label_map(self) -> np.ndarray:
        """(H, W), with n on mask n − 1 and 0 elsewhere. On overlap the lower index is used."""
        output = np.zeros(self.size, np.min_scalar_type(len(self)))
        for label, (window, words) in enumerate(self._iterate_packed(), 1):
            packed.write_label(words, output, window, output.dtype.type(label))
        return output

    def boxes(self) -> np.ndarray:
        """The bounding xyxy box of each mask, as (N, 4) float32; zeros for an empty mask."""
        output = np.zeros((len(self), 4), np.float32)
        for box, ((left, top, right, _), words) in zip(output, self._iterate_packed(), strict=True):
            bands = words.reshape(-1, right - left)
            columns = np.flatnonzero(bands.any(axis=0))
            bits = np.bitwise_or.reduce(bands, axis=1).astype("<u4").view(np.uint8)
            rows = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
            if len(rows):
                box[:] = (
                    left + columns[0],
                    top + rows[0],
                    left + columns[-1] + 1,
                    top + rows[-1] + 1,
                )
        return output

    def areas(self) -> np.ndarray:
        """Each mask's number of pixels."""
        return np.array([np.count_nonzero(crop) for crop in self.crops()], np.int64)

    def rle(self) -> list[dict[str, Any]]:
        """COCO's compressed RLE for each mask, ready for JSON and for pycocotools."""
        return [
            {
                "size": list(self.size),
                "counts": packed.encode_rle(words, window, *self.size).tobytes().decode("ascii"),
            }
            for window, words in self._iterate_packed()
        ]

    def polygons(self, tolerance: float = 0.5, merge_parts: bool = False) -> list[list[np.ndarray]]:
        """For each mask, one (N, 2) float32 ring of x, y for each connected part, as in COCO.

        Pixel (0, 0) spans 0 to 1. A ring includes its holes, through zero-width cuts. Sides stay
        within `tolerance` pixels of the outline; up to 0.5, no pixel centre changes sides.
        `merge_parts` joins the rings of a mask into one, as YOLO's format requires.
        """
        if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < np.inf):
            raise MaskrtError(f"expected a tolerance of 0 or more pixels, got {tolerance!r}")
        polygons = (
            trace_rings(words, window, float(tolerance)) for window, words in self._iterate_packed()
        )
        return list(map(merge_rings, polygons) if merge_parts else polygons)
