"""The Open Inference Protocol, version 2, over HTTP and with its binary tensor extension."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from maskrt.core.errors import MaskrtError
from maskrt.media.outputs.tensors import DTYPES, INPUT_NAME, OUTPUTS, get_output_names
from maskrt.serving.admission import RequestImage
from maskrt.serving.limits import HttpError
from maskrt.serving.request_options import decode_json, parse_parameters

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_LENGTH_PREFIX = struct.Struct("<I")

_Name = Annotated[str, Meta(max_length=256)]
_Count = Annotated[int, Meta(ge=0, lt=2**32)]


class _Parameters(Struct, frozen=True):
    binary_data_size: _Count | None = None  # of an input
    binary_data: bool | None = None  # of an output


class _Input(Struct):
    name: _Name
    datatype: _Name
    shape: Annotated[list[_Count], Meta(max_length=4)]
    data: msgspec.Raw = msgspec.Raw()
    parameters: _Parameters | None = None


class _Output(Struct):
    name: _Name
    parameters: _Parameters | None = None


class _Request(Struct):
    inputs: tuple[_Input]
    id: _Name | None = None
    outputs: list[_Output] | None = None
    parameters: msgspec.Raw = msgspec.Raw(b"null")


class InferenceRequest(NamedTuple):
    images: list[RequestImage]
    outputs: dict[str, bool]  # the requested outputs in order, and whether each is binary
    id: str | None
    options: dict[str, Any]  # for `resolve_options`


def make_model_metadata(name: str, has_masks: bool) -> dict[str, Any]:
    return {
        "name": name,
        "versions": ["1"],
        "platform": "maskrt",
        "inputs": [{"name": INPUT_NAME, "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": output, "datatype": OUTPUTS[output][0], "shape": OUTPUTS[output][1]}
            for output in get_output_names(has_masks)
        ],
    }


def parse_request(
    body: bytes, header_length: str | None, available_outputs: Sequence[str], max_images: int
) -> InferenceRequest:
    """Parse an inference request. `header_length` is the value of JSON_LENGTH_HEADER."""
    json_length = _parse_json_length(header_length, len(body))
    view = memoryview(body)
    request = decode_json(view[:json_length], _Request, "the request")
    options = parse_parameters(request.parameters)
    is_binary_by_default = options.pop("binary_data_output", False)
    outputs = {}
    for output in request.outputs or map(_Output, available_outputs):
        if output.name not in available_outputs:
            expected = ", ".join(available_outputs)
            raise MaskrtError(f"no output is named {output.name!r}; expected {expected}")
        is_binary = (output.parameters or _Parameters()).binary_data
        outputs[output.name] = is_binary_by_default if is_binary is None else is_binary
    images = _parse_images(request.inputs[0], view[json_length:], max_images)
    return InferenceRequest(images, outputs, request.id, options)


def _parse_json_length(header: str | None, size: int) -> int:
    if header is None:
        return size
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= size):
        raise MaskrtError(f"{JSON_LENGTH_HEADER} must be from 0 to {size}, got {header[:40]!r}")
    return int(header)


def _parse_images(tensor: _Input, binary: memoryview, max_images: int) -> list[RequestImage]:
    shape = tensor.shape
    is_encoded = tensor.datatype == "BYTES"
    is_raw_rgb = tensor.datatype == "UINT8" and len(shape) >= 3 and shape[-1] == 3
    if tensor.name != INPUT_NAME or not (is_encoded or is_raw_rgb) or 0 in shape:
        raise MaskrtError(
            f"expected the input {INPUT_NAME!r}, as BYTES [N] of encoded images or as RGB in UINT8 "
            f"[H, W, 3] or [N, H, W, 3]; got {tensor.name!r}, as {tensor.datatype} {shape}"
        )
    count = math.prod(shape if is_encoded else shape[:-3])
    if count > max_images:
        raise HttpError(413, f"request with {count} images exceeds max_queue={max_images}")
    size = (tensor.parameters or _Parameters()).binary_data_size
    if (size is None) == (len(tensor.data) == 0):
        raise MaskrtError("the input needs either data or the parameter binary_data_size")
    if (size or 0) != len(binary):
        raise MaskrtError(
            f"binary_data_size is {size}, but {len(binary)} bytes follow the JSON; "
            f"check it and {JSON_LENGTH_HEADER}"
        )
    if is_encoded and size is None:
        return _parse_json_elements(tensor, bytes)
    if is_encoded:
        return [*_split_binary_elements(binary, count)]
    values = (
        bytes(_parse_json_elements(tensor, Annotated[int, Meta(ge=0, le=255)]))
        if size is None
        else binary
    )
    if len(values) != math.prod(shape):
        raise MaskrtError(f"shape {shape} needs {math.prod(shape)} bytes, got {len(values)}")
    return list(np.frombuffer(values, np.uint8).reshape(count, *shape[-3:]))


def _parse_json_elements(tensor: _Input, value_type: Any) -> list[Any]:
    """Return the elements of a flat or nested JSON tensor. BYTES elements are in base64."""
    # Flattened and counted as text, since parsed nested lists take twenty times the memory.
    flat = bytes(tensor.data).translate(None, b"[]")
    count = flat.count(b",") + 1 if flat.strip() else 0
    if count != math.prod(tensor.shape):
        raise MaskrtError(f"shape {tensor.shape} does not match data of {count} elements")
    return decode_json(b"[%b]" % flat, list[value_type], "the input's data")


def _split_binary_elements(binary: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    offset = 0
    while len(elements) < count and offset + _LENGTH_PREFIX.size <= len(binary):
        start = offset + _LENGTH_PREFIX.size
        offset = start + _LENGTH_PREFIX.unpack_from(binary, offset)[0]
        elements.append(bytes(binary[start:offset]))
    if len(elements) != count or offset != len(binary):
        raise MaskrtError(
            f"the {len(binary)} binary bytes are not {count} elements, "
            "each prefixed with its length as a little-endian uint32"
        )
    return elements


def encode_response(
    model: str, request: InferenceRequest, image_outputs: Sequence[dict[str, list[Any]]]
) -> tuple[bytes, int | None]:
    """Return the response body, and the length of its JSON header if binary data follow."""
    outputs = []
    binary = []
    for name, as_binary in request.outputs.items():
        datatype, (_, *row_shape) = OUTPUTS[name]
        values = list(chain.from_iterable(flat_outputs[name] for flat_outputs in image_outputs))
        shape = [len(values) // math.prod(row_shape), *row_shape]
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        if as_binary:
            binary.append(_pack_tensor(datatype, values))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = values
        outputs.append(output)
    id_field = {} if request.id is None else {"id": request.id}
    json_header = msgspec.json.encode(
        {"model_name": model, "model_version": "1", **id_field, "outputs": outputs}
    )
    return b"".join([json_header, *binary]), len(json_header) if binary else None


def _pack_tensor(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH_PREFIX.pack(len(text)) + text for text in map(str.encode, values))
    return np.array(values, DTYPES[datatype]).tobytes()
