"""Request and response schemas for the OpenAPI document."""

from typing import Any

from pydantic import BaseModel, Field

from maskrt.instances import MaskFormat


class Options(BaseModel, extra="forbid"):
    """An option that is absent has the value that the server was started with."""

    conf: float | None = Field(None, description="Keep scores above this, from 0 to 1.")
    iou: float | None = Field(None, description="The overlap at which NMS drops a box, 0 to 1.")
    classes: list[str] | None = Field(
        None, description="Keep only these class names or IDs. Repeat it, or use commas."
    )
    max_instances: int | None = Field(None, description="Per image, up to the server's limit.")
    mask_format: MaskFormat = Field("rle", description="COCO's run lengths, or its polygons.")


class SegmentOptions(Options):
    overlay: bool = Field(False, description="Add the image with its instances drawn on it.")


class Mask(BaseModel):
    """COCO's compressed run lengths."""

    size: list[int] = Field(description="Height and width.")
    counts: str


class Instance(BaseModel):
    label: str
    class_id: int
    score: float
    box: list[float] = Field(description="xyxy, in the upright image.")
    mask: Mask | list[list[float]] | None = Field(
        description="With mask_format=polygon, [x1, y1, x2, y2, ...] for each part of the object."
    )


class Line(BaseModel):
    """A line of results.jsonl."""

    source: str
    frame: int
    width: int
    height: int
    overlay: str | None = Field(None, description="A JPEG, as a data: URL.")
    instances: list[Instance]


class Error(BaseModel):
    error: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "400 if it is invalid, 413 if it exceeds a limit"},
    503: {"model": Error, "description": "The queue is full, or the model is still loading"},
}


def _describe_request_body(media_type: str, **content: Any) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: content}}}


IMAGE_BODY = _describe_request_body(
    "application/octet-stream", schema={"type": "string", "format": "binary"}
)
INFERENCE_BODY = _describe_request_body(
    "application/json",
    schema={"type": "object"},
    example={
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [1, 1, 3], "data": [255, 0, 0]}],
        "parameters": {"conf": 0.5, "mask_format": "polygon"},
    },
)
