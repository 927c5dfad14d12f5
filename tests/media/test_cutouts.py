import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

from maskrt import Masks
from maskrt.media import matting_solver
from maskrt.media.cutouts import extract_cutouts
from maskrt.media.images import sample_photos


def paste_cutout(image, mask):
    [(left, top, pixels)] = extract_cutouts(image, Masks.from_dense(mask[None]))
    canvas = np.zeros((*mask.shape, 4), np.uint8)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def make_composite(side, edge_width, outline_error):
    """Return (image, foreground, alpha, mask). The mask's outline is off by `outline_error` px."""
    foreground, background = (
        np.array(Image.open(path).resize((side // 8,) * 2).resize((side, side))) * 0.5 + tint
        for path, tint in zip(sample_photos(), ([120, 40, 0], [0, 100, 120]), strict=False)
    )
    y, x = np.indices((side, side)) - side / 2
    angle = np.arctan2(y, x)
    depth = side * (0.35 + 0.05 * np.sin(5 * angle)) - np.hypot(x, y)
    alpha = (depth / edge_width + 0.5).clip(0, 1)
    image = background + alpha[..., None] * (foreground - background)
    image += np.random.default_rng(0).normal(0, 1, image.shape)
    mask = depth + outline_error * np.sin(7 * angle) > 0
    return image.clip(0, 255).round().astype(np.uint8), foreground, alpha, mask


@pytest.mark.parametrize(
    ("side", "edge_width", "outline_error"), [(200, 1.5, 0), (200, 3, 2), (901, 4, 0), (901, 2, 9)]
)
def test_alpha_halves_the_edge_error_and_leaves_no_fringe(side, edge_width, outline_error):
    image, foreground, alpha, mask = make_composite(side, edge_width, outline_error)
    cutout = paste_cutout(image, mask)
    opacity = cutout[..., 3] / 255
    assert np.abs(opacity - alpha).sum() < 0.5 * np.abs(mask - alpha).sum()
    weights = (opacity * (alpha < 1))[..., None]
    fringe = (weights * np.abs(cutout[..., :3] - foreground)).sum()
    assert fringe < 0.3 * (weights * np.abs(image - foreground)).sum()
    assert not cutout[opacity == 0].any()
    np.testing.assert_array_equal(cutout[opacity == 1, :3], image[opacity == 1])


def test_every_part_survives_and_distant_pixels_are_unchanged():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = rng.choice([1, 2, 3, 17, 60], 2)
        field = ndimage.gaussian_filter(rng.random(shape), rng.choice([0, 1, 6]))
        mask = field >= np.quantile(field, rng.choice([0, 0.5, 1]))
        image = rng.integers(0, rng.choice([1, 256]), (*shape, 3), np.uint8)
        alpha = paste_cutout(image, mask)[..., 3]
        parts, part_count = ndimage.label(mask, np.ones((3, 3)))
        assert min(ndimage.maximum(alpha, parts, range(1, part_count + 1))) == 255
        assert not alpha[~ndimage.maximum_filter(mask, 9)].any()
        assert (alpha[ndimage.minimum_filter(mask, 9)] == 255).all()


def test_empty_mask_gives_one_transparent_pixel():
    masks = Masks.from_dense(np.zeros((1, 5, 5), bool))
    [cutout] = extract_cutouts(np.full((5, 5, 3), 9, np.uint8), masks)
    assert cutout.pixels.tolist() == [[[0, 0, 0, 0]]]


@pytest.mark.parametrize("shape", [(3, 3), (4, 9), (8, 3), (9, 11)], ids=str)
def test_solver_matches_a_dense_solution_of_the_matting_laplacian(shape):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
    alpha, band = rng.integers(0, 256, shape, np.uint8), rng.random(shape) < 0.2
    band[0, 0] = band[-1, -1] = True
    laplacian = np.zeros((alpha.size, alpha.size))
    indices = np.arange(alpha.size).reshape(shape)
    for window in sliding_window_view(indices, (3, 3)).reshape(-1, 9):
        colors = pixels.reshape(-1, 3)[window] - pixels.reshape(-1, 3)[window].mean(axis=0)
        scatter = colors.T @ colors + 9 * matting_solver._NOISE_VARIANCE * np.eye(3)
        fit = 1 / 9 + colors @ np.linalg.solve(scatter, colors.T)
        laplacian[np.ix_(window, window)] += np.eye(9) - fit
    rows = laplacian[band.ravel()]
    matrix = rows[:, band.ravel()] + matting_solver._PRIOR_WEIGHT * np.eye(len(rows))
    expected = alpha.astype(float)
    expected[band] -= np.linalg.solve(matrix, rows @ alpha.ravel())
    matting_solver.solve_alpha(pixels, alpha, band, iteration_count=50, contrast=1)
    np.testing.assert_allclose(alpha, expected.clip(0, 255), atol=1)
