"""Committing results to an output directory, so that none is lost or duplicated.

A source without results is written in place. A source with results is written to a staging
directory, and `commit` moves it into place if it is complete. `commit` is idempotent, and runs
again on open, so a process may be killed at any point.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from maskrt.core.errors import MaskrtError
from maskrt.core.files import compute_sha256, resolve_directories, write_atomically
from maskrt.core.scratch import encode_blob, open_scratch_database
from maskrt.core.threads import defer_signals
from maskrt.jobs.identity import split_fingerprint
from maskrt.jobs.result_file import LIVE_OWNER, Record, ResultFile, encode_line, get_owner
from maskrt.media.file_discovery import Listing
from maskrt.media.outputs.results import Line

RESULTS = "results.jsonl"
STAGING = ".maskrt-staging"
_MAX_STEM_LENGTH = 60  # with a suffix, within 255 bytes in any encoding


class Writer(NamedTuple):
    """The destination of one source's results."""

    directory: Path
    append_line: Callable[[Line], None]
    staged: bool

    def write(self, line: Line, files: Mapping[str, bytes]) -> None:
        """In place, the line goes first: a missing file is detected on resume, and an unlisted
        one is not. In staging it goes last, because it makes the files eligible for commit."""
        if not self.staged:
            self.append_line(line)
        if "cutouts" in line:
            (self.directory / line["cutouts"]).mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            path = self.directory / name
            if self.staged:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            else:
                with write_atomically(path) as partial_path:
                    partial_path.write_bytes(data)
        if self.staged:
            self.append_line(line)


