"""Progress bars, shown on terminals only."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def show_progress(
    items: Iterable[T], description: str, unit: str, total: int | None = None
) -> "tqdm[T]":
    return tqdm(items, desc=description, unit=f" {unit}", total=total, disable=None, leave=False)
