import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

from maskrt.core.geometry import box_iou
from maskrt.kernels.device import CPU
from maskrt.kernels.votes import group_by_votes, score_labels
from support.votes import make_perfect_votes, paint_labels


def run_grouping(device, region, votes, counts, count=None):
    arrays = map(device.upload, (region, votes, counts))
    return device.download(group_by_votes(*arrays, count))


def make_scene(seed):
    """Overlapping boxes with noisy votes, specks, and components whose votes name no object."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(30, 70, 2)
    corners = rng.uniform(0, 0.7, (rng.integers(1, 9), 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.08, 0.3, corners.shape)])
    labels = paint_labels(height, width, boxes)
    votes = make_perfect_votes(labels) + rng.normal(0, rng.choice([0.3, 3]), (4, height, width))
    votes[:, labels == 1] += rng.choice([0, 40]) * rng.normal(size=(4, (labels == 1).sum()))
    labels[height // 2] = -1
    return labels, (labels >= 0) | (rng.random(labels.shape) < 0.01), votes.astype(np.float32)


def test_votes_find_more_than_four_objects_and_merge_a_split_object(device):
    row = np.array([[0.05 + 0.12 * n, 0.2, 0.17 + 0.12 * n, 0.8] for n in range(7)])
    labels = paint_labels(100, 200, row)
    votes = make_perfect_votes(labels) + np.random.default_rng(0).normal(0, 0.5, (4, 100, 200))
    labels[47:53] = -1
    actual = run_grouping(device, labels >= 0, votes, np.eye(5)[4])
    assert actual.max() == 6 and adjusted_rand_score(labels.ravel(), actual.ravel()) > 0.999


@settings(max_examples=12)
@given(seed=st.integers(0, 999), count=st.sampled_from([None, None, 1, 3]))
def test_gpu_grouping_matches_cpu(gpu, seed, count):
    _, region, votes = make_scene(seed)
    counts = np.random.default_rng(seed).dirichlet(np.ones(5))
    expected = run_grouping(CPU, region, votes, counts, count)
    np.testing.assert_array_equal(run_grouping(gpu, region, votes, counts, count), expected)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_degenerate_votes_give_valid_labels(device, value):
    region = make_scene(0)[1]
    votes = np.full((4, *region.shape), value, np.float32)
    with np.errstate(all="ignore"):
        labels = run_grouping(device, region, votes, np.eye(5)[1], 1)
    assert labels.max() == 0 and (labels[~region] == -1).all()


@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_scores_are_mean_saliency_times_the_root_of_the_votes_agreement(device, seed):
    labels, _, votes = make_scene(seed)
    saliency = np.random.default_rng(seed).random(labels.shape)
    arrays = list(map(device.upload, (labels, saliency, votes)))
    plain = device.download(score_labels(*arrays[:2], None))
    weighted = device.download(score_labels(*arrays))
    for label, extent in enumerate(ndimage.find_objects(labels + 1)):
        if extent is None:
            assert plain[label] == weighted[label] == 0
            continue
        y, x = extent
        box = 100 * np.divide([[x.start, y.start, x.stop, y.stop]], labels.shape[::-1] * 2)
        agreement = box_iou(box, votes[:, labels == label].T).mean()
        assert plain[label] == pytest.approx(ndimage.mean(saliency, labels, label), abs=1e-5)
        assert weighted[label] == pytest.approx(plain[label] * agreement**0.5, abs=1e-4)
    assert not plain[labels.max() + 1 :].any()
