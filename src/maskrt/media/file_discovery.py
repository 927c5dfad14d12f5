"""Finding the image and video files below a user's inputs."""

# ruff: noqa: PTH110, PTH112  (pathlib raises below an unreadable directory; os.path does not)

import os
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, resolve_directories
from maskrt.core.scratch import decode_blob, encode_blob, open_scratch_database
from maskrt.media.images import SUFFIXES

_MAX_SKIP_REASONS = 8  # in a message

# `prefix` is a directory's name below its input, joined with NULs so that its subdirectories sort
# directly after it.
_SCHEMA = """
create table files (video, input, prefix, name, path unique,
    primary key (video, input, prefix, name)) without rowid;
create table directories (input, path, primary key (input, path)) without rowid;
"""


class Listing:
    """Each file once, in order, with its absolute path and its name below its input.

    Directories are searched to any depth, through symbolic links, except for hidden entries and
    names that end with one of `output_suffixes`. `errors` has those that could not be read.
    """

    def __init__(
        self,
        inputs: Iterable[Path],
        output_suffixes: tuple[str, ...] = (),
        video_suffixes: Collection[str] = (),
    ) -> None:
        self.errors: dict[str, str] = {}  # messages, by path
        self._output_suffixes = output_suffixes
        self._video_suffixes = video_suffixes
        self._skip_counts: Counter[str] = Counter()  # by reason
        self._database = open_scratch_database(_SCHEMA)
        try:
            for input_index, path in enumerate(inputs):
                self._add_input(input_index, path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def count_files(self, videos: bool = False) -> int:
        query = "select count(*) from files where video = ?"
        return self._database.execute(query, (videos,)).fetchone()[0]

    def list_files(self, videos: bool = False) -> Iterator[tuple[Path, Path]]:
        query = "select path, prefix, name from files where video = ? order by input, prefix, name"
        for path, prefix, name in self._database.execute(query, (videos,)):
            yield Path(decode_blob(path)), Path(*decode_blob(prefix).split("\0"), decode_blob(name))

    def contains(self, path: StrPath) -> bool:
        """Whether the absolute `path` is one of the files."""
        query = "select 1 from files where path = ?"
        return bool(self._database.execute(query, (encode_blob(path),)).fetchone())

    def is_video(self, path: StrPath) -> bool:
        """Whether the absolute `path` is one of the videos."""
        query = "select 1 from files where path = ? and video"
        return bool(self._database.execute(query, (encode_blob(path),)).fetchone())

    def overlaps(self, path: Path) -> bool:
        """Whether the absolute `path` is one of the files, or a directory above one."""
        query = "select 1 from files where path = ? or (path > ? and path < ?)"
        bounds = path, f"{path}{os.sep}", f"{path}{chr(ord(os.sep) + 1)}"
        return bool(self._database.execute(query, [*map(encode_blob, bounds)]).fetchone())

    def describe_skipped(self) -> str:
        """Return the number of skipped entries and the reasons, or "" if there are none."""
        counts = self._skip_counts.most_common(_MAX_SKIP_REASONS)
        reasons = [f"{reason}: {skip_count}" for reason, skip_count in counts]
        reasons += ["..."] * (len(self._skip_counts) > len(counts))
        return f"{self._skip_counts.total()} ({', '.join(reasons)})" if counts else ""

    def _add_input(self, input_index: int, input_path: Path) -> None:
        name = None
        error_count = len(self.errors)
        root = resolve_directories(input_path)
        is_directory = os.path.isdir(root)
        entries = self._walk_tree(input_index, root) if is_directory else [("", root.name, root)]
        for prefix, name, path in entries:
            is_video = _get_suffix(name) in self._video_suffixes
            self._database.execute(
                "insert or ignore into files values (?, ?, ?, ?, ?)",
                (is_video, input_index, *map(encode_blob, (prefix, name, path))),
            )
        if name is None and len(self.errors) == error_count and str(root) not in self.errors:
            videos = " and no videos" if self._video_suffixes else ""
            skipped = f"; skipped: {self.describe_skipped()}" if self._skip_counts else ""
            suffixes = " ".join(sorted(SUFFIXES))
            raise MaskrtError(f"{input_path} contains no images ({suffixes}){videos}{skipped}")

    def _walk_tree(self, input_index: int, root: Path) -> Iterator[tuple[str, str, StrPath]]:
        """Yield each file's prefix, name and path, visiting each resolved directory once."""
        # Links are visited last, so that a directory reachable both ways keeps its own name.
        directories = deque([("", str(root))])
        links = deque[tuple[str, str]]()
        while directories or links:
            prefix, directory = (directories or links).popleft()
            query = "insert or ignore into directories values (?, ?)"
            if not self._database.execute(query, (input_index, encode_blob(directory))).rowcount:
                self._skip_counts["directory already listed"] += 1
                continue
            new_links = []
            for entry in self._scan_directory(directory):
                if entry.is_dir(follow_symlinks=False):
                    directories.append((f"{prefix}\0{entry.name}", entry.path))
                elif entry.is_symlink() and os.path.isdir(entry.path):
                    target = os.path.realpath(entry.path)
                    if root.is_relative_to(target) or Path(directory).is_relative_to(target):
                        self._skip_counts["link to a parent directory"] += 1
                    else:
                        new_links.append((f"{prefix}\0{entry.name}", target))
                elif (suffix := _get_suffix(entry.name)) in SUFFIXES or (
                    suffix in self._video_suffixes
                ):
                    yield prefix, entry.name, entry.path
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    self._skip_counts["broken link"] += 1
                else:
                    self._skip_counts[f"suffix {suffix}" if suffix else "no suffix"] += 1
            links += sorted(new_links)

    def _scan_directory(self, directory: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        if not entry.name.startswith(".maskrt"):
                            self._skip_counts["hidden"] += 1
                    elif entry.name.endswith(self._output_suffixes):
                        self._skip_counts["named like an output"] += 1
                    else:
                        yield entry
        except OSError as error:
            self.errors[directory] = f"cannot list {directory}: {error.strerror}"


def _get_suffix(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return dot and dot + extension.lower()


def find_images(inputs: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each image once, as its absolute path and its name below its input.

    An unreadable directory is an error, since a partial dataset gives wrong metrics.
    """
    with closing(Listing(inputs)) as listing:
        if listing.errors:
            raise MaskrtError(min(listing.errors.values()))
        yield from listing.list_files()
