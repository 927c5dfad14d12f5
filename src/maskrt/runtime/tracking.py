"""Track IDs for one source's frames, from edgefirst-tracker's ByteTrack."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from maskrt.core.errors import require_extra
from maskrt.instances import Instances

with require_extra("track"):
    from edgefirst.tracker import ByteTrack

if TYPE_CHECKING:
    from maskrt.media.video.frames import DecodedFrame

MIN_IOU = 0.2  # between a box and a track's predicted box
KALMAN_GAIN_SCALE = 0.75  # the library's default of 0.25 loses objects at low frame rates
# A track gets its ID after this many consecutive frames, or one fewer at HIGH_SCORE. Detectors
# often give a second, weak box for a frame or two while an object enters or leaves the image.
MIN_HITS = 3
HIGH_SCORE = 0.5
TRACK_TIMEOUT = 1.0  # seconds without a matching box
# Frames that were never segmented count for at most this, so that a large `frame_stride` or a slow
# model does not end every track. A gap in the source itself, such as an outage, counts in full.
MAX_SKIPPED_SECONDS = TRACK_TIMEOUT / 2
MIN_STEP_SECONDS = 1 / 120  # some streams state their clock rate as their frame rate

_NO_DETECTIONS = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.uintp)


class Tracker:
    """Each class is tracked separately, so that an ID never passes to another kind of object."""

    def __init__(self, conf: float, first_id: int = 1) -> None:
        self._conf = np.float32(conf)
        self._id_counter = count(first_id)
        self._trackers: dict[int, ByteTrack] = {}  # by class ID, while the class has tracks
        self._ids: dict[str, int] = {}  # of confirmed tracks, by the library's UUID
        self._hit_counts: dict[str, int] = {}  # of unconfirmed tracks: consecutive frames matched
        self._previous_frame: tuple[int, float] | None = None  # its index and time
        self._first_size: tuple[int, int] | None = None
        self._clock = 0.0  # seconds, as the library sees them

    def assign_ids(self, detections: Instances, frame: DecodedFrame) -> Instances:
        """Return the detections above `conf`, with `track_ids`. Pass the frames in order."""
        self._advance_clock(frame)
        kept_count = int(np.count_nonzero(detections.scores > self._conf))
        uuids = self._match_tracks(detections)
        self._hit_counts = {
            uuid: self._hit_counts.get(uuid, 0) + 1
            for uuid in uuids
            if uuid and uuid not in self._ids
        }
        for uuid, score in zip(uuids[:kept_count], detections.scores.tolist(), strict=False):
            if self._hit_counts.get(uuid, 0) >= MIN_HITS - (score >= HIGH_SCORE):
                self._confirm_track(uuid)
        if kept_count < len(detections):
            detections = detections[:kept_count]
        track_ids = np.array([self._ids.get(uuid, -1) for uuid in uuids[:kept_count]], int)
        return replace(detections, track_ids=track_ids)

    def _advance_clock(self, frame: DecodedFrame) -> None:
        """The library predicts one step per call, so each missing frame is an empty update."""
        previous_index, previous_time = self._previous_frame or (frame.index, frame.time)
        self._previous_frame = frame.index, frame.time
        elapsed = frame.time - previous_time
        skipped = min((frame.index - previous_index) * frame.interval, elapsed)
        elapsed -= max(skipped - MAX_SKIPPED_SECONDS, 0)
        if elapsed > TRACK_TIMEOUT:
            self._trackers.clear()
        elif (step_count := round(elapsed / max(frame.interval, MIN_STEP_SECONDS))) > 1:
            for step in range(1, step_count):
                timestamp_ns = round(1e9 * (self._clock + elapsed * step / step_count))
                for tracker in self._trackers.values():
                    tracker.update(*_NO_DETECTIONS, timestamp_ns)
        self._clock += elapsed

    def _match_tracks(self, detections: Instances) -> list[str]:
        """Return the UUID of each detection's track, or "" for one without a track."""
        indices_by_class: dict[int, list[int]] = {class_id: [] for class_id in self._trackers}
        for index, class_id in enumerate(detections.class_ids.tolist()):
            if class_id not in indices_by_class and detections.scores[index] > self._conf:
                self._trackers[class_id] = self._create_class_tracker()
                indices_by_class[class_id] = []
            if class_id in indices_by_class:
                indices_by_class[class_id].append(index)
        boxes = detections.boxes
        self._first_size = self._first_size or detections.size
        if detections.size != self._first_size:  # a stream may switch its resolution
            y_scale, x_scale = np.divide(self._first_size, detections.size)
            boxes = boxes * np.array([x_scale, y_scale] * 2, np.float32)
        uuids = [""] * len(detections)
        for class_id, indices in indices_by_class.items():
            tracker = self._trackers[class_id]
            tracks = tracker.update(
                boxes.take(indices, axis=0),
                detections.scores.take(indices),
                np.zeros(len(indices), np.uintp),
                round(1e9 * self._clock),
            )
            for index, track in zip(indices, tracks, strict=True):
                uuids[index] = track.uuid if track else ""
            if not any(tracks) and not tracker.get_active_tracks():
                del self._trackers[class_id]
        return uuids

    def _create_class_tracker(self) -> ByteTrack:
        high_conf = float(np.nextafter(self._conf, np.float32(2)))  # the library compares with >=
        return ByteTrack(high_conf, MIN_IOU, KALMAN_GAIN_SCALE, round(1e9 * TRACK_TIMEOUT))

    def _confirm_track(self, uuid: str) -> None:
        track_id = self._ids[uuid] = next(self._id_counter)
        if track_id % 256 == 0:  # a live source never ends, so forget the tracks that have
            self._ids = {
                track.info.uuid: self._ids[track.info.uuid]
                for tracker in self._trackers.values()
                for track in tracker.get_active_tracks()
                if track.info.uuid in self._ids
            }
