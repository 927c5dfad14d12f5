import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as coco

from maskrt import MaskrtError, Masks


@given(
    seed=st.integers(0, 999),
    height=st.sampled_from([1, 2, 31, 32, 33, 64, 100]),
    width=st.integers(1, 40),
    density=st.sampled_from([0, 0.02, 0.5, 0.98, 1]),
)
@example(seed=0, height=3000, width=2000, density=1)
def test_masks_round_trip_and_rle_matches_pycocotools(seed, height, width, density):
    rng = np.random.default_rng(seed)
    dense = rng.random((4, height, width)) < density
    dense[1, : height // 2] = dense[2, :, width // 2 :] = dense[3, height // 2 :] = False
    masks = Masks.from_dense(dense)
    np.testing.assert_array_equal(masks.dense(), dense)
    np.testing.assert_array_equal(masks.areas(), dense.sum((1, 2)))
    np.testing.assert_array_equal(masks.label_map(), np.where(dense.any(0), dense.argmax(0) + 1, 0))
    corners = coco.toBbox(masks.rle())
    np.testing.assert_array_equal(
        masks.boxes(), np.hstack([corners[:, :2], corners[:, :2] + corners[:, 2:]])
    )
    expected = coco.encode(np.asfortranarray(dense.transpose(1, 2, 0), np.uint8))
    assert masks.rle() == [{"size": r["size"], "counts": r["counts"].decode()} for r in expected]


@pytest.mark.parametrize("count", [0, 255, 256, 1000])
def test_label_map_dtype_fits_every_label(count):
    dense = np.tri(count, 40 * 25, dtype=bool).reshape(count, 40, 25)  # each adds one pixel
    labels = Masks.from_dense(dense).label_map().ravel().tolist()
    assert labels == [*range(1, count + 1), *[0] * (1000 - count)]


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, None), [2, 0, 2], [], np.array([True, False, True])]
)
def test_indexing_matches_numpy(index):
    dense = np.random.default_rng(0).random((3, 40, 9)) < 0.05
    np.testing.assert_array_equal(
        Masks.from_dense(dense)[index].dense(), dense[index].reshape(-1, 40, 9)
    )


def test_window_outside_the_image_is_rejected():
    with pytest.raises(MaskrtError):
        Masks((4, 4), np.array([[0, 0, 5, 4]], np.int32), np.zeros(5, np.uint32))
