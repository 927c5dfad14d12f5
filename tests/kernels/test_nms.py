import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.kernels import Kept, nms


def run_nms(device, boxes, scores, conf=0.25, iou=0.5, limit=10):
    arrays = (device.upload(array, np.float32) for array in (boxes, scores))
    return Kept(*map(device.download, nms(*arrays, conf, iou, limit)))


def run_opencv_nms(boxes, scores, conf, iou, limit):
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    pairs = [
        (class_id, int(index))
        for class_id, row in enumerate(scores)
        for index in cv2.dnn.NMSBoxes(xywh, row.tolist(), conf, iou)
    ]
    return sorted(pairs, key=lambda pair: -scores[pair])[:limit]


@given(
    seed=st.integers(0, 999),
    candidate_count=st.integers(1, 400),
    class_count=st.integers(1, 4),
    conf=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    iou=st.sampled_from([0.1, 0.5, 1.0]),
    limit=st.sampled_from([1, 7, 100]),
)
def test_nms_matches_opencv(device, seed, candidate_count, class_count, conf, iou, limit):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-10, 60, (2, candidate_count, 2))
    boxes = np.dstack([corners, corners + rng.uniform(5, 40, corners.shape)]).astype(np.float32)
    scores = rng.random((2, class_count, candidate_count), np.float32)
    kept = run_nms(device, boxes, scores, conf, iou, limit)
    for image, count in enumerate(kept.counts):
        class_ids = kept.class_ids[image, :count]
        indices = kept.indices[image, :count]
        expected = run_opencv_nms(boxes[image], scores[image], conf, iou, limit)
        assert list(zip(class_ids, indices, strict=True)) == expected
        np.testing.assert_array_equal(kept.boxes[image, :count], boxes[image, indices])
        np.testing.assert_array_equal(kept.scores[image, :count], scores[image, class_ids, indices])
        assert not kept.scores[image, count:].any() and not kept.boxes[image, count:].any()


def test_ties_go_to_the_lower_class_then_the_lower_index(device):
    boxes = [[[0, 0, 9, 9], [0, 0, 9, 9], [20, 0, 29, 9]]]
    kept = run_nms(device, boxes, np.full((1, 2, 3), 0.5), limit=4)
    assert (kept.class_ids.tolist(), kept.indices.tolist()) == ([[0, 0, 1, 1]], [[0, 2, 0, 2]])


def test_nan_scores_are_ignored_and_empty_boxes_are_kept(device):
    kept = run_nms(device, [[[0, 0, 9, 9], [3, 3, 3, 3], [3, 3, 3, 3]]], [[[np.nan, 0.8, 0.7]]])
    assert kept.indices[0, : kept.counts[0]].tolist() == [1, 2]


def test_transposed_scores_are_rejected():
    with pytest.raises(MaskrtError, match=r"\(1, 2, 4\)"):
        nms(np.zeros((1, 5, 4)), np.zeros((1, 5, 2)), 0.1, 0.5, 10)
