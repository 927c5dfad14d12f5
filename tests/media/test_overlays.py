import dataclasses

import numpy as np
from scipy import ndimage

from maskrt import Instances, Masks

SIZE = (80, 160)
GREY = np.full((*SIZE, 3), 128, np.uint8)


def make_touching_instances(class_ids, names=("a", "b"), track_ids=None):
    """Two rectangles that meet at x = 80. The boxes and tags are out of the way."""
    dense = np.zeros((2, *SIZE), bool)
    dense[0, 40:70, 40:80] = dense[1, 40:70, 80:120] = True
    boxes = [[0, 0, 4, 4], [10, 0, 14, 4]]
    masks = Masks.from_dense(dense)
    return Instances(SIZE, boxes, [0.9, 0.8], class_ids, names, masks, track_ids=track_ids)


def get_colors(instances):
    return instances.plot(GREY)[55, [60, 100]].tolist()


def test_colour_follows_the_track_or_else_the_class_and_never_the_rank():
    same_class, two_classes = make_touching_instances([1, 1]), make_touching_instances([0, 1])
    tracked = dataclasses.replace(same_class, track_ids=[5, 6])
    single_class = make_touching_instances([0, 0], ("object",))
    assert get_colors(same_class) == [get_colors(two_classes)[1]] * 2
    for instances in (two_classes, tracked, single_class):
        left, right = get_colors(instances)
        assert np.abs(np.subtract(left, right)).max() > 30
        assert get_colors(instances[::-1]) == [left, right]
    assert get_colors(tracked[1])[1] == get_colors(tracked)[1]


def test_dark_line_separates_touching_masks_of_one_class():
    row = make_touching_instances([0, 0]).plot(GREY)[55].max(axis=1)
    assert row[77:83].min() < 0.7 * row[60] and row[77:83].max() == 255


def test_outline_is_anti_aliased():
    y, x = np.indices(SIZE)
    mask = y > 40 + x / 4.7
    instances = Instances(SIZE, [[0, 0, 4, 4]], [1], [0], ("a",), Masks.from_dense(mask[None]))
    green = instances.plot(np.zeros_like(GREY))[30:75, 20:120, 1] / 255
    # A staircase would move by a whole pixel in one column, and not at all in the next.
    assert np.abs(np.diff(green.sum(axis=0))).max() < 0.2


def test_drawing_covers_each_mask_and_stays_near_it():
    rng = np.random.default_rng(0)
    for _ in range(30):
        field = ndimage.gaussian_filter(rng.random(SIZE), rng.choice([0, 2, 8]))
        mask = field > np.quantile(field, rng.uniform(0.2, 0.999))
        boxed = Instances(SIZE, [[0, 0, 4, 4]], [1], [0], ("a",))
        masked = dataclasses.replace(boxed, masks=Masks.from_dense(mask[None]))
        is_free = (boxed.plot(GREY) == GREY).all(axis=2)
        is_drawn = (masked.plot(GREY) != GREY).any(axis=2)
        assert is_drawn[mask].all()
        assert not is_drawn[is_free & ~ndimage.maximum_filter(mask, 5)].any()
