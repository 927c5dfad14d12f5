"""Request processing that all inference routes use: admission, batching and inference."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from maskrt.api import load
from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.threads import get_cpu_count
from maskrt.serving.admission import AdmissionController, RequestImage, prefix_errors_with_index
from maskrt.serving.batcher import Batcher, RenderFunction, warm_up
from maskrt.serving.limits import BATCH_SIZE, HttpError, Limits
from maskrt.serving.metrics import Metrics


class ParsedRequest(NamedTuple):
    images: Sequence[RequestImage]
    options: CallOptions
    render: RenderFunction


def get_model_name(model: StrPath, requested_name: str | None = None) -> str:
    """Return the model's name in URLs: `requested_name`, or the last component of `model`."""
    name = Path(os.path.abspath(model)).name if requested_name is None else requested_name  # noqa: PTH100
    if "/" in name or not name.strip("."):
        raise MaskrtError(f"{name!r} cannot be part of a URL; choose another with --name")
    return name


class Service:
    """A model behind a queue. Until `load` has finished, requests fail with 503."""

    def __init__(self, name: str, limits: Limits | None = None, **metric_labels: str) -> None:
        self.name = name
        self.limits = limits or Limits()
        self.metrics = Metrics(**metric_labels)
        self._admission = AdmissionController(self.limits, self.metrics)
        self._batcher: Batcher | None = None

    def load(
        self,
        model: StrPath,
        *,
        workers: int | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Any,
    ) -> None:
        """Load and warm up the model, with the keywords of `maskrt.load`."""
        loaded_model = load(model, batch_size=batch_size, **settings)
        thread_count = loaded_model.settings.threads or get_cpu_count()
        # On a GPU the bottleneck is image decoding, which uses one core per worker.
        if not workers:
            is_cpu = loaded_model.device == "cpu"
            workers = min(thread_count, 2) if is_cpu else min(max(thread_count, 2), 8)
        # A single batch uses all `thread_count` threads; concurrent batches divide them.
        concurrent_model = loaded_model.with_threads(max(thread_count // workers, 1))
        for variant in {loaded_model, concurrent_model}:
            warm_up(variant)
        self._batcher = Batcher(
            loaded_model, concurrent_model, workers, self.limits.max_pixels, self.metrics
        )

    def get_batcher(self) -> Batcher:
        """Return the batcher, or raise a 503 error while the model is loading."""
        if self._batcher is None:
            raise HttpError(503, "the model is still loading; wait for /v2/health/ready")
        return self._batcher

    async def process_request(
        self, request: Request, parse_body: Callable[[bytes], ParsedRequest]
    ) -> list[Any]:
        """Return the result of `render` for each image that `parse_body` finds in the body."""
        batcher = self.get_batcher()
        admission = self._admission

        def parse_and_count_pixels(body: bytes) -> tuple[ParsedRequest, list[int]]:
            parsed = parse_body(body)
            return parsed, list(admission.count_pixels(parsed.images))

        with admission.open_reservation() as reservation:
            (images, options, render), pixel_counts = await asyncio.to_thread(
                parse_and_count_pixels, await admission.read_body(request, reservation)
            )
            admission.reserve_capacity(reservation, image_count=len(images) - 1)
            futures = [
                batcher.submit_image(image, pixel_count, options, render)
                for image, pixel_count in zip(images, pixel_counts, strict=True)
            ]
            results = await _await_while_connected(request, asyncio.gather(*futures))
        for index, result in enumerate(results):
            if isinstance(result, MaskrtError):
                with prefix_errors_with_index(index, len(results)):
                    raise result
        return results


async def _await_while_connected(request: Request, inference: asyncio.Future[Any]) -> list[Any]:
    """Cancel `inference` if the client disconnects; otherwise retries would fill the queue."""
    # After the body, the only remaining ASGI message is http.disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(lambda _: inference.cancel())
    try:
        return await inference
    except asyncio.CancelledError:
        if disconnect.done():
            raise ClientDisconnect from None
        raise
    finally:
        disconnect.cancel()
