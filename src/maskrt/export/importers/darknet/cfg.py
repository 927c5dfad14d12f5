"""Parses a Darknet cfg into sections, keeping line numbers for error messages."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from maskrt.core.errors import MaskrtError

T = TypeVar("T", int, float)


@dataclass
class Section:
    file_name: str
    line_number: int
    kind: str
    # The (line number, value) of every occurrence of each key.
    entries: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    read_keys: set[str] = field(default_factory=set)

    def make_error(self, message: str, key: str = "") -> MaskrtError:
        line = self.entries[key][0][0] if key in self.entries else self.line_number
        return MaskrtError(f"{self.file_name}, line {line}: {message}")

    def get_text(self, key: str, default: str | None = None) -> str:
        self.read_keys.add(key)
        if key not in self.entries:
            if default is None:
                raise self.make_error(f"[{self.kind}] requires `{key}`")
            return default
        (_, value), *duplicates = self.entries[key]
        for line, duplicate in duplicates:
            if duplicate != value:
                raise self.make_error(
                    f"{key} is {value} here and {duplicate} on line {line}; keep one", key
                )
        return value

    def get_numbers(
        self, key: str, number_type: Callable[[str], T], default: str | None = None
    ) -> list[T]:
        text = self.get_text(key, default)
        try:
            values = [number_type(part) for part in text.rstrip(", ").split(",")]
            if all(math.isfinite(value) and abs(value) < 2**31 for value in values):
                return values
        except (ValueError, OverflowError):
            pass
        expected = "integers" if number_type is int else "numbers"
        raise self.make_error(f"{key} must be {expected}, got {text!r}", key)

    def get_number(
        self,
        key: str,
        number_type: Callable[[str], T],
        default: T | None = None,
        minimum: float = 0,
    ) -> T:
        values = self.get_numbers(key, number_type, None if default is None else str(default))
        if len(values) != 1 or values[0] < minimum:
            raise self.make_error(
                f"{key} must be one number of at least {minimum}, got {self.get_text(key)!r}", key
            )
        return values[0]


def parse_cfg(text: str, file_name: str) -> list[Section]:
    sections: list[Section] = []
    for line_number, raw_line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        line = re.split("[#;]", raw_line, maxsplit=1)[0].strip()
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(file_name, line_number, line[1:-1].strip()))
        elif "=" in line and sections:
            key, _, value = line.partition("=")
            sections[-1].entries.setdefault(key.strip(), []).append((line_number, value.strip()))
        else:
            expected = "[a section] or key=value" if sections else "[net]"
            raise MaskrtError(
                f"{file_name}, line {line_number}: expected {expected}, got {line[:60]!r}"
            )
    if not sections or sections[0].kind not in ("net", "network"):
        raise MaskrtError(f"{file_name} does not start with [net]; expected a Darknet cfg")
    return sections
