"""A video frame in the layout that hardware decoders produce."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

ColorMatrix = Literal["bt601", "bt709", "bt2020"]


@dataclass(frozen=True)
class Nv12Frame:
    """8-bit YUV 4:2:0 in two planes, both CuPy or both NumPy arrays, with any row stride."""

    luma: Any  # (H, W) uint8
    chroma: Any  # (ceil(H / 2), ceil(W / 2), 2) uint8, U then V
    matrix: ColorMatrix
    full_range: bool  # False: luma spans 16-235 and chroma 16-240

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape (H, W, 3) of the RGB image that this frame encodes."""
        height, width = self.luma.shape
        return height, width, 3
