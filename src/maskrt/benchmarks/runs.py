"""The result of a benchmark run and its JSON format, which docs/benchmarking.md describes."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_text

FORMAT_VERSION = 1

Time = Annotated[float, Meta(ge=0, le=1e12)]
Duration = Annotated[float, Meta(ge=1e-9, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class Workload(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The inputs and settings of a run. Times are comparable only between equal workloads."""

    images: int  # the number of timed images
    digest: str  # hash of their files
    frame_size: tuple[int, int] | None  # (height, width) that they were resized to
    batch_size: int
    conf: float
    iou: float
    max_instances: int
    annotations: str | None  # hash of the annotations
    classes: tuple[int, ...] | None = None  # the class filter


class Latency(Struct, frozen=True):
    p50: Duration
    p90: Duration
    p99: Duration
    calls: Annotated[list[Duration], Meta(min_length=1)]


class ColdStart(Struct, frozen=True):
    total: Time
    imports: Time
    load: Time
    first_call: Time


class Run(Struct, frozen=True, kw_only=True):
    bench_format: int = FORMAT_VERSION
    model: str
    pipeline: str
    precision: str
    device: str
    engine: str
    input_size: tuple[int, int]
    threads: int | None
    count: int | None = None
    clustering: str | None = None
    workload: Workload
    instances: float
    stages_ms: dict[str, Time | None]
    parts_ms: dict[str, Time]
    total_ms: Duration
    stage_gap: float
    noise: Time
    latency_ms: Latency
    throughput: float
    e_index: Fraction | None
    e_index_legacy: Fraction | None
    ap_kind: str | None = None
    ap: Fraction | None = None
    ap_e: Fraction | None = None
    ap_e_legacy: Fraction | None = None
    accuracy: dict[str, Any] | None = None
    cold_start_ms: ColdStart | None = None
    peak_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    machine: dict[str, str]
    versions: dict[str, str]
    date: str
    # JPEGs for the HTML report. They contain users' images, so the JSON omits them.
    overlays: list[bytes] = []

    def __repr__(self) -> str:
        return f"Run({self.model}: {self.total_ms:.2f} ms/image, E-Index {self.e_index})"


def to_json(runs: Sequence[Run]) -> bytes:
    """Encode one run as an object, and several as a list."""
    fields = [msgspec.structs.asdict(run) for run in runs]
    for run_fields in fields:
        del run_fields["overlays"]
    return msgspec.json.format(msgspec.json.encode(fields[0] if len(runs) == 1 else fields)) + b"\n"


def read_runs(path: StrPath) -> list[Run]:
    text = read_text(path)
    try:
        headers = msgspec.json.decode(text, type=_Header | list[_Header])
        headers = headers if isinstance(headers, list) else [headers]
        if (
            version := max((header.bench_format for header in headers), default=0)
        ) > FORMAT_VERSION:
            raise MaskrtError(
                f"{path} has format version {version}, and this maskrt reads up to "
                f"{FORMAT_VERSION}; upgrade maskrt"
            )
        runs = msgspec.json.decode(text, type=Run | Annotated[list[Run], Meta(min_length=1)])
    except (msgspec.DecodeError, RecursionError) as error:
        raise MaskrtError(f"{path} is not a valid `maskrt bench --json` file: {error}") from error
    return runs if isinstance(runs, list) else [runs]


class _Header(Struct):
    bench_format: int
