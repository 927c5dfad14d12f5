"""The schema of a bundle's manifest.json."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from maskrt.core.errors import MaskrtError

FORMAT_VERSION = 2
MAX_INPUT_SIDE = 4096
DEFAULT_CONF = 0.25
DEFAULT_PAD_VALUE = 128  # Darknet pads with 0.5

# No directory part, so that a manifest cannot refer to a file outside its bundle.
FileName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z")]
Side = Annotated[int, Meta(ge=1, le=MAX_INPUT_SIDE)]


class Record(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Unknown fields are rejected, because ignoring one could silently change results."""


class Tensor(Record, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string names a dynamic dimension


class Graph(Record, frozen=True):
    file: FileName
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    # `file` is always FP32. These are the per-device variants in the bundle's precision.
    forms: dict[Literal["cpu", "gpu"], FileName] = {}

    def get_file_name(self, variant: Literal["cpu", "gpu"] | None) -> str:
        return self.forms.get(variant, self.file) if variant else self.file


class Preprocessing(Record, frozen=True):
    """How an image is converted to the first graph's uint8 input. The graph normalises it."""

    height: Side
    width: Side
    channels: Literal[1, 3] = 3
    letterbox: bool = False
    pad_value: Annotated[int, Meta(ge=0, le=255)] = DEFAULT_PAD_VALUE
    anchor: Literal["centre", "top_left"] = "centre"  # of a letterboxed image
    rounding: Literal["down", "nearest"] = "down"  # of a letterboxed image's shorter side
    # If set, the graph accepts any height and width that are multiples of it, up to those above.
    stride: Side | None = None

    def __post_init__(self) -> None:
        if self.stride and (self.height % self.stride or self.width % self.stride):
            raise ValueError(
                f"height {self.height} and width {self.width} must be multiples of "
                f"stride {self.stride}"
            )


_FORMAT_2_PREPROCESSING_DEFAULTS = {
    name: getattr(Preprocessing(1, 1), name)
    for name in ("pad_value", "anchor", "rounding", "stride")
}


class Tap(Record, frozen=True):
    """A feature map that a head may read, as (batch, height, width, channels)."""

    name: str  # as an output of the network and an input of the head
    source: str  # the channels-first tensor that it is made from
    stride: int
    height: int
    width: int
    channels: int


class Origin(Record, frozen=True):
    """The provenance of some of the weights."""

    name: str
    licence: str = "unknown"
    sha256: str | None = None
    source: str | None = None


class CrfSettings(Record, frozen=True):
    """A dense CRF's settings; the defaults are the MDNN paper's. Widths are standard deviations."""

    iterations: Annotated[int, Meta(ge=0, le=100)] = 5
    appearance_weight: float = 30
    position_width: float = 61  # θα, in pixels
    colour_width: float = 13  # θβ, in levels of 255
    smoothness_weight: float = 30
    smoothness_width: float = 1  # θγ, in pixels


class SalientSettings(Record, frozen=True):
    """Post-processing settings of an MDNN bundle."""

    first_count: Literal[0, 1]  # the object count that index 0 of `counts` represents
    # `boxes` requires features that predict each pixel's object box, in per cent.
    clustering: Literal["spectral", "boxes"]
    crf: CrfSettings = CrfSettings()


class AccuracyCheckResult(Record, frozen=True):
    """The accuracy check's result, against FP32."""

    subject: str
    status: Literal["passed", "unverified", "failed"]
    images: int
    instances: int
    figures: dict[str, float]


class Manifest(Record, frozen=True, kw_only=True):
    format_version: int = 1  # always the lowest that can store this manifest
    pipeline: Literal["usd", "mdnn"]
    labels: Annotated[tuple[str, ...], Meta(min_length=1)]
    preprocessing: Preprocessing
    graphs: dict[str, Graph]
    files: dict[FileName, str]  # every other file in the bundle, with its SHA-256
    nms: bool = True  # false for a detector trained to predict one box per object
    taps: tuple[Tap, ...] = ()
    stage_ends: dict[str, tuple[str, ...]] = {}  # the tensors at which pre, backbone and neck end
    origins: tuple[Origin, ...] = ()
    salient: SalientSettings | None = None
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    float_layers: tuple[str, ...] = ()  # excluded from INT8 quantisation as too sensitive
    checks: tuple[AccuracyCheckResult, ...] = ()
    conf: Annotated[float, Meta(ge=0, le=1)] | None = None  # replaces DEFAULT_CONF

    def __post_init__(self) -> None:
        if (self.pipeline == "mdnn") != (self.salient is not None):
            raise ValueError("`salient` must be set if and only if `pipeline` is mdnn")
        for graph in self.graphs.values():
            if unhashed := {graph.file, *graph.forms.values()} - self.files.keys():
                raise ValueError(f"{min(unhashed)} has no hash under `files`")
            names = {tensor.name for tensor in graph.outputs}
            if "prototypes" in names and "coefficients" not in names:
                raise ValueError(f"{graph.file} outputs `prototypes` but no `coefficients`")
            for tensor in graph.outputs:
                if tensor.name == "scores" and tensor.shape[1:2] != (len(self.labels),):
                    raise ValueError(
                        f"{len(self.labels)} labels do not match scores of shape {tensor.shape}"
                    )
        msgspec.structs.force_setattr(self, "format_version", self._to_fields()["format_version"])

    @property
    def default_conf(self) -> float:
        return DEFAULT_CONF if self.conf is None else self.conf

    @property
    def is_segmenter(self) -> bool:
        """Whether the detector graph outputs masks itself, with no head."""
        outputs = self.graphs["detector"].outputs if "detector" in self.graphs else ()
        return any(tensor.name in ("prototypes", "mask_logits") for tensor in outputs)

    @property
    def gives_masks(self) -> bool:
        return self.pipeline == "mdnn" or "head" in self.graphs or self.is_segmenter

    @property
    def tap_graph_role(self) -> str:
        """The role of the graph that contains the taps."""
        return "detector" if self.pipeline == "usd" else "trunk"

    @property
    def supports_batches(self) -> bool:
        return all(
            tensor.shape[:1] != (1,) for graph in self.graphs.values() for tensor in graph.inputs
        )

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self._to_fields())) + b"\n"

    def _to_fields(self) -> dict[str, Any]:
        """Format 2's fields are omitted at their defaults.

        A bundle that uses none then keeps its bytes, which job recipes hash, and stays format 1.
        """
        fields = msgspec.to_builtins(self)
        is_format_2 = self.is_segmenter
        for record, defaults in (
            (fields, {"conf": None}),
            (fields["preprocessing"], _FORMAT_2_PREPROCESSING_DEFAULTS),
        ):
            for name, default in defaults.items():
                if record[name] == default:
                    del record[name]
                else:
                    is_format_2 = True
        return {**fields, "format_version": 2 if is_format_2 else 1}

    @staticmethod
    def from_json(text: str, source_name: str) -> Manifest:
        try:
            version = msgspec.json.decode(text, type=_VersionHeader).format_version
            if version > FORMAT_VERSION:
                raise MaskrtError(
                    f"{source_name} has format version {version}, and this maskrt reads up to "
                    f"{FORMAT_VERSION}; upgrade maskrt"
                )
            return msgspec.json.decode(text, type=Manifest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise MaskrtError(
                f"{source_name} is damaged: {error}; copy or export it again"
            ) from error


class _VersionHeader(Struct):
    format_version: Annotated[int, Meta(ge=1)]
