"""Track IDs, against the tracker library used directly and against known trajectories."""

import random
import sys
import time

import numpy as np
import pytest

import maskrt
from maskrt.runtime import stream_scheduler
from maskrt.runtime.model import Model
from maskrt.runtime.tracking import Tracker
from support.clips import write_clip
from support.mot import (
    CONF,
    SEQUENCES,
    compare_idf1,
    make_noisy_detections,
    track_boxes,
)
from support.networks import (
    make_grid_detector,
    make_grid_image,
    make_voting_image,
    make_voting_mdnn,
)


def make_box(left):
    return [left, 100, left + 40, 180]


@pytest.mark.parametrize("sequence", SEQUENCES)
@pytest.mark.parametrize("keep_fraction", [1, 0.5])
def test_idf1_equals_the_library_used_directly(sequence, keep_fraction):
    frames = make_noisy_detections(sequence, keep_fraction)
    idf1, library_idf1, idf1_with_unconfirmed = compare_idf1(frames)
    assert idf1 == library_idf1 > max(idf1_with_unconfirmed - 0.04, 0.65)


def test_low_score_boxes_continue_a_track_but_start_none_and_are_not_returned():
    tracker = Tracker(CONF)
    scores = [0.2] * 3 + [0.9] * 2 + [0.2] * 60 + [CONF, 0.9]
    ids = [track_boxes(tracker, n, make_box(3 * n), score) for n, score in enumerate(scores)]
    assert ids == [[]] * 3 + [[-1], [1]] + [[]] * 61 + [[1]]


def test_a_weak_box_needs_three_consecutive_frames_for_an_id():
    tracker = Tracker(CONF)
    boxes = [make_box(0)] * 2 + [[]] + [make_box(0)] * 3
    ids = [track_boxes(tracker, index, box, 0.4) for index, box in enumerate(boxes)]
    assert ids == [[-1], [-1], [], [-1], [-1], [1]]


def test_motion_is_predicted_across_dropped_frames():
    """After 10 dropped frames the first object is where the second one was."""
    tracker = Tracker(CONF)
    for index in [*range(20), 30, 31, 40]:
        ids = track_boxes(tracker, index, [make_box(6 * index), make_box(6 * index + 66)])
        assert ids == ([1, 2] if index else [-1, -1])


def test_tracks_survive_any_stride_but_not_an_outage():
    tracker = Tracker(CONF)
    ids = [track_boxes(tracker, index, make_box(0)) for index in range(0, 1000, 250)]
    ids += [track_boxes(tracker, 751 + n, make_box(0), seconds=40 + n / 25) for n in range(2)]
    assert ids == [[-1], [1], [1], [1], [-1], [2]]


@pytest.mark.parametrize(("missing_count", "expected_id"), [(20, 1), (30, 2)])
def test_a_track_ends_after_one_second_without_a_box(missing_count, expected_id):
    tracker = Tracker(CONF)
    for index, boxes in enumerate([make_box(0)] * 3 + [[]] * missing_count + [make_box(0)] * 2):
        ids = track_boxes(tracker, index, boxes)
    assert ids == [expected_id]


def test_an_id_never_passes_to_another_class():
    tracker = Tracker(CONF, first_id=7)
    ids = [track_boxes(tracker, n, make_box(0), 0.9, n // 2 % 2) for n in range(5)]
    assert ids == [[-1], [7], [-1], [8], [7]]


def test_tracks_follow_a_change_of_resolution():
    tracker = Tracker(CONF)
    for index, scale in enumerate([1, 1, 3, 3, 1]):
        box = np.array(make_box(300)) * [scale, 1, scale, 1]
        ids = track_boxes(tracker, index, box, size=(480, 640 * scale))
        assert ids == [1 if index else -1]


def test_state_is_bounded_on_an_endless_source():
    tracker = Tracker(CONF)
    for index in range(1200):
        ids = track_boxes(tracker, index, [make_box(0), make_box(100 + index // 2 % 50 * 100)])
    assert ids == [1, 601] and len(tracker._ids) < 300


def test_each_source_is_tracked_in_order_and_only_ids_are_added(
    red_box_bundle, tmp_path, monkeypatch
):
    model = maskrt.load(red_box_bundle, batch_size=2, threads=1)
    paths = [write_clip(tmp_path / f"{n}.mp4", 20, (96 * n, 128 * n)) for n in (1, 2)]
    untracked = {(f.source, f.index): f.instances for f in maskrt.stream(model, paths)}
    predict = Model.predict_batch
    delays = random.Random(0)
    monkeypatch.setattr(stream_scheduler, "count_concurrent_runs", lambda _: 4)
    monkeypatch.setattr(
        Model, "predict_batch", lambda *a: time.sleep(delays.random() / 50) or predict(*a)
    )
    for frame in maskrt.stream(model, paths, track=True):
        expected = untracked.pop((frame.source, frame.index))
        track_id = {"track_id": 1 if frame.index else None}
        assert expected.track_ids is None
        assert frame.instances.records() == [record | track_id for record in expected.records()]
    assert not untracked


def test_stream_keeps_an_id_while_the_score_is_below_conf(tmp_path):
    image = make_grid_image(100)
    image[12:, :, 0] = image[:, 16:, 0] = 0  # one object, whose score is its red level

    def make_image(index, *size):
        return (image * [0.2 if 2 <= index < 32 else 1, 0, 0]).astype(np.uint8)

    path = write_clip(tmp_path / "a.mp4", 33, image.shape[:2], make_image=make_image)
    frames = maskrt.stream(Model(make_grid_detector(), "cpu"), path, track=True)
    assert [f.instances.track_ids.tolist() for f in frames] == [[-1], [1], *[[]] * 30, [1]]


def test_mdnn_objects_are_tracked(tmp_path):
    model = Model(make_voting_mdnn(), "cpu")
    path = write_clip(tmp_path / "a.mp4", 2, (96, 144), make_image=lambda *_: make_voting_image(3))
    _, frame = maskrt.stream(model, path, track=True)
    assert frame.instances.track_ids.tolist() == [1, 2, 3]
    assert frame.instances.masks.rle() == model(frame.image).masks.rle()


def test_missing_library_error_names_the_extra(red_box_bundle, monkeypatch):
    monkeypatch.delitem(sys.modules, "maskrt.runtime.tracking")
    monkeypatch.setitem(sys.modules, "edgefirst.tracker", None)
    with pytest.raises(maskrt.MaskrtError, match=r"\[track\]"):
        maskrt.stream(maskrt.load(red_box_bundle), "a.mp4", track=True)
