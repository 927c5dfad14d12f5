"""The format of a line of results.jsonl, which is also the server's response."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from maskrt.core.files import StrPath

if TYPE_CHECKING:
    from maskrt.instances import Instances, MaskFormat

Line = dict[str, Any]


def make_result_line(
    source: StrPath,
    instances: Instances,
    extras: Mapping[str, Any],
    mask_format: MaskFormat = "rle",
) -> Line:
    height, width = instances.size
    header = {"source": str(source), "frame": 0, "width": width, "height": height}
    return {**header, **extras, "instances": instances.records(mask_format)}
