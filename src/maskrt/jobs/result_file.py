"""A results.jsonl file, with an index of its sources and of the output files that it names."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from maskrt.core.errors import MaskrtError
from maskrt.core.scratch import decode_blob, encode_blob, open_scratch_database
from maskrt.media.outputs.images import list_output_files
from maskrt.media.outputs.results import Line

# Lines of a source before `first_line` are superseded. A file's `key` is its case-folded name.
# `kind` is null for a reserved name, and `stem` is empty for a file within an output directory.
_SCHEMA = """
create table sources (source primary key, fingerprint, complete, line_count, first_line)
    without rowid;
create table files (key primary key, name, source, kind, stem) without rowid;
create index files_by_source on files (source);
"""
LIVE_OWNER = ""  # owns the lines and files of live sources, which are never replaced


class Record(NamedTuple):
    """A summary of one source's lines."""

    source: str
    fingerprint: str  # empty if no line has one
    complete: bool
    line_count: int


def encode_line(line: Line) -> bytes:
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def get_owner(line: Line) -> str:
    return LIVE_OWNER if "arrived" in line else line["source"]


class ResultFile:
    """Append-only. The index is a temporary database, rebuilt from the file on each open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_superseded_lines = False
        self.last_live_track_ids: dict[str, int] = {}  # the highest ID of each live source
        self._line_count = 0
        self._file = path.open("a+b")
        self._index = open_scratch_database(_SCHEMA)
        try:
            self._build_index()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._index.close()
        self._file.close()

    def append_line(self, line: Line) -> None:
        self._file.write(encode_line(line))
        self._file.flush()
        self._index_line(line)

    def read_lines(self) -> Iterator[tuple[Line, bytes]]:
        """Yield each line that is not superseded, parsed and as stored."""
        query = "select first_line from sources where source = ?"
        with self.path.open("rb") as file:
            # A write that failed may have left part of a line after the indexed ones.
            for index, text in enumerate(islice(filter(bytes.strip, file), self._line_count)):
                line = json.loads(text)
                row = self.has_superseded_lines and self._fetch_row(query, get_owner(line))
                if not row or index >= row[0]:
                    yield line, text

    def get_record(self, source: str) -> Record | None:
        row = self._fetch_row("select * from sources where source = ?", source)
        return _make_record(row) if row else None

    def list_records(self) -> Iterator[Record]:
        return map(_make_record, self._index.execute("select * from sources"))

    def list_files(self, source: str) -> Iterator[tuple[str, str]]:
        """Yield the kind and name of each output of `source`, a directory after its contents."""
        query = "select kind, name from files where source = ? and kind not null order by name desc"
        for kind, name in self._index.execute(query, (encode_blob(source),)):
            yield kind, decode_blob(name)

    def find_file(self, name: str) -> tuple[str, str] | None:
        """Return the owner and exact name of the output that equals `name`, ignoring case."""
        row = self._fetch_row("select source, name from files where key = ?", name.casefold())
        return (decode_blob(row[0]), decode_blob(row[1])) if row else None

    def get_stem(self, source: str) -> str | None:
        row = self._fetch_row("select stem from files where source = ? and stem > x''", source)
        return decode_blob(row[0]) if row else None

    def reserve_names(self, owner: str, names: Sequence[str]) -> None:
        self._index.executemany(
            "insert or ignore into files values (?, ?, ?, null, null)",
            [
                (encode_blob(name.casefold()), encode_blob(name), encode_blob(owner))
                for name in names
            ],
        )

    def _fetch_row(self, query: str, key: str) -> Any:
        return self._index.execute(query, (encode_blob(key),)).fetchone()

    def _build_index(self) -> None:
        self._file.seek(0)
        text = b"\n"
        for line_number, text in enumerate(self._file, start=1):
            try:
                if text.strip():
                    self._index_line(json.loads(text))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                truncated = isinstance(error, ValueError) and not text.endswith(b"\n")
                if not (truncated and b'{"source":"'.startswith(text[:11])):
                    raise MaskrtError(
                        f"line {line_number} of {self.path} is not a maskrt result; "
                        "move the file, or use another output directory"
                    ) from error
                # The last write of a killed process.
                self._file.truncate(self._file.seek(-len(text), os.SEEK_END))
                return
        if not text.endswith(b"\n"):
            self._file.write(b"\n")
            self._file.flush()

    def _index_line(self, line: Line) -> None:
        owner = encode_blob(get_owner(line))
        files = list(list_output_files(line))
        if owner:
            self._index_source(owner, line)
        elif track_ids := [item["track_id"] for item in line["instances"] if item.get("track_id")]:
            last_ids = self.last_live_track_ids
            last_ids[line["source"]] = max(last_ids.get(line["source"], 0), *track_ids)
        self._index.executemany(
            "replace into files values (?, ?, ?, ?, ?)",
            [
                (encode_blob(name.casefold()), encode_blob(name), owner, kind, encode_blob(stem))
                for kind, name, stem in files
            ],
        )
        self._line_count += 1

    def _index_source(self, source: bytes, line: Line) -> None:
        execute = self._index.execute
        complete = "fingerprint" in line
        fingerprint = encode_blob(line.get("fingerprint") or line.get("identity", ""))
        if line["frame"] != 0:
            update = (
                "update sources set line_count = line_count + 1, complete = ?,"
                " fingerprint = max(fingerprint, ?) where source = ?"
            )
            if execute(update, (complete, fingerprint, source)).rowcount:
                return
        row = source, fingerprint, complete, self._line_count
        if not execute("insert or ignore into sources values (?, ?, ?, 1, ?)", row).rowcount:
            # maskrt 0.1.0 appended replacements, and left both copies if it was killed.
            self.has_superseded_lines = True
            execute("replace into sources values (?, ?, ?, 1, ?)", row)
            execute("delete from files where source = ?", (source,))


def _make_record(row: tuple[Any, ...]) -> Record:
    return Record(decode_blob(row[0]), decode_blob(row[1]), bool(row[2]), row[3])
