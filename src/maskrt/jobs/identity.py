"""Deciding which earlier results belong to a source.

A source is identified by its absolute path, or for a URL by `Source.name`. Its fingerprint,
RECIPE-CONTENT, tells whether its results are current. A file without results takes over those of
a path that no longer exists if it is that file, renamed.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.core.progress import show_progress
from maskrt.core.scratch import decode_blob, encode_blob, open_scratch_database
from maskrt.jobs.result_file import ResultFile
from maskrt.media.file_discovery import Listing

UNHASHED = "unhashed"  # the content hash of a URL or a pipe, which cannot be read twice
_HASH_LENGTH = 32

# Paths are indexed reversed, so that neighbours in the index share the longest suffix.
_SCHEMA = """
create table orphans (reversed_path primary key, content_hash) without rowid;
create index orphans_by_content on orphans (content_hash, reversed_path);
create table new_inputs (path, content_hash);
create table renames (old_path primary key, new_path unique) without rowid;
"""


def make_fingerprint(recipe_hash: str, content_hash: str) -> str:
    return f"{recipe_hash}-{content_hash}"


def split_fingerprint(fingerprint: str) -> tuple[str, str]:
    """Return the recipe hash and the content hash, both empty for an empty `fingerprint`."""
    recipe_hash, _, content_hash = fingerprint.partition("-")
    return recipe_hash, content_hash


def hash_content(data: bytes) -> str:
    """Size and modification time would not do: they survive some edits, and change in a copy."""
    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


def hash_file(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return UNHASHED
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise MaskrtError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()[:_HASH_LENGTH]


class SourceMatcher:
    """Matches a job's sources with the records of `results`, which it does not modify."""

    def __init__(self, results: ResultFile, inputs: Listing, urls: Collection[str]) -> None:
        self._results = results
        self._inputs = inputs
        self._database = open_scratch_database(_SCHEMA)
        self._execute = self._database.execute
        # Of the matched records, by recipe hash and by whether the source is a video.
        self.recipe_counts: Counter[tuple[str, bool]] = Counter()
        self.rename_count = 0

        file_count = 0
        for record in results.list_records():
            is_file = inputs.contains(record.source)
            if is_file or record.source in urls:
                is_video = not is_file or inputs.is_video(record.source)
                self.recipe_counts[split_fingerprint(record.fingerprint)[0], is_video] += 1
            file_count += is_file
        # No input is read here unless one has no results and another path has disappeared.
        if (
            file_count < inputs.count_files() + inputs.count_files(videos=True)
            and self._find_orphans()
        ):
            self._hash_new_inputs()
            self._match_by_content(same_name=True)
            self._match_by_directory()
            self._match_by_content(same_name=False)

    def close(self) -> None:
        self._database.close()

    def get_new_source(self, source: str) -> str | None:
        query = "select new_path from renames where old_path = ?"
        row = self._execute(query, (encode_blob(source),)).fetchone()
        return decode_blob(row[0]) if row else None

    def _find_orphans(self) -> bool:
        """Index the records whose files are no longer at their paths. False if there are none."""
        resolve_directory = lru_cache(256)(os.path.realpath)
        orphan_count = 0
        for source, fingerprint, *_ in self._results.list_records():
            path = Path(source)
            if not path.is_absolute() or self._inputs.contains(source):
                continue
            # A renamed directory may have left a symbolic link under its old name.
            if _is_missing(path) or resolve_directory(path.parent) != str(path.parent):
                row = encode_blob(source[::-1]), split_fingerprint(fingerprint)[1]
                self._execute("insert into orphans values (?, ?)", row)
                orphan_count += 1
        return orphan_count > 0

    def _hash_new_inputs(self) -> None:
        files = chain(self._inputs.list_files(), self._inputs.list_files(videos=True))
        for path, _ in show_progress(files, "Checking for renamed files", "files"):
            if self._results.get_record(str(path)):
                continue
            try:
                content_hash = hash_file(path)
            except MaskrtError:  # reported when it is segmented
                content_hash = None
            if content_hash != UNHASHED:
                self._execute(
                    "insert into new_inputs values (?, ?)", (encode_blob(path), content_hash)
                )

    def _list_unmatched_inputs(self) -> Iterator[tuple[str, str | None]]:
        # Longest first, so that a.png does not take the results of an identical deep/a.png.
        query = "select * from new_inputs order by length(path) desc, path"
        for path, content_hash in self._execute(query):
            if not self._execute("select 1 from renames where new_path = ?", (path,)).fetchone():
                yield decode_blob(path), content_hash

    def _match_by_content(self, same_name: bool) -> None:
        """Of several orphans with the same content, take the one with the most similar path."""
        query = (
            "select reversed_path from orphans where content_hash = ? and reversed_path {} ?"
            " order by reversed_path {} limit 1"
        )
        queries = query.format(">=", "asc"), query.format("<", "desc")
        for path, content_hash in self._list_unmatched_inputs():
            key = content_hash, encode_blob(path[::-1])
            rows = chain.from_iterable(self._execute(query, key) for query in queries)
            candidates = [decode_blob(row[0])[::-1] for row in rows]
            common_count, old_path = max(
                ((_count_common_parts(old, path), old) for old in candidates), default=(0, "")
            )
            if old_path and (common_count or not same_name):
                self._add_rename(old_path, path)

    def _match_by_directory(self) -> None:
        """Match the edited and unreadable files of a renamed directory by relative path.

        Most of its files must be unchanged: two unrelated directories can share names and a file.
        """
        unchanged_counts: Counter[tuple[Path, Path]] = Counter()
        for row in self._execute("select * from renames"):
            old_path, new_path = map(decode_blob, row)
            if count := _count_common_parts(old_path, new_path):
                old_root, new_root = (Path(*Path(p).parts[:-count]) for p in (old_path, new_path))
                unchanged_counts[old_root, new_root] += 1
        old_roots = {new: old for (old, new), _ in reversed(unchanged_counts.most_common())}

        def list_pairs() -> Iterator[tuple[str, str, tuple[Path, Path], bool]]:
            query = "select content_hash from orphans where reversed_path = ?"
            for path, content_hash in self._list_unmatched_inputs():
                if root := next(filter(old_roots.__contains__, Path(path).parents), None):
                    old_path = str(old_roots[root] / Path(path).relative_to(root))
                    if row := self._execute(query, (encode_blob(old_path[::-1]),)).fetchone():
                        yield old_path, path, (old_roots[root], root), bool(content_hash and row[0])

        edited_counts = Counter(roots for _, _, roots, edited in list_pairs() if edited)
        for old_path, new_path, roots, _ in list_pairs():
            if unchanged_counts[roots] > edited_counts[roots]:
                self._add_rename(old_path, new_path)

    def _add_rename(self, old_path: str, new_path: str) -> None:
        self._execute("delete from orphans where reversed_path = ?", (encode_blob(old_path[::-1]),))
        self._execute(
            "insert into renames values (?, ?)", (encode_blob(old_path), encode_blob(new_path))
        )
        record = self._results.get_record(old_path)
        assert record is not None
        is_video = self._inputs.is_video(new_path)
        self.recipe_counts[split_fingerprint(record.fingerprint)[0], is_video] += 1
        self.rename_count += 1


def _is_missing(path: Path) -> bool:
    """False also where that cannot be determined, as below an unreadable directory."""
    try:
        path.stat()
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _count_common_parts(first_path: str, second_path: str) -> int:
    """Return the number of trailing components that the paths share."""
    pairs = zip(Path(first_path).parts[:0:-1], Path(second_path).parts[:0:-1], strict=False)
    count = 0
    for first, second in pairs:
        if first != second:
            break
        count += 1
    return count
