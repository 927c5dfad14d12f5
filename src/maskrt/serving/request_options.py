"""The options of one request, from its query or from the Open Inference Protocol's parameters."""

import re
from typing import Any, NamedTuple, TypeVar

import msgspec

from maskrt.core.call_options import CallOptions, split_class_names
from maskrt.core.errors import MaskrtError
from maskrt.instances import MaskFormat
from maskrt.runtime.model import Model

T = TypeVar("T")

_MAX_PARAMETERS_BYTES = 16_384
# Standard clients send these, and they have no effect here.
_IGNORED_PARAMETERS = re.compile(r"priority|timeout|content_type|headers|(sequence|triton)_\w+")
_OPTION_TYPES: dict[str, Any] = {
    "conf": float,
    "iou": float,
    "classes": list[str | int],
    "max_instances": int,
    "mask_format": MaskFormat,
}


class RequestOptions(NamedTuple):
    call_options: CallOptions
    mask_format: MaskFormat


def resolve_options(
    model: Model,
    conf: float | None = None,
    iou: float | None = None,
    classes: list[Any] | None = None,
    max_instances: int | None = None,
    mask_format: MaskFormat = "rle",
) -> RequestOptions:
    """None means the server's setting. A string in `classes` may list several, with commas."""
    limit = model.settings.max_instances  # it bounds the time and memory of a request
    if max_instances is not None and not 1 <= max_instances <= limit:
        raise MaskrtError(
            f"max_instances must be from 1 to this server's limit of {limit}, got {max_instances}"
        )
    if classes is not None:
        class_ids = [item for item in classes if not isinstance(item, str)]
        classes = [
            *split_class_names(item for item in classes if isinstance(item, str)),
            *class_ids,
        ]
        if not classes:
            raise MaskrtError("classes is empty; give names or IDs, such as person,car, or omit it")
    return RequestOptions(model.make_options(conf, iou, classes, max_instances), mask_format)


def parse_parameters(text: msgspec.Raw | str) -> dict[str, Any]:
    """Numbers may be strings. The protocol has no list values, so `classes` may be a scalar."""
    if len(text) > _MAX_PARAMETERS_BYTES:
        raise MaskrtError(f"parameters has {len(text)} bytes; the limit is {_MAX_PARAMETERS_BYTES}")
    types = _OPTION_TYPES | {"binary_data_output": bool}
    object_type: Any = dict[str, Any] | None
    parameters = {}
    for name, value in (decode_json(text, object_type, "parameters") or {}).items():
        if name not in types and not _IGNORED_PARAMETERS.fullmatch(name):
            raise MaskrtError(f"no parameter is named {name[:40]!r}; expected {', '.join(types)}")
        if name in types and value is not None:
            value = [value] if name == "classes" and not isinstance(value, list) else value
            try:
                # Not `convert`: msgspec 0.19 raises SystemError there if a float overflows.
                encoded = msgspec.json.encode(value)
                parameters[name] = msgspec.json.decode(encoded, type=types[name], strict=False)
            except msgspec.ValidationError as error:
                raise MaskrtError(f"the parameter {name!r}: {error}") from error
    return parameters


def decode_json(text: Any, value_type: type[T], description: str) -> T:
    try:
        return msgspec.json.decode(text, type=value_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MaskrtError(
            f"cannot read {description} as the Open Inference Protocol's JSON: {error}"
        ) from error
