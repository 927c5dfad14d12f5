"""Opening a source, and deciding whether it is a recording or live."""

from __future__ import annotations

import errno
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import av

from maskrt.media.video.container import open_container, open_file_object, open_raw_bytes
from maskrt.media.video.download import Download, DownloadReader
from maskrt.media.video.sources import Source
from maskrt.media.video.structure import SCANNED_FORMATS
from maskrt.media.video.structure.regions import ReadAt

# An HTTP response that states neither a length nor a duration is a recording if it arrives at
# least MIN_SPEED times faster than real time, until it ends or passes one of the limits.
MIN_SPEED = 2.0
GRACE_SECONDS = 0.5
MAX_PROBE_SECONDS = 60.0
MAX_PROBE_BYTES = 64 << 20


class Input(NamedTuple):
    container: Any
    packets: Iterator[av.Packet]  # of all streams
    live: bool
    read_at: ReadAt | None = None  # the container's bytes, if they can be read a second time
    download: Download | None = None


@contextmanager
def open_input(source: Source, live: bool | None) -> Iterator[Input]:
    """`live` is what an earlier connection found, or None for the first."""
    with ExitStack() as stack:
        connect_time = time.monotonic()
        container = stack.enter_context(open_container(source))
        packets = container.demux()
        if source.path:
            file = stack.enter_context(source.path.open("rb")) if source.path.is_file() else None
            yield Input(container, packets, False, _make_reader(file) if file else None)
            return
        format_name = container.format.name
        if not source.address.startswith("http") or format_name == "hls":
            yield Input(container, packets, not container.duration if live is None else live)
            return
        packets = _demux_response(container)
        prefetched: deque[av.Packet] = deque()
        is_mp4 = format_name.startswith("mov")
        if live is None:
            live = not (
                _has_stated_end(container) or _is_fast(container, packets, prefetched, connect_time)
            )
        # An MP4 whose index follows its data is unreadable without range requests.
        if not live and (
            format_name in SCANNED_FORMATS or (is_mp4 and not _can_read(packets, prefetched))
        ):
            container.close()
            prefetched.clear()
            yield _open_download(source, stack, seekable=is_mp4)
        else:
            replayed = (prefetched.popleft() for _ in range(len(prefetched)))
            yield Input(container, chain(replayed, packets), live)


def _make_reader(file: IO[bytes]) -> ReadAt:
    def read_at(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    return read_at


def _demux_response(container: Any) -> Iterator[av.Packet]:
    has_length = (container.size or 0) > 0
    try:
        yield from container.demux()
    except OSError as error:
        # Without a stated length, closing the connection ends a response; FFmpeg calls that EIO.
        if has_length or error.errno != errno.EIO:
            raise


def _has_stated_end(container: Any) -> bool:
    if (container.size or 0) > 0:
        return True
    # The duration of a fragmented MP4 covers only the fragments that have arrived.
    if container.format.name.startswith("mov"):
        return any(stream.frames for stream in container.streams)
    return bool(container.duration)


def _is_fast(
    container: Any, packets: Iterator[av.Packet], prefetched: deque[av.Packet], connect_time: float
) -> bool:
    """Whether `packets` arrive faster than a live source could send them."""
    if container.format.name in ("mpjpeg", "mjpeg"):  # cameras, which send no timestamps
        return False
    stream = container.streams.best("video")
    start_time = time.monotonic()
    seconds = 0.0
    size = 0
    try:
        for packet in packets:
            prefetched.append(packet)
            size += packet.size
            if stream and packet.stream_index == stream.index and packet.size:
                seconds += float((packet.duration or 0) * packet.time_base) or 1 / 25
            if time.monotonic() - start_time > GRACE_SECONDS + seconds / MIN_SPEED:
                return False
            if seconds > MAX_PROBE_SECONDS or size > MAX_PROBE_BYTES:
                return True
    except av.FFmpegError:
        return False
    # A short live connection may have been read in full while the container was opened.
    return time.monotonic() - connect_time <= GRACE_SECONDS + seconds / MIN_SPEED


def _can_read(packets: Iterator[av.Packet], prefetched: deque[av.Packet]) -> bool:
    with suppress(av.FFmpegError, StopIteration):
        prefetched.append(next(packets))
    return bool(prefetched and prefetched[0].size and not prefetched[0].is_corrupt)


def _open_download(source: Source, stack: ExitStack, seekable: bool) -> Input:
    chunks = _demux_response(stack.enter_context(open_raw_bytes(source)))
    download = Download(chunks, stack.enter_context(TemporaryFile()))  # noqa: SIM115
    reader = DownloadReader(download, download.fetch_size() if seekable else None)
    container = stack.enter_context(open_file_object(reader))
    return Input(container, container.demux(), False, download.read_at, download)
