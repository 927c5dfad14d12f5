"""An image that was decoded at a fraction of its size, for a network's input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class ReducedImage:
    """Only the resize kernel reads `pixels`. Boxes and masks are computed for `shape`."""

    pixels: Any  # (h, w, 3) uint8 on either device, upright, spanning exactly the whole image
    shape: tuple[int, int, int]  # (H, W, 3) of the upright image at full size
    decode_full_size: Callable[[], np.ndarray]


def get_pixels(image: Any) -> Any:
    """The pixels of a ReducedImage, or else `image` itself."""
    return image.pixels if isinstance(image, ReducedImage) else image
