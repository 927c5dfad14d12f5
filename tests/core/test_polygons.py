import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy import ndimage
from skimage.measure import points_in_poly

from maskrt import Instances, MaskrtError, Masks

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools


def fill_rings(rings, size):
    rles = coco_mask.frPyObjects([np.ravel(ring).tolist() for ring in rings], *size)
    return coco_mask.decode(coco_mask.merge(rles)).astype(bool)


def make_random_mask(seed):
    """From single pixels and checkerboards to smooth parts with nested holes."""
    rng = np.random.default_rng(seed)
    noise = rng.random(rng.integers(1, 100, 2))
    field = ndimage.gaussian_filter(noise, rng.choice([0, 0.7, 2, 5]))
    mask = field >= np.quantile(field, rng.uniform(0, 0.9))
    return np.pad(mask, rng.integers(0, 3, (2, 2)))


def test_default_tolerance_moves_no_pixel_centre_across_the_outline():
    for seed in range(40):
        mask = make_random_mask(seed)
        [[ring]] = Masks.from_dense(mask[None]).polygons(merge_parts=True)
        # The offset keeps the centres off the cuts and bridges.
        centres = np.argwhere(np.ones_like(mask))[:, ::-1] + [0.5001, 0.50003]
        np.testing.assert_array_equal(points_in_poly(centres, ring), mask.ravel(), f"seed {seed}")


@pytest.mark.parametrize("tolerance", [0, 0.25])  # pycocotools rounds to a fifth of a pixel
@pytest.mark.parametrize("merge_parts", [False, True])
def test_pycocotools_fills_the_rings_to_the_same_mask(tolerance, merge_parts):
    for seed in range(150):
        mask = make_random_mask(seed)
        [rings] = Masks.from_dense(mask[None]).polygons(tolerance, merge_parts)
        part_count = ndimage.label(mask, np.ones((3, 3)))[1]
        assert len(rings) == (1 if merge_parts else part_count), seed
        np.testing.assert_array_equal(fill_rings(rings, mask.shape), mask, err_msg=f"seed {seed}")


@pytest.mark.parametrize("tolerance", [1, 3, 1000])
def test_only_pixels_within_the_tolerance_change_and_every_part_remains(tolerance):
    for seed in range(60):
        mask = make_random_mask(seed)
        masks = Masks.from_dense(mask[None])
        [rings], [exact_rings] = masks.polygons(tolerance), masks.polygons()
        assert len(rings) == len(exact_rings) and min(map(len, rings)) >= 3
        assert sum(map(len, rings)) <= sum(map(len, exact_rings))
        padded = np.pad(mask, 1)
        distance = ndimage.distance_transform_edt(padded) + ndimage.distance_transform_edt(~padded)
        is_changed = fill_rings(rings, mask.shape) != mask
        assert (distance[1:-1, 1:-1][is_changed] <= tolerance + 1).all(), seed


def test_rectangle_has_its_four_corners_and_an_empty_mask_has_no_ring():
    dense = np.zeros((2, 64, 50), bool)
    dense[0, 32:, 10:] = True
    [ring], empty = Masks.from_dense(dense).polygons()
    assert ring.dtype == np.float32 and empty == []
    assert ring.tolist() == [[10, 32], [50, 32], [50, 64], [10, 64]]


def test_polygon_records_are_coco_segmentations():
    radius = np.hypot(*np.ogrid[-30:30, -30:40])
    mask = (radius < 8) | ((radius > 20) & (radius < 25))
    instances = Instances(
        mask.shape, [[0, 0, 1, 1]], [1], [0], ("a",), Masks.from_dense(mask[None])
    )
    [record] = json.loads(json.dumps(instances.records("polygon")))
    filled = fill_rings(record["mask"], mask.shape)
    assert len(record["mask"]) == 2 and (filled & mask).sum() / (filled | mask).sum() > 0.99
    with pytest.raises(MaskrtError, match="mask_format"):
        instances.records("png")
    with pytest.raises(MaskrtError, match="tolerance"):
        instances.masks.polygons(float("nan"))
