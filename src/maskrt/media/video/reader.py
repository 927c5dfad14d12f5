"""Reading a source across reconnections."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Generator
from threading import Event

from maskrt.core.errors import MaskrtError
from maskrt.media.video.container import translate_errors
from maskrt.media.video.decoder import SourceDecoder
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.inputs import open_input
from maskrt.media.video.nvdec import NvdecFallback
from maskrt.media.video.sources import Source

log = logging.getLogger(__name__)

MIN_RETRY_DELAY = 0.25  # seconds
MAX_RETRY_DELAY = 8.0  # seconds


def read_frames(
    source: Source,
    stop: Event,
    reconnect_timeout: float | None = None,
    device: str = "cpu",
    frame_stride: int = 1,
) -> Generator[DecodedFrame, None, None]:
    """Yield every `frame_stride`-th frame of a recording or a live source, until `stop` is set.

    A disconnected live source is retried for `reconnect_timeout` seconds. With None, the first
    connection must succeed and later ones are retried indefinitely. With `device` "cuda", frames
    that NVDEC can decode stay in GPU memory.
    """
    decoder = SourceDecoder(source, device, frame_stride)
    retry_delay = MIN_RETRY_DELAY
    live = False if source.path else None  # unknown until the source has been opened
    while True:
        try:
            with translate_errors(source), open_input(source, live) as video:
                if live and video.container.format.name == "hls" and video.container.duration:
                    return  # the playlist is complete: the broadcast has ended
                live = video.live
                for frame in decoder.decode_input(video, stop):
                    if retry_delay > MIN_RETRY_DELAY:
                        log.info("Reconnected to %s", source.name)
                    retry_delay = MIN_RETRY_DELAY
                    yield frame
            if not live or stop.is_set():
                return
            error = MaskrtError(f"{source.name} has ended")
        except NvdecFallback as reason:
            log.info("Decoding %s on the CPU: %s", source.name, reason)
            decoder.use_nvdec = False
            continue
        except MaskrtError as read_error:
            error = read_error
        if live and not decoder.frame_count:
            live = None
        if pending := decoder.take_pending_frame():
            yield pending
        error.__context__ = None  # FFmpeg's own error quotes the URL with its password
        default_timeout = math.inf if decoder.frame_count else 0
        timeout = default_timeout if reconnect_timeout is None else reconnect_timeout
        remaining = timeout - (time.monotonic() - decoder.last_frame_time)
        if remaining <= 0 or live is False:
            raise error
        log.warning("%s; retrying in %g s", error, retry_delay)
        if stop.wait(min(retry_delay, remaining)):
            return
        retry_delay = min(2 * retry_delay, MAX_RETRY_DELAY)
