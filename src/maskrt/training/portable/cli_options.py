"""The keyword arguments of click options that the training commands share."""

from pathlib import Path
from typing import Any

import click

INPUT_PAIR: dict[str, Any] = {
    "type": click.Path(exists=True, path_type=Path),
    "nargs": 2,
    "required": True,
}
OUTPUT: dict[str, Any] = {"type": click.Path(path_type=Path), "required": True}
COUNT: dict[str, Any] = {"type": click.IntRange(0), "show_default": True}
