"""Dynamic batching: an idle worker takes the pending images without waiting for a full batch."""

import asyncio
import logging
import threading
from bisect import bisect
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.tracing import Tracer
from maskrt.instances import Instances
from maskrt.kernels import decode_masks
from maskrt.media.images import ImageLike, read_reduced_image, sample_photos
from maskrt.runtime.model import Model
from maskrt.serving.admission import RequestImage
from maskrt.serving.limits import HttpError
from maskrt.serving.metrics import Metrics

log = logging.getLogger(__name__)

RenderFunction = Callable[[ImageLike, Instances], Any]  # (pixels, instances) -> response data


class _Job(NamedTuple):
    image: RequestImage
    pixel_count: int
    options: CallOptions
    render: RenderFunction
    future: Future[Any]
    enqueue_time: float


class Batcher:
    """Workers decode, infer and render, so only running images are in memory as pixels."""

    def __init__(
        self,
        model: Model,
        concurrent_model: Model,
        worker_count: int,
        max_pixels: int,
        metrics: Metrics,
    ) -> None:
        """`concurrent_model` is `model` with one worker's thread count, for concurrent batches."""
        self.model = model
        self._concurrent_model = concurrent_model
        self._metrics = metrics
        self._max_pixels = max_pixels  # in a batch
        self._pool = ThreadPoolExecutor(worker_count, "maskrt-worker")
        self._lock = threading.Lock()
        self._pending_jobs: dict[Future[Any], _Job] = {}  # in order of arrival
        self._active_worker_count = 0

    def submit_image(
        self, image: RequestImage, pixel_count: int, options: CallOptions, render: RenderFunction
    ) -> asyncio.Future[Any]:
        """Return a future for the result of `render`, or for the image's MaskrtError as a value.

        Cancelling the future removes a pending image from the queue.
        """
        future: Future[Any] = Future()
        job = _Job(image, pixel_count, options, render, future, perf_counter())
        with self._lock:
            self._pending_jobs[future] = job
        future.add_done_callback(self._remove_pending_job)
        self._pool.submit(self._process_next_batch)
        return asyncio.wrap_future(future)

    def _remove_pending_job(self, future: Future[Any]) -> None:
        with self._lock:
            self._pending_jobs.pop(future, None)

    def _process_next_batch(self) -> None:
        with self._lock:
            oldest_jobs = list(islice(self._pending_jobs.values(), self.model.settings.batch_size))
            job_count = bisect(
                list(accumulate(job.pixel_count for job in oldest_jobs)), self._max_pixels
            )
            jobs = [self._pending_jobs.pop(job.future) for job in oldest_jobs[:job_count]]
            self._active_worker_count += 1
        if batch := self._decode_images(jobs):
            self._run_batch(batch)
        with self._lock:
            self._active_worker_count -= 1

    def _decode_images(self, jobs: Sequence[_Job]) -> list[tuple[_Job, ImageLike]]:
        dequeue_time = perf_counter()
        stage_seconds = self._metrics.stage_seconds
        preprocessing = self.model.manifest.preprocessing
        batch: list[tuple[_Job, ImageLike]] = []
        for job in jobs:
            if job.future.set_running_or_notify_cancel():
                stage_seconds.labels("queue").observe(dequeue_time - job.enqueue_time)
                try:
                    with stage_seconds.labels("read_image").time():
                        batch.append((job, read_reduced_image(job.image, preprocessing)))
                except Exception as error:
                    # A new error, since the original's traceback references the whole batch.
                    job.future.set_result(MaskrtError(str(error)))
        return batch

    def _run_batch(self, batch: Sequence[tuple[_Job, ImageLike]]) -> None:
        stage_seconds = self._metrics.stage_seconds
        is_under_load = self._active_worker_count > 1 or self._pending_jobs
        model = self._concurrent_model if is_under_load else self.model
        try:
            with Tracer() as tracer:
                results = model.predict_batch(
                    [pixels for _, pixels in batch], [job.options for job, _ in batch]
                )
            self._metrics.batch_size.observe(len(batch))
            totals_ms = tracer.totals_ms()
            for (job, pixels), instances in zip(batch, results, strict=True):
                for stage, milliseconds in totals_ms.items():
                    stage_seconds.labels(stage).observe(milliseconds / 1000 / len(batch))
                with stage_seconds.labels("write_answer").time():
                    job.future.set_result(job.render(pixels, instances))
        except Exception as error:
            if len(batch) == 1:
                log.error("The model failed on an image: %r", error)
                http_error = HttpError(500, "the model failed on this image; see the server's log")
                batch[0][0].future.set_result(http_error)
            for job, pixels in batch:  # retry individually to isolate the failing image
                if not job.future.done():
                    self._run_batch([(job, pixels)])


def warm_up(model: Model) -> None:
    """Compile the kernels and allocate the engines' memory before the first request."""
    images = cycle(sample_photos())
    for batch_size in {1, model.settings.batch_size}:
        model(list(islice(images, batch_size)))
    # The mask kernels have not run yet if the model detects nothing in the sample images.
    ones = np.ones((1, 2, 2), np.float32)
    masks = decode_masks(ones[:, 0, :1], ones, np.array([[0, 0, 2, 2]]), (2, 2))
    masks.rle()
    masks.polygons()
