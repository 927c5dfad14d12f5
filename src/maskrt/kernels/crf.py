"""A fully connected CRF over two labels (Krähenbühl and Koltun, 2011)."""

import math

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.kernels.device import Array, get_device, require_image, require_shape

MIN_PROBABILITY = 1e-5  # probabilities are clipped to this distance from 0 and 1
_MAX_LATTICE_COORDINATE = 2000  # a lattice coordinate has 12 bits


def dense_crf(
    image: Array,
    probability: Array,
    iterations: int = 5,
    appearance_weight: float = 30,
    position_width: float = 61,
    colour_width: float = 13,
    smoothness_weight: float = 30,
    smoothness_width: float = 1,
) -> Array:
    """Refine an (H, W) foreground `probability` along the edges of an (H, W, 3) uint8 RGB image.

    Mean-field inference with Potts terms and symmetrically normalised kernels, as in pydensecrf.
    Widths are standard deviations; the defaults are the MDNN paper's. Returns float32.
    """
    device = get_device(probability)
    xp = device.xp
    loops = device.loops("crf")
    require_image(image)
    require_shape("probabilities", probability, *image.shape[:2])
    if not min(position_width, colour_width, smoothness_width) > 0 or smoothness_width > 100:
        raise MaskrtError(
            "the CRF's widths must be positive, and smoothness_width at most 100; got "
            f"position_width={position_width}, colour_width={colour_width} and "
            f"smoothness_width={smoothness_width}"
        )
    probability = device.upload(probability, np.float32).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    # With two labels one map is enough: spin = 2q − 1 = tanh(logit(q) / 2).
    unary = 0.5 * xp.log(probability / (1 - probability))
    spin = 2 * probability - 1
    if iterations == 0:
        return probability

    embedding = _make_embedding(image.shape[:2], position_width, colour_width)
    lattice = loops.Lattice(device.upload(image), device.upload_constant(embedding))
    radius = math.ceil(3 * smoothness_width)
    taps = device.upload_constant(
        np.exp(-0.5 * (np.arange(-radius, radius + 1) / smoothness_width) ** 2).astype(np.float32)
    )
    terms = []
    for weight, filter_values in (
        (appearance_weight, lattice.filter_values),
        (smoothness_weight, lambda x: loops.blur_separable(x, taps)),
    ):
        norm = 1 / xp.sqrt(filter_values(xp.ones_like(spin)))
        terms.append((filter_values, norm, norm * np.float32(weight / 2)))
    for _ in range(iterations):
        field = unary
        for filter_values, norm, gain in terms:
            message = filter_values(norm * spin)
            message *= gain
            field = xp.add(message, field, out=message)
        spin = xp.tanh(field, out=field)
    return 0.5 + 0.5 * spin


def _make_embedding(
    size: tuple[int, int], position_width: float, colour_width: float
) -> np.ndarray:
    """The (6, 5) map from (x, y, r, g, b) to the plane of the permutohedral lattice.

    Its columns are orthogonal and sum to zero; their length makes splatting, blurring and slicing
    add up to a unit Gaussian (Adams, Baek and Davis, 2010).
    """
    order = np.arange(1, 6)
    basis = np.triu(np.ones((6, 5))) - np.eye(6, 5, -1) * order
    widths = np.array([position_width] * 2 + [colour_width] * 3)
    embedding = basis / np.sqrt(order * (order + 1)) * 6 * math.sqrt(2 / 3) / widths
    if (np.abs(embedding) @ [size[1], size[0], 255, 255, 255]).max() > _MAX_LATTICE_COORDINATE:
        raise MaskrtError(
            f"the widths position_width={position_width} and colour_width={colour_width} are too "
            f"small for a {size[1]}x{size[0]} image; increase them, or scale the image down"
        )
    return embedding.astype(np.float32)
