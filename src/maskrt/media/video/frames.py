"""A decoded frame, with its index and timestamp."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from threading import Lock
from typing import Any

import numpy as np

from maskrt.core.nv12 import Nv12Frame
from maskrt.media.video.conversion import convert_nv12_to_rgb


class LazyImage:
    """An NV12 frame that is downloaded and converted to RGB on first access, from any thread."""

    def __init__(self, nv12: Nv12Frame) -> None:
        self.data: Nv12Frame | np.ndarray = nv12
        self._lock = Lock()

    def download(self) -> None:
        """Move the planes to the host, which releases their GPU memory."""
        with self._lock:
            if isinstance(self.data, Nv12Frame) and not isinstance(self.data.luma, np.ndarray):
                luma, chroma = self.data.luma.get(), self.data.chroma.get()
                self.data = replace(self.data, luma=luma, chroma=chroma)

    def to_rgb(self) -> np.ndarray:
        """Return the same array on every call, so that drawing on it persists."""
        self.download()
        with self._lock:
            if isinstance(self.data, Nv12Frame):
                self.data = convert_nv12_to_rgb(self.data)
            return self.data

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy as the RGB array, which needs no GPU to load."""
        return np.asarray, (self.to_rgb(),)


def get_rgb(image: np.ndarray | LazyImage) -> np.ndarray:
    return image.to_rgb() if isinstance(image, LazyImage) else image


@dataclass(frozen=True)
class DecodedFrame:
    image: np.ndarray | LazyImage
    index: int  # among all frames of its source
    time: float  # seconds, strictly increasing
    interval: float  # nominal seconds between the source's frames
    duration: float  # nominal seconds to the next frame that the stride selects, or to the end
    aspect: Fraction  # sample aspect ratio: a pixel's width over its height
    arrived: float | None  # Unix time; None unless the source is live
    remaining_count: int | None = None  # selected frames after this one, if the length is stated
    last: bool = False  # the final frame of a recording that had no error

    @property
    def live(self) -> bool:
        return self.arrived is not None

    @property
    def pixels(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB on the host: upright, contiguous and writable."""
        return get_rgb(self.image)

    @property
    def model_input(self) -> np.ndarray | Nv12Frame:
        """The frame in its current format, with no download or conversion."""
        return self.image.data if isinstance(self.image, LazyImage) else self.image
