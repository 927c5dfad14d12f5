"""Validation of container structure.

FFmpeg's demuxers resynchronise after invalid data and report it only in their log, which is global
to the process and can deadlock decoder threads when Python captures it. These scanners read the
same bytes and yield the ranges that are damaged.
"""

from __future__ import annotations

from collections.abc import Iterator

from maskrt.media.video.structure.asf import scan_asf
from maskrt.media.video.structure.avi import scan_avi
from maskrt.media.video.structure.flv import scan_flv
from maskrt.media.video.structure.matroska import scan_matroska
from maskrt.media.video.structure.mpegts import scan_mpegts
from maskrt.media.video.structure.ogg import scan_ogg
from maskrt.media.video.structure.regions import ReadAt, Region

_SCANNERS = {
    "asf": scan_asf,
    "avi": scan_avi,
    "flv": scan_flv,
    "matroska,webm": scan_matroska,
    "ogg": scan_ogg,
}
SCANNED_FORMATS = ("mpegts", *_SCANNERS)


def scan_container(format_name: str, read_at: ReadAt, stream_id: int) -> Iterator[Region]:
    """Yield regions in file order, reading no further than the one that is yielded."""
    if format_name == "mpegts":
        return scan_mpegts(read_at, video_pid=stream_id)
    return _SCANNERS[format_name](read_at)
