"""Masks from shape coefficients."""

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_pixel_windows
from maskrt.core.masks import Masks, compute_word_offsets
from maskrt.kernels.device import CPU, Array, get_device, require_shape


def decode_masks(
    coefficients: Array, dictionary: Array, boxes: Array, size: tuple[int, int]
) -> Masks:
    """Resize each u·D bilinearly to its box; the mask is where it is positive.

    `coefficients` is (N, n), `dictionary` (n, h, w), `boxes` (N, 4) xyxy, and `size` the image's
    (height, width). Only the pixels inside each box are computed.
    """
    require_shape("a dictionary", dictionary, "n", "h", "w")
    require_shape("coefficients", coefficients, "N", len(dictionary))
    if dictionary.size == 0:
        raise MaskrtError("the dictionary is empty")
    return paste_masks(combine_atoms(coefficients, dictionary).transpose(0, 2, 1), boxes, size)


def combine_atoms(coefficients: Array, dictionary: Array) -> Array:
    """u·D for each row of `coefficients`, column by column: (N, w, h)."""
    device = get_device(coefficients)
    atom_count, rows, columns = dictionary.shape
    atoms = device.upload(dictionary.transpose(0, 2, 1), np.float32).reshape(atom_count, -1)
    shapes = device.xp.empty((len(coefficients), rows * columns), np.float32)
    if len(shapes):
        device.loops("shapes").combine_atoms(device.upload(coefficients, np.float32), atoms, shapes)
    return shapes.reshape(-1, columns, rows)


def to_column_major(dictionary: Array) -> Array:
    """The same atoms in column-major layout, which `decode_masks` uses without a copy."""
    return get_device(dictionary).upload(dictionary.transpose(0, 2, 1)).transpose(0, 2, 1)


def paste_masks(
    shapes: Array, boxes: Array, size: tuple[int, int], windows: np.ndarray | None = None
) -> Masks:
    """Resize (N, h, w) `shapes` bilinearly to their boxes; masks are where they are positive.

    Pass integer `windows` inside the boxes where the rest is known to be empty.
    """
    device = get_device(shapes)
    boxes = CPU.upload(boxes, np.float32)
    require_shape("boxes", boxes, len(shapes), 4)
    if not np.isfinite(boxes).all():
        raise MaskrtError("`boxes` must be finite, but contain NaN or infinity")
    windows = compute_pixel_windows(boxes if windows is None else windows, size)
    offsets = compute_word_offsets(windows)
    words = device.xp.zeros(int(offsets[-1]), np.uint32)
    if len(boxes):
        device.loops("shapes").paste_shapes(
            device.upload(shapes.transpose(0, 2, 1), np.float32),
            device.upload(compute_sampling(boxes, windows, shapes.shape[1:])),
            device.upload(windows),
            device.upload(offsets),
            words,
        )
    return Masks((size[0], size[1]), windows, device.download(words))


def compute_sampling(boxes: np.ndarray, windows: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """For each window, its first pixel's x and y on the shape's grid, then the steps in x and y."""
    corner = boxes[:, :2].astype(np.float64)
    step = np.array(grid[::-1]) / np.maximum(boxes[:, 2:] - corner, 1e-3)
    first = (windows[:, :2] + 0.5 - corner) * step - 0.5
    return np.concatenate([first, step], axis=1).astype(np.float32)
