"""Parses a video source (a file, a camera or a URL), and names it without its credentials."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, resolve_directories

_SUFFIXES = (
    ".mp4 .m4v .mov .3gp .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .flv .wmv .asf .ogv .mxf .dav "
    ".h264 .264 .h265 .265 .hevc .mjpeg .mjpg .y4m"
)
VIDEO_SUFFIXES = frozenset(_SUFFIXES.split())
SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")

_REDACTED = "***"
# Any other value in a query may be a secret.
_PUBLIC_QUERY_PARAMETER = re.compile(
    r"(channel|subtype|stream|camera|profile|resolution|fps)=[\w.-]*", re.I
)
# Some cameras take their password in the path, as /user=admin&password=...&channel=1.
_SECRET_IN_PATH = re.compile(r"((?:pass|pwd|token|key|secret|auth)\w*=).*", re.I)

SourceLike = StrPath | int


@dataclass(frozen=True)
class Source:
    name: str  # for results and messages; it contains no credentials
    address: str = field(repr=False)  # passed only to FFmpeg
    stem: str  # of its output file names
    path: Path | None = None  # of a file
    driver: str | None = None  # of a camera

    @staticmethod
    def from_file(path: Path) -> Source:
        return Source(str(path), f"file:{path}", path.stem, path)


def parse_sources(values: Iterable[SourceLike]) -> list[Source]:
    """Return each source once. URLs that differ only in user name or password are numbered."""
    name_counts: Counter[str] = Counter()
    sources = []
    for source in dict.fromkeys(map(_parse_source, values)):
        name_counts[source.name] += 1
        number = name_counts[source.name]
        sources.append(replace(source, name=f"{source.name}#{number}") if number > 1 else source)
    return sources


def _parse_source(value: SourceLike) -> Source:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return _parse_camera(str(value))
    if not isinstance(value, str | os.PathLike):
        raise MaskrtError(
            f"expected a path, a URL or a camera's number as a source, got {type(value).__name__}"
        )
    text = os.fspath(value)
    if re.fullmatch(r"/dev/(video\d+|v4l/.+)", text):
        return _parse_camera(text)
    if not os.path.lexists(text):
        if re.fullmatch(r"[0-9]{1,3}|video=.+", text):
            return _parse_camera(text)
        # Accept a single slash, because pathlib collapses "//".
        if url := re.fullmatch(r"\s*([a-zA-Z][a-zA-Z0-9+]+):/+(.*?)\s*", text, re.S):
            return _parse_url(url[1].lower(), url[2])
        if re.search(r":[^\\].*@", text) or _SECRET_IN_PATH.search(text):
            raise MaskrtError(
                "an input is not a file, and seems to contain a password, so it is not shown; "
                "write a stream as rtsp://USER:PASSWORD@HOST/PATH"
            )
    return Source.from_file(resolve_directories(Path(text)))


def _parse_camera(device: str) -> Source:
    if sys.platform == "win32" and not device.startswith("video="):
        raise MaskrtError(
            'on Windows a camera is selected by name, as in "video=Integrated Camera"'
        )
    driver = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
    address = f"/dev/video{device}" if driver == "v4l2" and device.isdigit() else device
    name = f"camera:{address.removeprefix('/dev/video').removeprefix('video=')}"
    return Source(name, address, _make_stem(name), driver=driver)


def _parse_url(scheme: str, remainder: str) -> Source:
    if scheme not in SCHEMES:
        raise MaskrtError(f"cannot read {scheme}:// URLs; use one of {', '.join(SCHEMES)}")
    # Passwords are often not percent-encoded, so the host follows the last @.
    credentials, _, location = remainder.rpartition("@")
    first_part, *other_parts = re.split("[/?]", credentials)
    if other_parts and not re.search("[:@]", first_part):  # no password: the @ is in the path
        credentials = ""
        location = remainder
    elif other_parts and ("@" in first_part or re.search(r"(:\d+|^\[.*\])$", first_part)):
        raise MaskrtError(
            f"cannot tell where the password ends in a {scheme}:// URL; in a password write "
            "/ and ? as %2F and %3F, and after the host write @ as %40"
        )
    try:
        parts = urlsplit(f"//{location}", allow_fragments=False)
        has_valid_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_valid_host = False
    if not has_valid_host:
        raise MaskrtError(
            f"a {scheme}:// URL has no valid host; write {scheme}://USER:PASSWORD@HOST:PORT/PATH"
        )
    query = "&".join(filter(_PUBLIC_QUERY_PARAMETER.fullmatch, parts.query.split("&")))
    if _SECRET_IN_PATH.search(parts.path):  # the apparent query may be part of the secret
        query = ""
    redacted = parts.netloc + _SECRET_IN_PATH.sub(rf"\1{_REDACTED}", parts.path)
    redacted += f"?{query}" if query else ""
    credentials = (
        quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", credentials), safe=":%") + "@"
        if credentials
        else ""
    )
    name = f"{scheme}://{redacted}"
    if redacted != location.removesuffix("?"):  # the hidden part may be what selects the video
        name += f"#{_hash_url(location)}"
    return Source(name, f"{scheme}://{credentials}{location}", _make_stem(unquote(redacted)))


def _hash_url(url: str) -> str:
    """A password hash, because `url` may contain a password and the result is published."""
    data = url.encode("utf-8", "surrogatepass")
    return hashlib.pbkdf2_hmac("sha256", data, b"maskrt source", 200_000, dklen=6).hex()


def _make_stem(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-")
