"""The TUD sequences of MOTChallenge, whose ground truth `motmetrics` ships, as noisy detections.

Run `python -m support.mot` in tests/ to print their IDF1.
"""

from fractions import Fraction
from importlib.resources import files
from typing import NamedTuple

import motmetrics
import numpy as np
from edgefirst.tracker import ByteTrack
from pycocotools import mask as coco_mask

import maskrt
from maskrt.media.video.frames import DecodedFrame
from maskrt.runtime.tracking import KALMAN_GAIN_SCALE, MIN_IOU, Tracker

SEQUENCES = ("TUD-Campus", "TUD-Stadtmitte")
FRAME_RATE = 25
CONF = 0.25


class MotFrame(NamedTuple):
    index: int
    true_ids: np.ndarray
    true_boxes: np.ndarray  # xywh
    boxes: np.ndarray  # xyxy, by descending score
    scores: np.ndarray


def make_noisy_detections(sequence, keep_fraction=1, seed=0):
    """Each side moves by 4% of the box's size. 10% of boxes are dropped, and 10% score low.

    A random `keep_fraction` of the frames is kept, as from a live source.
    """
    rows = np.loadtxt(files("motmetrics") / "data" / sequence / "gt.txt", delimiter=",")
    rng = np.random.default_rng(seed)
    frames = []
    for number in np.unique(rows[:, 0]):
        if rng.random() >= keep_fraction:
            continue
        truth = rows[rows[:, 0] == number]
        corners, sizes = np.split(truth[rng.random(len(truth)) > 0.1, 2:6], 2, axis=1)
        boxes = np.hstack([corners, corners + sizes]) + rng.normal(0, 0.04 * np.tile(sizes, 2))
        is_low = rng.random(len(boxes)) < 0.1
        scores = rng.uniform(np.where(is_low, 0.11, 0.3), np.where(is_low, 0.24, 0.95))
        order = np.argsort(-scores)
        detections = boxes[order].astype(np.float32), scores[order].astype(np.float32)
        frames.append(MotFrame(int(number), truth[:, 1].astype(int), truth[:, 2:6], *detections))
    return frames


def track_boxes(tracker, index, boxes, scores=0.9, class_ids=0, seconds=None, size=(480, 640)):
    """Return the IDs for frame `index` of a source with FRAME_RATE."""
    boxes = np.reshape(boxes, (-1, 4))
    scores, class_ids = (np.broadcast_to(values, len(boxes)) for values in (scores, class_ids))
    seconds = index / FRAME_RATE if seconds is None else seconds
    frame = DecodedFrame(None, index, seconds, 1 / FRAME_RATE, 1 / FRAME_RATE, Fraction(1), None)
    detections = maskrt.Instances(size, boxes, scores, class_ids, ("a", "b"))
    return tracker.assign_ids(detections, frame).track_ids.tolist()


def track_with_maskrt(frames):
    tracker = Tracker(CONF)
    return [track_boxes(tracker, frame.index, frame.boxes, frame.scores) for frame in frames]


def track_with_library(frames):
    """Call the library for every frame of the source. It has no unconfirmed tracks."""
    tracker = ByteTrack(CONF, MIN_IOU, KALMAN_GAIN_SCALE, lifespan_ns=10**9)
    frames_by_index = {frame.index: frame for frame in frames}
    ids_by_frame, ids_by_uuid = [], {}
    for index in range(frames[-1].index + 1):
        frame = frames_by_index.get(index)
        boxes = frame.boxes if frame else np.empty((0, 4), np.float32)
        scores = frame.scores if frame else np.empty(0, np.float32)
        labels = np.zeros(len(scores), np.uintp)
        tracks = tracker.update(boxes, scores, labels, index * 10**9 // FRAME_RATE)
        if frame:
            uuids = [track.uuid for track in tracks[: (scores > CONF).sum()]]
            ids_by_frame.append([ids_by_uuid.setdefault(uuid, len(ids_by_uuid)) for uuid in uuids])
    return ids_by_frame


def compare_idf1(frames):
    """Return the IDF1 of maskrt, of the library on the boxes that maskrt confirms, and on all."""
    ids, library_ids = track_with_maskrt(frames), track_with_library(frames)
    confirmed_ids = [
        np.where(np.less(ours, 0), -1, theirs)
        for ours, theirs in zip(ids, library_ids, strict=True)
    ]
    return [compute_idf1(frames, values) for values in (ids, confirmed_ids, library_ids)]


def compute_idf1(frames, ids_by_frame):
    """Each frame's IDs belong to its first boxes. A box with ID -1 is not reported."""
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for frame, ids in zip(frames, ids_by_frame, strict=True):
        indices = np.flatnonzero(np.array(ids) >= 0)
        boxes = frame.boxes[indices].astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        # motmetrics' own IoU calls a function that NumPy 2 has removed.
        ious = np.array(coco_mask.iou(frame.true_boxes, boxes, [0] * len(boxes)))
        distances = np.where(ious >= 0.5, 1 - ious, np.nan)
        accumulator.update(frame.true_ids, np.array(ids, int)[indices], distances)
    return motmetrics.metrics.create().compute(accumulator, metrics=["idf1"])["idf1"].item()


if __name__ == "__main__":
    print("IDF1 of maskrt, of the library on the same boxes, and with unconfirmed boxes too")
    for name in SEQUENCES:
        for fraction in 1, 0.5:
            runs = [make_noisy_detections(name, fraction, seed) for seed in range(5)]
            means = np.mean([*map(compare_idf1, runs)], axis=0)
            print(f"{name}, {fraction:.0%} of frames:", *(f"{mean:.3f}" for mean in means))
