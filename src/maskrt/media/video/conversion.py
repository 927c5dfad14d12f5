"""Colour conversion and orientation of decoded frames."""

from __future__ import annotations

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange, VideoReformatter

from maskrt.core.nv12 import ColorMatrix, Nv12Frame

# Matrix coefficients as ITU-T H.273 numbers them, which is also FFmpeg's AVColorSpace.
_BT709 = 1
_UNSPECIFIED = 2
_BT470BG = 5
_SMPTE170M = 6
_BT2020 = 9
_COLORSPACES: dict[ColorMatrix, int] = {"bt601": _SMPTE170M, "bt709": _BT709, "bt2020": _BT2020}
_MATRICES: dict[int, ColorMatrix] = {code: name for name, code in _COLORSPACES.items()}
_MATRICES[_BT470BG] = "bt601"

# (a, b, c, d), which maps (x, y) to (a x + c y, b x + d y).
Orientation = tuple[int, int, int, int]
UPRIGHT: Orientation = (1, 0, 0, 1)


def get_color_matrix(frame: av.VideoFrame) -> ColorMatrix | None:
    """The frame's YUV matrix, or None if it is tagged with one that `Nv12Frame` cannot name."""
    if frame.colorspace != _UNSPECIFIED:
        return _MATRICES.get(frame.colorspace)
    short_side, long_side = sorted((frame.width, frame.height))
    return "bt709" if long_side >= 1280 or short_side > 576 else "bt601"


def get_orientation(frame: av.VideoFrame) -> Orientation:
    """The frame's display matrix, rounded to a multiple of 90 degrees and a reflection."""
    # frame.side_data would make a reference cycle, and keep the frame's memory until the next GC.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return 0, -1 if b < 0 else 1, -1 if c < 0 else 1, 0
    return -1 if a < 0 else 1, 0, 0, -1 if d < 0 else 1


def convert_to_rgb(
    frame: av.VideoFrame, reformatter: VideoReformatter, orientation: Orientation = UPRIGHT
) -> np.ndarray:
    """Return a contiguous (H, W, 3) uint8 array that shares no memory with `frame`."""
    if frame.colorspace == _UNSPECIFIED and get_color_matrix(frame) == "bt709":
        frame.colorspace = _BT709  # libswscale assumes BT.601 at every size
    rgb = reformatter.reformat(frame, format="rgb24", threads=1)
    pixels = rgb.to_ndarray()
    a, b, c, d = orientation
    if b:
        pixels = pixels.swapaxes(0, 1)
    pixels = pixels[:: b or d, :: a or c]
    return pixels.copy() if rgb is frame else np.ascontiguousarray(pixels)


def convert_nv12_to_rgb(nv12: Nv12Frame) -> np.ndarray:
    """Convert host planes to the exact pixels that CPU decoding gives."""
    height, width, _ = nv12.shape
    # libswscale interpolates NV12 chroma differently from the planar chroma of a CPU decoder.
    frame = av.VideoFrame(width, height, "yuv420p")
    components = (nv12.luma, nv12.chroma[..., 0], nv12.chroma[..., 1])
    for plane, samples in zip(frame.planes, components, strict=True):
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(-1, plane.line_size)
        rows[:, : plane.width] = samples
    frame.colorspace = _COLORSPACES[nv12.matrix]
    frame.color_range = ColorRange.JPEG if nv12.full_range else ColorRange.MPEG
    return convert_to_rgb(frame, VideoReformatter())
