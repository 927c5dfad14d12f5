"""How a network expects its input image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from maskrt.export.graph.layers import MEAN, STD

Size = tuple[int, int]  # the input's (height, width)


@dataclass(frozen=True)
class InputFormat:
    """The input is `(rgb - mean) / std`, with `rgb` in 0..1. `bgr` then reverses its channels."""

    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (1, 1, 1)
    bgr: bool = False
    letterbox: bool = False
    pad_value: int = 128
    anchor: Literal["centre", "top_left"] = "centre"
    rounding: Literal["down", "nearest"] = "down"

    def __str__(self) -> str:
        return "{} {} --mean {:g} {:g} {:g} --std {:g} {:g} {:g}".format(
            "--letterbox" if self.letterbox else "--stretch",
            "--bgr" if self.bgr else "--rgb",
            *self.mean,
            *self.std,
        )


UNIT_RANGE = InputFormat()
IMAGENET = InputFormat(MEAN, STD)
ULTRALYTICS = InputFormat(letterbox=True, pad_value=114, rounding="nearest")
YOLOX = InputFormat(std=(1 / 255,) * 3, bgr=True, letterbox=True, pad_value=114, anchor="top_left")
