"""What YOLOv5, Ultralytics and RF-DETR record about a model in its ONNX metadata."""

import ast
from collections.abc import Mapping
from typing import Any

import msgspec
import onnx

_RFDETR_KEY = "rfdetr_inference"


class Metadata(msgspec.Struct):
    task: str = "detect"
    names: Mapping[int, str] = {}  # by class ID; RF-DETR leaves some IDs without a name
    size: tuple[int, int] | None = None  # (height, width)
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None


class _RfDetrMetadata(msgspec.Struct):
    task: str
    means: tuple[float, float, float]
    stds: tuple[float, float, float]
    class_id_to_name: dict[int, str] = {}


def read_metadata(model: onnx.ModelProto) -> Metadata:
    """Entries that cannot be parsed are ignored, since any tool may write these keys."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    try:
        rfdetr = msgspec.json.decode(entries[_RFDETR_KEY], type=_RfDetrMetadata)
        return Metadata(rfdetr.task, rfdetr.class_id_to_name, None, rfdetr.means, rfdetr.stds)
    except (KeyError, msgspec.DecodeError, RecursionError):
        pass
    names = _parse_literal(entries.get("names", ""), dict[int, Any] | list[Any]) or {}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return Metadata(
        entries.get("task", "detect"),
        {class_id: str(name) for class_id, name in pairs},
        _parse_literal(entries.get("imgsz", ""), tuple[int, int]),
    )


def _parse_literal(text: str, expected_type: Any) -> Any:
    try:
        return msgspec.convert(ast.literal_eval(text), expected_type)
    except (SyntaxError, ValueError, TypeError, RecursionError, msgspec.ValidationError):
        return None
