"""Renders the report as a self-contained HTML file with no scripts."""

import base64
import math
from typing import NamedTuple

import jinja2

from maskrt.benchmarks.table import E_INDEX_NOTE, Report
from maskrt.core.tracing import STAGES

_MAX_DOTS = 300


class Axis(NamedTuple):
    """A chart axis from zero to a round number."""

    ticks: list[float]

    @staticmethod
    def from_maximum(value: float) -> "Axis":
        value = value or 1
        unit = 10 ** math.floor(math.log10(value / 5))
        step = next(n * unit for n in (1, 2, 5, 10) if 6 * n * unit >= value)
        return Axis([index * step for index in range(math.ceil(value / step) + 1)])

    def format_position(self, value: float) -> str:
        return f"{100 * value / self.ticks[-1]:.2f}%"


def render_html(report: Report) -> str:
    runs = report.runs
    stages = [{name: ms for name, ms in run.stages_ms.items() if ms is not None} for run in runs]
    max_time_ms = max(
        max(sum(ms.values()), run.total_ms) for ms, run in zip(stages, runs, strict=True)
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        columns=list(zip(report.get_titles(), runs, stages, strict=True)),
        stage_names=STAGES,
        e_index_note=E_INDEX_NOTE,
        time_axis=Axis.from_maximum(max_time_ms),
        call_axis=Axis.from_maximum(1.1 * max(run.latency_ms.p99 for run in runs)),
        ap_axis=Axis.from_maximum(min(115 * max(run.ap or 0 for run in runs), 100)),
        subsample_calls=lambda calls: calls[:: -(-len(calls) // _MAX_DOTS)],
        base64=lambda data: base64.b64encode(data).decode(),
    )