class ResultStore:
    """Used from one thread. No file in `inputs` is overwritten or deleted."""

    def __init__(self, directory: Path, inputs: Listing) -> None:
        self.directory = directory
        self._inputs = inputs
        self._staging = directory / STAGING
        self._staged_files = directory / STAGING / "files"
        self._results: ResultFile | None = None
        self._staged: ResultFile | None = None
        self._counters = open_scratch_database(
            "create table counters (stem primary key, count) without rowid"
        )

    @property
    def results(self) -> ResultFile:
        """results.jsonl, indexed on first use and again after it is rewritten."""
        self._results = self._results or ResultFile(self.directory / RESULTS)
        return self._results

    def close(self) -> None:
        for resource in (self._counters, self._staged, self._results):
            if resource:
                resource.close()

    def get_intact_kinds(self, source: str) -> set[str]:
        """Return the kinds of output that `source` has, with no file missing."""
        kinds = set()
        incomplete_kinds = set()
        for kind, name in self.results.list_files(source):
            kinds.add(kind)
            if not (self.directory / name).exists():
                incomplete_kinds.add(kind)
        return kinds - incomplete_kinds

    def reserve_stem(self, owner: str, name: Path, suffixes: Sequence[str]) -> str:
        """Return a stem that, with each of `suffixes`, is unused or belongs to `owner`."""

        def is_available(candidate: str) -> bool:
            existing = self.results.find_file(candidate)
            if owner != LIVE_OWNER and existing == (owner, candidate):
                return not self._is_input(candidate)
            return not existing and not os.path.lexists(self.directory / candidate)

        previous = None if owner == LIVE_OWNER else self.results.get_stem(owner)
        default = name.with_name(name.name[:_MAX_STEM_LENGTH]).as_posix()
        stems = chain([previous] if previous else [], [default], self._number_stems(default))
        stem = next(s for s in stems if all(is_available(s + suffix) for suffix in suffixes))
        self.results.reserve_names(owner, [stem + suffix for suffix in suffixes])
        return stem

    def open_writer(self, owner: str) -> Writer:
        """Call once for each source, before its first line."""
        if not self.results.get_record(owner):
            return Writer(self.directory, self._append_line, staged=False)
        if not self._staged:
            self._staging.mkdir(exist_ok=True)
            self._staged = ResultFile(self._staging / RESULTS)
        return Writer(self._staged_files, self._staged.append_line, staged=True)

    def accept_incomplete(self, source: str) -> bool:
        """Offer the staged frames of a damaged or interrupted video. False if they are rejected.

        They replace only incomplete results: those with no more frames, or of other content.
        """
        earlier = self.results.get_record(source)
        staged = self._staged.get_record(source) if self._staged else None
        if not earlier or not staged or earlier.complete:
            return False
        old_hash, new_hash = (split_fingerprint(r.fingerprint)[1] for r in (earlier, staged))
        if staged.line_count < earlier.line_count and old_hash in ("", new_hash):
            return False
        self._get_marker_path(source).touch()
        return True

    def rename_sources(self, get_new_source: Callable[[str], str | None]) -> None:
        def rename_line(line: Line, text: bytes) -> bytes:
            new_source = get_new_source(get_owner(line))
            return encode_line(line | {"source": new_source}) if new_source else text

        with defer_signals():
            self._replace_results(
                self._write_draft(rename_line(*entry) for entry in self.results.read_lines())
            )
            self.commit()

    def commit(self) -> None:
        """Replace earlier results with the staged ones that are eligible, and discard the rest.

        Every staged `Writer` from before the call is invalid after it.
        """
        with defer_signals():
            if not self._staged and (self._staging / RESULTS).exists():
                self._staged = ResultFile(self._staging / RESULTS)
            if self._staged:
                self._commit_staged(self._staged)
                self._staged.close()
                self._staged = None
                (self._staging / RESULTS).unlink()
            elif self._results and self._results.has_superseded_lines:
                self._replace_results(
                    self._write_draft(text for _, text in self._results.read_lines())
                )
            if self._staging.exists():
                shutil.rmtree(self._staging)

    def _append_line(self, line: Line) -> None:
        self.results.append_line(
            line
        )  # not bound earlier: a live source's writer outlasts a commit

    def _commit_staged(self, staged: ResultFile) -> None:
        def is_eligible(record: Record | None) -> bool:
            return record is not None and (
                record.complete or self._get_marker_path(record.source).exists()
            )

        def select_lines(results: ResultFile, eligible: bool) -> Iterator[bytes]:
            for line, text in results.read_lines():
                if is_eligible(staged.get_record(get_owner(line))) == eligible:
                    yield text

        if not any(map(is_eligible, staged.list_records())):
            return
        # The draft needs disk space, so it is written before any earlier file is touched.
        draft_path = self._write_draft(
            chain(select_lines(self.results, False), select_lines(staged, True))
        )
        for record in filter(is_eligible, staged.list_records()):
            for _, name in staged.list_files(record.source):
                self._move_staged_file(name)
            for _, name in self.results.list_files(record.source):
                if not staged.find_file(name) and not self._is_input(name):
                    _remove_output(self.directory / name)
        self._replace_results(draft_path)

    def _move_staged_file(self, name: str) -> None:
        staged_path = self._staged_files / name
        path = self.directory / name
        if staged_path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
        elif staged_path.exists():  # otherwise an interrupted commit has moved it
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged_path, path)  # a subdirectory may be on another file system

    def _write_draft(self, lines: Iterator[bytes]) -> Path:
        self._staging.mkdir(exist_ok=True)
        draft_path = self._staging / "draft.jsonl"
        with draft_path.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        return draft_path

    def _replace_results(self, draft_path: Path) -> None:
        self.results.close()
        self._results = None
        draft_path.replace(self.directory / RESULTS)

    def _get_marker_path(self, source: str) -> Path:
        return self._staging / f"{compute_sha256(encode_blob(source))}.accepted"

    def _is_input(self, name: str) -> bool:
        return self._inputs.overlaps(resolve_directories(self.directory / name))

    def _number_stems(self, stem: str) -> Iterator[str]:
        """Yield STEM-2, STEM-3 and so on, continuing from the last search for `stem`."""
        key = encode_blob(stem.casefold())
        execute = self._counters.execute
        (count,) = execute("select count from counters where stem = ?", (key,)).fetchone() or (1,)
        while True:
            count += 1
            execute("replace into counters values (?, ?)", (key, count))
            yield f"{stem}-{count}"


def _remove_output(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # it contains a file of the user's
            path.rmdir()
    else:
        path.unlink(missing_ok=True)


@contextmanager
def open_store(directory: Path, inputs: Listing) -> Iterator[ResultStore]:
    """Lock `directory`, and commit on entry (after a killed process) and on any exit."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".maskrt.lock").acquire(timeout=0)
    except Timeout as error:
        raise MaskrtError(
            f"another maskrt is writing to {directory}; wait, or use another output directory"
        ) from error
    with lock, closing(ResultStore(directory, inputs)) as store:
        store.commit()
        try:
            yield store
        finally:
            store.commit()
