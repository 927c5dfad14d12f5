"""Random access to a finite HTTP response, through a temporary file that fills on demand."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from typing import IO

import av

from maskrt.media.video.container import describe_error


class Download:
    def __init__(self, chunks: Iterator[av.Packet], file: IO[bytes]) -> None:
        self._chunks = chunks
        self._file = file
        self._size = 0
        self.error: str | None = None  # why the response ended early

    def fetch_size(self) -> int:
        """Download the rest, and return the total size."""
        self.read_at(sys.maxsize - 1, 1)
        return self._size

    def read_at(self, offset: int, size: int) -> bytes:
        """Block until the range has arrived or the response has ended."""
        if self._size < offset + size:
            self._file.seek(self._size)
            try:
                while (
                    self._size < offset + size and (chunk := next(self._chunks, None)) is not None
                ):
                    self._size += self._file.write(chunk)
            except av.FFmpegError as error:
                self.error = describe_error(error)
        self._file.seek(min(offset, self._size))
        return self._file.read(size)


class DownloadReader(io.RawIOBase):
    """The file object from which FFmpeg reads a `Download`."""

    def __init__(self, download: Download, size: int | None) -> None:
        """With `size` None it cannot seek, so FFmpeg does not wait for the end of the file."""
        self._download = download
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size or 0)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._download.read_at(self._offset, size)
        self._offset += len(data)
        return data
