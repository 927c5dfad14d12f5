"""`maskrt.stream`: videos, cameras and streams as an iterator of frames."""

from __future__ import annotations

import logging
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.instances import Instances
from maskrt.media.video.frames import LazyImage, get_rgb
from maskrt.media.video.sources import Source, SourceLike, parse_sources
from maskrt.runtime.concurrency import configure_for_throughput
from maskrt.runtime.model import Model
from maskrt.runtime.stream_scheduler import FrameResult, StreamOptions, schedule_streams

log = logging.getLogger(__name__)

MAX_GPU_FRAMES = 8  # older frames that the caller still references move to host memory


@dataclass(frozen=True, eq=False)
class Frame:
    source: str  # an absolute path, camera:N, or a URL without its credentials
    index: int  # from 0; dropped and skipped frames leave gaps
    time: float  # seconds from the start
    _image: np.ndarray | LazyImage = field(repr=False)
    instances: Instances
    dropped: int  # of this source, so far; always 0 for a file
    arrived: float | None  # Unix time, if the source is live

    @property
    def image(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB, upright and writable. A GPU frame is converted on first access."""
        return get_rgb(self._image)

    def plot(self) -> np.ndarray:
        """Return a copy of the image with the instances drawn on it."""
        return self.instances.plot(self.image)


class Stream:
    """An iterator of frames. Leaving a `for` loop or a `with` block over it ends its threads."""

    def __init__(self, frames: Generator[Frame, None, None]) -> None:
        self._frames = frames
        self._finalizer = weakref.finalize(self, _close_generator, frames)  # on collection or exit

    def __next__(self) -> Frame:
        return next(self._frames)

    def __iter__(self) -> Iterator[Frame]:
        # Only the loop references this generator, so any exit from the loop closes it.
        with self:
            yield from self._frames

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._frames.close()
        self._finalizer.detach()


def stream(
    model: Model,
    sources: SourceLike | Sequence[SourceLike],
    *,
    reconnect_timeout: float | None = None,
    frame_stride: int = 1,
    track: bool = False,
) -> Stream:
    """Segment a video file, a URL or a camera's number, or a list of them at once.

    If a source fails, the others continue, and its error is raised once they have ended.
    A disconnected live source is retried for up to `reconnect_timeout` seconds. With None, the
    first connection must succeed and later ones are retried indefinitely.

    Only frames whose index is a multiple of `frame_stride` are segmented. With `track`, instances
    have `track_ids`, which each source numbers from 1.
    """
    if not isinstance(model, Model):
        raise MaskrtError(
            f"expected a model from maskrt.load as the first argument, got {type(model).__name__}"
        )
    options = StreamOptions(reconnect_timeout, frame_stride, track)
    parsed_sources = parse_sources(sources if isinstance(sources, list | tuple) else [sources])  # type: ignore[list-item]
    if not parsed_sources:
        raise MaskrtError("expected at least one source, got an empty list")
    if all(source.path for source in parsed_sources):  # throughput matters more than latency
        model = configure_for_throughput(model)
    return Stream(
        _generate_frames(model, sorted(parsed_sources, key=lambda s: s.path is not None), options)
    )


def _generate_frames(
    model: Model, sources: list[Source], options: StreamOptions
) -> Generator[Frame, None, None]:
    errors = []
    gpu_images: deque[weakref.ref[LazyImage]] = deque()
    with closing(schedule_streams(model, sources, options)) as events:
        for event in events:
            if isinstance(event, FrameResult):
                source, frame, instances, dropped = event
                if isinstance(frame.image, LazyImage):
                    gpu_images.append(weakref.ref(frame.image))
                    if len(gpu_images) > MAX_GPU_FRAMES and (image := gpu_images.popleft()()):
                        image.download()
                yield Frame(
                    source.name,
                    frame.index,
                    frame.time,
                    frame.image,
                    instances,
                    dropped,
                    frame.arrived,
                )
            elif event.error:
                errors.append(str(event.error))
                if len(sources) > 1:  # log it now: the other sources may never end
                    log.error("%s", event.error)
    if errors:
        raise MaskrtError("; ".join(errors))


def _close_generator(frames: Generator[Frame, None, None]) -> None:
    if not frames.gi_running:  # type: ignore[attr-defined]  # as in a daemon thread, at exit
        frames.close()
