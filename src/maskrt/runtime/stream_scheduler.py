"""Running one model over several videos at once.

Each source has a thread that decodes into its queue. Workers collect batches from the queues
round-robin, and the caller consumes the results. Every queue is bounded: when one is full, a
recording's decoder blocks, and a live source drops its oldest frame.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from numbers import Integral, Real
from threading import Condition, Event, Thread
from typing import TYPE_CHECKING, Any, NamedTuple

from maskrt.core.errors import MaskrtError
from maskrt.instances import Instances
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import Source
from maskrt.runtime.concurrency import count_concurrent_runs
from maskrt.runtime.model import Model

if TYPE_CHECKING:
    from maskrt.runtime.tracking import Tracker

MAX_OPEN_FILES = 4  # other files are opened as these end
MAX_FRAME_STRIDE = 1_000_000
MIN_TRACKED_SCORE = 0.1  # a box between this and `conf` can continue a track, but is not returned


@dataclass(frozen=True)
class StreamOptions:
    """The keywords of `maskrt.stream`."""

    reconnect_timeout: float | None = None
    frame_stride: int = 1
    track: bool = False

    def __post_init__(self) -> None:
        timeout = self.reconnect_timeout
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise MaskrtError(
                f"reconnect_timeout must be None or a number of seconds, got {timeout!r}"
            )
        stride = self.frame_stride
        if not (isinstance(stride, Integral) and 1 <= stride <= MAX_FRAME_STRIDE):
            raise MaskrtError(
                f"frame_stride must be an integer from 1 to {MAX_FRAME_STRIDE}, got {stride!r}"
            )
        if self.track not in (False, True):
            raise MaskrtError(f"track must be True or False, got {self.track!r}")
        if self.track:  # report a missing extra before any work
            import_module("maskrt.runtime.tracking")


class FrameResult(NamedTuple):
    source: Source
    frame: DecodedFrame
    instances: Instances
    dropped: int  # of this source, so far; frames that the stride skips do not count


class SourceEnd(NamedTuple):
    source: Source
    error: MaskrtError | None


@dataclass
class _Slot:
    frame: DecodedFrame
    instances: Instances | None = None  # None until inference finishes
    out_of_memory: bool = False


@dataclass(eq=False)
class _SourceQueue:
    source: Source
    tracker: Tracker | None
    decoded_frames: deque[DecodedFrame] = field(default_factory=deque)
    slots: deque[_Slot] = field(default_factory=deque)  # taken by workers, in order
    delivered_count: int = 0  # frames returned to the caller
    last_delivery: int = 0  # the sequence number of the latest one, for round-robin order
    end_event: SourceEnd | None = None
    stop_event: Event = field(default_factory=Event)  # ends its decoder thread

    def track_finished_frames(self) -> None:
        """Workers finish out of order, so stop at the first frame that has no result yet."""
        if self.tracker is None:
            return
        for slot in self.slots:
            if slot.instances is None:
                return
            if slot.instances.track_ids is None:
                slot.instances = self.tracker.assign_ids(slot.instances, slot.frame)


def schedule_streams(
    model: Model,
    sources: Iterable[Source],
    options: StreamOptions,
    last_track_ids: Mapping[str, int] | None = None,
) -> Generator[FrameResult | SourceEnd, None, None]:
    """Yield each source's results in order, then its `SourceEnd`. Closing stops the threads.

    `sources` is read as files end, so those that never end must come first. A source's
    track IDs start after `last_track_ids[source.name]`, or at 1.
    """
    scheduler = _StreamScheduler(model, options)
    pending_sources = iter(sources)
    try:
        while True:
            while scheduler.count_open_files() < MAX_OPEN_FILES and (
                source := next(pending_sources, None)
            ):
                scheduler.add_source(source, (last_track_ids or {}).get(source.name, 0))
            if (event := scheduler.wait_for_event()) is None:
                return
            yield event
    finally:
        scheduler.close()


class _StreamScheduler:
    def __init__(self, model: Model, options: StreamOptions) -> None:
        self._model = model
        self._options = options
        self._call_options = model.options
        if options.track:
            self._call_options = model.options._replace(box_conf=MIN_TRACKED_SCORE)
        self._batch_size = model.settings.batch_size
        self._condition = Condition()
        self._stop_event = Event()
        self._queues: list[_SourceQueue] = []
        self._delivery_counter = count(1)
        self._thread_error: BaseException | None = None
        self._readers: list[tuple[Source, Thread]] = []
        self._workers = [
            self._start_thread("infer", self._run_worker)
            for _ in range(count_concurrent_runs(model))
        ]

    def count_open_files(self) -> int:
        with self._condition:
            return sum(queue.source.path is not None for queue in self._queues)

    def add_source(self, source: Source, last_track_id: int) -> None:
        tracker = None
        if self._options.track:
            from maskrt.runtime.tracking import Tracker

            tracker = Tracker(self._call_options.conf, last_track_id + 1)
        queue = _SourceQueue(source, tracker)
        with self._condition:
            self._queues.append(queue)
        self._readers = [reader for reader in self._readers if reader[1].is_alive()]
        self._readers.append((source, self._start_thread("decode", self._decode_source, queue)))

    def wait_for_event(self) -> FrameResult | SourceEnd | None:
        """Return the next event from any queue, or None once all sources have ended."""
        with self._condition:
            while self._queues:
                if self._thread_error:
                    raise self._thread_error
                for queue in sorted(self._queues, key=lambda queue: queue.last_delivery):
                    if queue.slots and (instances := queue.slots[0].instances) is not None:
                        frame = queue.slots.popleft().frame
                        dropped = frame.index // self._options.frame_stride - queue.delivered_count
                        queue.delivered_count += 1
                        queue.last_delivery = next(self._delivery_counter)
                        self._condition.notify_all()
                        return FrameResult(queue.source, frame, instances, dropped)
                    if queue.slots and queue.slots[0].out_of_memory:
                        return self._abort_source(queue)
                    if queue.end_event and not (queue.slots or queue.decoded_frames):
                        self._queues.remove(queue)
                        return queue.end_event
                self._condition.wait(0.5)  # on Windows, Ctrl-C does not interrupt a wait
        return None

    def _abort_source(self, queue: _SourceQueue) -> SourceEnd:
        queue.stop_event.set()
        self._queues.remove(queue)
        self._condition.notify_all()
        frame = queue.slots[0].frame
        height, width, _ = frame.model_input.shape
        message = f"out of memory at {frame.time:.2f} s, on a {width}x{height} frame"
        return SourceEnd(
            queue.source, MaskrtError(f"cannot segment {queue.source.name}: {message}")
        )

    def close(self) -> None:
        with self._condition:
            self._stop_event.set()
            for queue in self._queues:
                queue.stop_event.set()
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()
        # A read from an unresponsive camera cannot be interrupted; its thread exits on timeout.
        deadline = time.monotonic() + 2
        for source, reader in self._readers:
            reader.join(None if source.path else max(deadline - time.monotonic(), 0))

    def _start_thread(self, name: str, target: Callable[..., None], *arguments: Any) -> Thread:
        def run_target() -> None:
            try:
                target(*arguments)
            except BaseException as error:  # for the caller to raise
                with self._condition:
                    self._thread_error = error
                    self._condition.notify_all()

        thread = Thread(target=run_target, name=f"maskrt-{name}", daemon=True)
        thread.start()
        return thread

    def _decode_source(self, queue: _SourceQueue) -> None:
        source_error = None
        frames = read_frames(
            queue.source,
            queue.stop_event,
            self._options.reconnect_timeout,
            self._model.device,
            int(self._options.frame_stride),
        )
        try:
            with closing(frames):
                for frame in frames:
                    with self._condition:
                        if frame.live:
                            queue.decoded_frames.clear()
                        queue.decoded_frames.append(frame)
                        self._condition.notify_all()
                        while (
                            len(queue.decoded_frames) > self._batch_size + 1
                            and not queue.stop_event.is_set()
                        ):
                            self._condition.wait()
        except MaskrtError as error:
            source_error = error
        with self._condition:
            queue.end_event = SourceEnd(queue.source, source_error)
            self._condition.notify_all()

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                while not (self._stop_event.is_set() or (batch := self._collect_batch())):
                    self._condition.wait()
                if self._stop_event.is_set():
                    return
                self._condition.notify_all()
            results = self._infer_batch([slot.frame for _, slot in batch])
            with self._condition:
                for (queue, slot), instances in zip(batch, results, strict=True):
                    slot.instances = instances
                    slot.out_of_memory = instances is None
                    queue.track_finished_frames()  # also those that the caller never sees
                    while slot.frame.live and queue.slots[0] is not slot:
                        queue.slots.popleft()  # drop a stale result
                self._condition.notify_all()

    def _infer_batch(self, frames: list[DecodedFrame]) -> list[Instances | None]:
        """The result is None for a frame that runs out of memory even at batch size 1."""
        try:
            images = [frame.model_input for frame in frames]
            return [*self._model.predict_batch(images, [self._call_options] * len(images))]
        except MemoryError:
            if len(frames) == 1:
                return [None]
        return [self._infer_batch([frame])[0] for frame in frames]

    def _collect_batch(self) -> list[tuple[_SourceQueue, _Slot]]:
        """Take up to `batch_size` frames from the queues, round-robin."""
        batch: list[tuple[_SourceQueue, _Slot]] = []
        while len(batch) < self._batch_size and (
            queue := next(filter(self._has_schedulable_frame, self._queues), None)
        ):
            queue.slots.append(_Slot(queue.decoded_frames.popleft()))
            batch.append((queue, queue.slots[-1]))
            self._queues.remove(queue)
            self._queues.append(queue)
        return batch

    def _has_schedulable_frame(self, queue: _SourceQueue) -> bool:
        if not queue.decoded_frames:
            return False
        if queue.decoded_frames[0].live:  # one frame in flight, to minimize latency
            return not queue.slots or queue.slots[-1].instances is not None
        return len(queue.slots) < (len(self._workers) + 2) * self._batch_size
