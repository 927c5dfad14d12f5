"""Opening a source with FFmpeg, and translating FFmpeg's errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from io import RawIOBase
from typing import Any

import av

from maskrt.core.errors import MaskrtError
from maskrt.media.video.sources import Source

READ_TIMEOUT = 10.0  # seconds without data after which a connection counts as lost

# An allowlist, because FFmpeg's playlist formats would let a file open other files and hosts.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,m4v,flv,asf,ogg,mxf,dhav,h264,hevc,mjpeg,yuv4mpegpipe"
)
# Tags need not be UTF-8. PyAV 19, which Python 3.10 lacks, accepts any encoding by default.
_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
_FILE_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
_NETWORK_OPTIONS = {
    "format_whitelist": f"{_FORMATS},rtsp,hls,mpjpeg,live_flv",
    "protocol_whitelist": "http,https,rtmp,rtmps,tcp,tls,crypto",
    "analyzeduration": "1000000",
}


def open_container(source: Source) -> Any:
    options = _FILE_OPTIONS if source.path else {} if source.driver else _NETWORK_OPTIONS
    if source.driver == "avfoundation":
        options = {"framerate": "30"}  # few cameras support its default rate
    elif source.address.startswith("rtsp"):
        options = options | {"rtsp_transport": "tcp"}  # UDP loses packets, which decoders conceal
    return av.open(
        source.address,
        format=source.driver,
        container_options=dict(options),
        timeout=None if source.path else READ_TIMEOUT,
        **_METADATA_OPTIONS,
    )


def open_raw_bytes(source: Source) -> Any:
    """A container whose packets are the response's bytes, read by FFmpeg's own HTTP client."""
    options = {"format_whitelist": "data", "raw_packet_size": "65536", "probesize": "32"}
    return av.open(
        source.address,
        format="data",
        container_options=_NETWORK_OPTIONS | options,
        timeout=READ_TIMEOUT,
    )


def open_file_object(file: RawIOBase) -> Any:
    return av.open(file, "r", container_options=dict(_FILE_OPTIONS), **_METADATA_OPTIONS)


def describe_error(error: Exception) -> str:
    """The cause of `error`, without the URL and password that FFmpeg's message quotes."""
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, av.ExitError):
        return f"no data arrived for {READ_TIMEOUT:g} s"
    if isinstance(error, av.HTTPUnauthorizedError):
        return "the user name or the password was rejected"
    if isinstance(error, ValueError | EOFError):
        return "damaged, unfinished, or not a video"
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def translate_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, MaskrtError, MemoryError, OSError) as error:
        raise MaskrtError(f"cannot read {source.name}: {describe_error(error)}") from None
