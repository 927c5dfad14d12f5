"""The progress bar of a job's videos."""

from __future__ import annotations

from maskrt.core.progress import show_progress
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.sources import Source


class VideoProgress:
    """No video is opened in advance: one that has not started counts as the mean of the others.

    There is no total while a source of unknown length, such as a camera, is running.
    """

    def __init__(self, source_count: int) -> None:
        self._bar = show_progress(iter(()), "Segmenting", "frames")
        self._source_count = source_count  # except those that end without a frame
        self._started_count = 0
        self._frame_count = 0
        self._remaining_counts: dict[Source, int | None] = {}  # frames of the running sources

    def add_frame(self, source: Source, frame: DecodedFrame) -> None:
        if source not in self._remaining_counts:
            self._started_count += 1
        self._frame_count += 1
        self._remaining_counts[source] = frame.remaining_count
        self._bar.total = self._estimate_total()
        self._bar.update()

    def end_source(self, source: Source) -> None:
        """Also call it for a source that is up to date or unreadable."""
        if source in self._remaining_counts:
            del self._remaining_counts[source]
        else:
            self._source_count -= 1

    def close(self) -> None:
        self._bar.close()

    def _estimate_total(self) -> int | None:
        if None in self._remaining_counts.values():
            return None
        started_total = self._frame_count + sum(filter(None, self._remaining_counts.values()))
        return round(started_total * self._source_count / self._started_count)
