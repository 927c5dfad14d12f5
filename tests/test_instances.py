import dataclasses
import json
import pickle

import msgspec
import numpy as np
import pytest
from PIL import Image

from maskrt import Instances, MaskrtError, Masks


@pytest.fixture
def instances():
    dense = np.zeros((2, 60, 80), bool)
    dense[0, 30:50, 10:30] = dense[1, 30:55, 50:70] = True
    boxes = [[10, 30, 30, 50], [50, 30, 70, 55]]
    return Instances((60, 80), boxes, [0.9, 0.4], [1, 0], ("cat", "犬"), Masks.from_dense(dense))


def test_indexing_applies_to_every_field(instances):
    low_scoring = instances[instances.scores < 0.5]
    assert (len(low_scoring), low_scoring.labels, low_scoring.boxes.tolist()) == (
        1,
        ["cat"],
        [[50, 30, 70, 55]],
    )
    assert low_scoring.masks.areas().tolist() == [500]
    assert [instance.labels for instance in instances] == [["犬"], ["cat"]]
    assert instances[instances.scores > 1].boxes.shape == (0, 4)


def test_is_frozen_and_owns_its_memory(instances):
    with pytest.raises(dataclasses.FrozenInstanceError):
        instances.scores = None
    with pytest.raises(ValueError, match="read-only"):
        instances.boxes[0] = 0
    boxes = np.ones((2, 4), np.float32)
    assert not np.shares_memory(dataclasses.replace(instances, boxes=boxes).boxes, boxes)


@pytest.mark.parametrize(
    "change", [{"boxes": [[0, 0, 1, 1]]}, {"class_ids": [0, 2]}, {"size": (80, 60)}]
)
def test_inconsistent_fields_are_rejected(instances, change):
    with pytest.raises(MaskrtError):
        dataclasses.replace(instances, **change)


def test_instances_round_trip_through_pickle(instances):
    assert pickle.loads(pickle.dumps(instances)).records() == instances.records()


def test_plot_tints_the_masks_on_a_copy(instances):
    image = np.zeros((60, 80, 3), np.uint8)
    drawn = instances.plot(image).any(axis=2)
    assert drawn[instances.masks.dense().any(axis=0)].all()
    assert not drawn[30:, 32:49].any() and not image.any()
    with pytest.raises(MaskrtError, match="80x60"):
        instances.plot(image[1:])


def test_to_supervision_gives_detections_that_its_tools_accept(instances):
    sv = pytest.importorskip("supervision")
    detections = instances.to_supervision()
    assert detections.xyxy.tolist() == [[10, 30, 30, 50], [50, 30, 70, 55]]
    assert detections.area.tolist() == [400, 500]
    low_scoring = detections[detections.confidence < 0.5]
    assert (low_scoring.class_id.tolist(), low_scoring["class_name"].tolist()) == ([0], ["cat"])
    drawn = sv.MaskAnnotator().annotate(np.zeros((60, 80, 3), np.uint8), detections)
    np.testing.assert_array_equal(drawn.any(axis=2), instances.masks.dense().any(axis=0))
    detections.xyxy += 1  # as its tools do, in place
    assert instances.boxes[0, 0] == 10
    assert len(sv.Detections.merge([instances[:0].to_supervision(), detections])) == 2
    assert dataclasses.replace(instances, masks=None).to_supervision().mask is None


@pytest.mark.parametrize("size", [(1, 1), (20, 30), (129, 50), (1000, 777)])
def test_banded_saliency_upsampling_matches_one_pillow_resize(size):
    small = np.random.default_rng(0).random((34, 34), np.float32)
    instances = Instances(size, np.zeros((0, 4)), [], [], ("object",), small_saliency=small)
    expected = Image.fromarray(small).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(instances.saliency, np.asarray(expected), atol=1e-4)


def test_labels_compare_with_a_string_and_remain_a_list(instances):
    labels = instances.labels
    assert instances[labels == "cat"].labels == ["cat"] and instances[labels != "cat"].labels == [
        "犬"
    ]
    assert len(instances[labels == "dog"]) == len(instances[:0][instances[:0].labels == "cat"]) == 0
    assert (labels == ["犬", "cat"]) is True and (labels != ["cat"]) is True
    assert (
        json.loads(json.dumps(labels)) == msgspec.json.decode(msgspec.json.encode(labels)) == labels
    )
    assert "cat" in labels and labels.count("cat") == 1 and labels and not instances[:0].labels


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["犬", "cat"]),
        ({"classes": "Cat"}, ["cat"]),
        ({"classes": [1]}, ["犬"]),
        ({"classes": []}, []),
        ({"min_score": 0.9}, ["犬"]),
        ({"min_area": 500}, ["cat"]),
        ({"min_score": 0.5, "min_area": 401}, []),
    ],
)
def test_filter_keeps_instances_that_meet_every_condition(instances, options, expected):
    assert instances.filter(**options).labels == expected
    assert dataclasses.replace(instances, masks=None).filter(**options).labels == expected


@pytest.mark.parametrize("options", [{"min_score": 50}, {"min_area": "4"}, {"min_score": np.nan}])
def test_filter_rejects_invalid_thresholds(instances, options):
    with pytest.raises(MaskrtError, match=next(iter(options))):
        instances.filter(**options)


def test_track_ids_carry_through_indexing_and_records(instances):
    assert instances.track_ids is None and "track_id" not in instances.records()[0]
    tracked = dataclasses.replace(instances, track_ids=[7, -1])
    assert tracked[::-1].track_ids.tolist() == [-1, 7]
    assert [record["track_id"] for record in tracked.records()] == [7, None]
    with pytest.raises(MaskrtError, match="track_ids"):
        dataclasses.replace(instances, track_ids=[7])
    pytest.importorskip("supervision")
    assert tracked.to_supervision().tracker_id.tolist() == [7, -1]
