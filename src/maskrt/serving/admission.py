"""Admission control: enforce the limits on a request before any image is decoded."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

import numpy as np
from PIL.Image import DecompressionBombError
from starlette.requests import Request

from maskrt.core.errors import MaskrtError
from maskrt.media.images import MAX_PIXELS, open_image
from maskrt.serving.limits import MAX_SIDE, HttpError, Limits
from maskrt.serving.metrics import Metrics

RequestImage = bytes | np.ndarray  # an encoded image, or (H, W, C) pixels

# A body is stalled if it takes longer than _STALL_SECONDS to grow by _MIN_GROWTH_FRACTION. The
# growth is relative so that sending a few bytes a second cannot keep a large body in memory.
_STALL_SECONDS = 1.0
_MIN_GROWTH_FRACTION = 1 / 8
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Reservation:
    """The queue capacity that one request uses."""

    image_count: int = 0
    byte_count: int = 0


@dataclass(eq=False)
class _IncomingBody:
    """A request body that has not arrived completely."""

    reservation: Reservation
    data: bytearray = field(default_factory=bytearray)
    receive_task: asyncio.Future[None] | None = None
    is_evicted: bool = False
    progress_time: float = field(default_factory=monotonic)
    progress_size: int = 0  # len(data) at progress_time

    def append_chunk(self, chunk: bytes) -> None:
        self.data.extend(chunk)
        if len(self.data) >= self.progress_size * (1 + _MIN_GROWTH_FRACTION):
            self.progress_time = monotonic()
            self.progress_size = len(self.data)


class AdmissionController:
    """`count_pixels` is thread-safe. Call the other methods from the event loop only."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        if limits.max_pixels > MAX_PIXELS:
            raise MaskrtError(f"max_pixels must be {MAX_PIXELS:,} or less")
        self.limits = limits
        self._total = Reservation()  # the sum of all open reservations
        self._incoming: set[_IncomingBody] = set()
        metrics.queued_images.set_function(lambda: self._total.image_count)
        metrics.queued_bytes.set_function(lambda: self._total.byte_count)

    @contextmanager
    def open_reservation(self) -> Iterator[Reservation]:
        """Yield an empty reservation, and release its capacity on exit."""
        reservation = Reservation()
        try:
            yield reservation
        finally:
            self._total.image_count -= reservation.image_count
            self._total.byte_count -= reservation.byte_count

    def reserve_capacity(
        self, reservation: Reservation, image_count: int = 0, byte_count: int = 0
    ) -> None:
        self._check_capacity(reservation, image_count, byte_count)
        for counter in (reservation, self._total):
            counter.image_count += image_count
            counter.byte_count += byte_count

    async def read_body(self, request: Request, reservation: Reservation) -> bytes:
        """Return the body. Until it is complete, only the bytes received so far are reserved."""
        content_length = int(request.headers.get("content-length", 0))
        await self._evict_stalled_bodies(reservation, content_length)
        self._check_capacity(reservation, 1, content_length)
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpError(415, "the body has a Content-Encoding; send it uncompressed")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HttpError(
                415,
                "multipart forms are not supported; send the file as the request body, "
                "as in: curl --data-binary @photo.jpg",
            )
        body = _IncomingBody(reservation)

        async def receive_chunks() -> None:
            async for chunk in request.stream():
                await self._evict_stalled_bodies(reservation, len(chunk))
                self.reserve_capacity(reservation, byte_count=len(chunk))
                body.append_chunk(chunk)
            self._incoming.discard(body)

        self._incoming.add(body)
        try:
            body.receive_task = asyncio.ensure_future(receive_chunks())
            await asyncio.wait_for(body.receive_task, self.limits.timeout)
            self.reserve_capacity(reservation, image_count=1)
            return bytes(body.data)
        except asyncio.TimeoutError:
            message = f"the request body did not arrive within timeout={self.limits.timeout:g} s"
            raise HttpError(408, message) from None
        except asyncio.CancelledError:
            if body.is_evicted:
                message = "the upload stalled while other requests needed its memory; send it again"
                raise HttpError(408, message) from None
            raise
        finally:
            self._incoming.discard(body)
            # An HttpError's traceback references this frame until the next garbage collection.
            body.data.clear()
            body.receive_task = None

    async def _evict_stalled_bodies(self, reservation: Reservation, byte_count: int) -> None:
        """Evict stalled bodies until `byte_count` more bytes fit, if that is possible.

        Waits up to _STALL_SECONDS, after which every other body has either grown or stalled.
        """
        if reservation.byte_count + byte_count > self.limits.max_bytes:
            return
        deadline = monotonic() + _STALL_SECONDS
        while (excess := self._total.byte_count + byte_count - self.limits.max_total_bytes) > 0:
            candidates = [
                body for body in self._incoming if body.reservation is not reservation and body.data
            ]
            if sum(len(body.data) for body in candidates) < excess:
                return
            slowest = min(candidates, key=lambda body: body.progress_time)
            now = monotonic()
            if now - slowest.progress_time >= _STALL_SECONDS:
                self._evict_body(slowest)
            elif now >= deadline:
                return
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def _evict_body(self, body: _IncomingBody) -> None:
        assert body.receive_task is not None
        self._incoming.remove(body)
        self._total.byte_count -= body.reservation.byte_count
        body.reservation.byte_count = 0
        body.is_evicted = True
        body.receive_task.cancel()

    def count_pixels(self, images: Sequence[RequestImage]) -> Iterator[int]:
        """Yield each image's pixel count, read from its header. Raise if it exceeds a limit."""
        limit_text = (
            f"the limit is {self.limits.max_pixels:,} pixels, and {MAX_SIDE:,} a side; "
            "downscale it or split it into tiles"
        )
        for index, image in enumerate(images):
            with prefix_errors_with_index(index, len(images)):
                try:
                    height, width = _read_image_size(image)
                except MaskrtError as error:
                    if isinstance(error.__cause__, DecompressionBombError):
                        raise HttpError(413, f"the image is too large: {limit_text}") from error
                    raise
                if height * width > self.limits.max_pixels or max(height, width) > MAX_SIDE:
                    raise HttpError(413, f"the image is {width}x{height}: {limit_text}")
            yield height * width

    def _check_capacity(self, reservation: Reservation, image_count: int, byte_count: int) -> None:
        limits = self.limits
        if (body_size := reservation.byte_count + byte_count) > limits.max_bytes:
            raise HttpError(
                413,
                f"request body of at least {body_size:,} bytes exceeds "
                f"max_bytes={limits.max_bytes:,}",
            )
        if (
            self._total.image_count + image_count > limits.max_queue
            or self._total.byte_count + byte_count > limits.max_total_bytes
        ):
            raise HttpError(503, "the queue is full; retry later")


@contextmanager
def prefix_errors_with_index(index: int, image_count: int) -> Iterator[None]:
    """Add the image's `index` to a MaskrtError's message if the request has several images."""
    try:
        yield
    except MaskrtError as error:
        if image_count > 1:
            error.args = (f"image {index}: {error}",)
        raise


def _read_image_size(image: RequestImage) -> tuple[int, int]:
    if isinstance(image, np.ndarray):
        return image.shape[0], image.shape[1]
    with open_image(image) as file:
        return file.height, file.width
