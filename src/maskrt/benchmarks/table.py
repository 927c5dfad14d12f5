"""Formats runs as table columns, for the terminal and for the HTML report."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tabulate import SEPARATING_LINE, tabulate

from maskrt.benchmarks.comparison import Change
from maskrt.benchmarks.runs import Run

E_INDEX_NOTE = (
    "E-Index is the backbone's fraction of the time, and AP_E is AP times E-Index. "
    "A slower backbone raises both, so read them together with the latency."
)
_MAX_STAGE_GAP = 0.1
_SPAN_LABELS = {
    "masks": "mask head",
    "nms": "NMS",
    "crf": "CRF",
    "slic": "SLIC",
    "kmeans": "k-means",
}


class Row(NamedTuple):
    name: str
    cells: list[str]
    is_nested: bool = False  # a component of the row above


class Report(NamedTuple):
    baseline: Sequence[Run]
    measured: Sequence[Run]
    changes: Sequence[Change] = ()

    @property
    def runs(self) -> list[Run]:
        return [*self.baseline, *self.measured]

    def get_titles(self) -> list[str]:
        """Return each run's model name, with the attributes that distinguish it from the others."""
        runs = self.runs
        titles = []
        for index, run in enumerate(runs):
            notes = ["baseline"] * (index < len(self.baseline))
            notes += [run.engine] * (len({r.engine for r in runs}) > 1)
            batch_sizes = {r.workload.batch_size for r in runs}
            notes += [f"batch {run.workload.batch_size}"] * (len(batch_sizes) > 1)
            titles.append(", ".join([run.model, *notes]))
        return titles

    def get_titled_changes(self) -> list[tuple[str, Change]]:
        return list(zip(self.get_titles()[len(self.baseline) :], self.changes, strict=False))

    def build_sections(self) -> dict[str, list[Row]]:
        runs = self.runs

        def make_row(
            name: str, template: str, get_value: Callable[[Run], Any], is_nested: bool = False
        ) -> Row:
            values = map(get_value, runs)
            return Row(name, ["-" if v is None else template.format(v) for v in values], is_nested)

        def make_timing_rows() -> Iterator[Row]:
            span_paths = dict.fromkeys(path for run in runs for path in run.parts_ms)
            for stage in dict.fromkeys(name for run in runs for name in run.stages_ms):
                if stage != "post":
                    yield from make_stage_rows(stage, span_paths)
            yield from make_stage_rows("post", span_paths)
            yield from (
                make_span_row(path, f"{path}s, included above")
                for path in span_paths
                if "/" not in path
            )

        def make_stage_rows(stage: str, span_paths: dict[str, None]) -> Iterator[Row]:
            yield make_row(stage, "{:.2f}", lambda r: r.stages_ms.get(stage))
            for path in span_paths:
                parent, _, name = path.partition("/")
                if parent == stage and name:
                    yield make_span_row(path, _SPAN_LABELS.get(name, name))

        def make_span_row(path: str, name: str) -> Row:
            return make_row(name, "{:.2f}", lambda r: r.parts_ms.get(path), is_nested=True)

        def make_percent_getter(field: str) -> Callable[[Run], float | None]:
            return lambda r: getattr(r, field) and 100 * getattr(r, field)

        def make_cold_start_getter(field: str) -> Callable[[Run], float | None]:
            return lambda r: getattr(r.cold_start_ms, field, None)

        sections = {
            "Time per image, ms": [
                *make_timing_rows(),
                make_row("total, untraced", "{:.2f}", lambda r: r.total_ms),
                make_row("the stages' sum is off by", "{:+.1%}", lambda r: r.stage_gap),
            ],
            "Latency of one call, ms": [
                make_row("p50", "{:.2f}", lambda r: r.latency_ms.p50),
                make_row("p90", "{:.2f}", lambda r: r.latency_ms.p90),
                make_row("p99", "{:.2f}", lambda r: r.latency_ms.p99),
                make_row("images per second", "{:.1f}", lambda r: r.throughput),
            ],
            "Efficiency and accuracy": [
                make_row("E-Index", "{:.3f}", lambda r: r.e_index),
                make_row("E-Index, legacy", "{:.3f}", lambda r: r.e_index_legacy),
                make_row("AP", "{:.1f}", make_percent_getter("ap")),
                make_row("AP kind", "{}", lambda r: r.ap_kind, is_nested=True),
                make_row("AP_E", "{:.1f}", make_percent_getter("ap_e")),
                make_row("AP_E, legacy", "{:.1f}", make_percent_getter("ap_e_legacy")),
            ],
            "In a new process": [
                make_row("cold start, ms", "{:,.0f}", make_cold_start_getter("total")),
                make_row("imports", "{:,.0f}", make_cold_start_getter("imports"), is_nested=True),
                make_row("loading", "{:,.0f}", make_cold_start_getter("load"), is_nested=True),
                make_row(
                    "first call", "{:,.0f}", make_cold_start_getter("first_call"), is_nested=True
                ),
                make_row("peak memory, MB", "{:,.0f}", lambda r: r.peak_memory_mb),
                make_row("GPU memory, MB", "{:,.0f}", lambda r: r.gpu_memory_mb),
            ],
            "Set-up": [
                make_row("engine", "{0.engine}, {0.device}", lambda r: r),
                make_row("precision", "{}", lambda r: r.precision),
                make_row("threads", "{}", lambda r: r.threads),
                make_row("count", "{}", lambda r: r.count),
                make_row("clustering", "{}", lambda r: r.clustering),
                make_row("network input", "{0[1]}x{0[0]}", lambda r: r.input_size),
                make_row("frames resized to", "{0[1]}x{0[0]}", lambda r: r.workload.frame_size),
                make_row("batch", "{}", lambda r: r.workload.batch_size),
                make_row("score threshold", "{:g}", lambda r: r.workload.conf),
                make_row("instances per image", "{:.1f}", lambda r: r.instances),
                make_row("calls timed", "{}", lambda r: len(r.latency_ms.calls)),
                make_row("images timed", "{}", lambda r: r.workload.images),
                make_row("images scored", "{}", lambda r: r.accuracy and r.accuracy.get("images")),
            ],
        }
        non_empty = {
            title: [r for r in rows if set(r.cells) != {"-"}] for title, rows in sections.items()
        }
        return {title: rows for title, rows in non_empty.items() if rows}

    def get_notes(self) -> Iterator[str]:
        for title, run in zip(self.get_titles(), self.runs, strict=True):
            if run.e_index is None:
                yield f"{title} has no E-Index: its manifest lacks the backbone's boundaries."
            if run.workload.annotations and run.ap is None:
                yield f"{title} has no AP: the annotations do not distinguish instances."
            if abs(run.stage_gap) > _MAX_STAGE_GAP:
                yield (
                    f"{title}: the sum of the stages differs from the total by "
                    f"{run.stage_gap:+.0%}, so stage times are approximate. The machine was busy, "
                    "or the network is too small to partition."
                )

    def describe_machines(self) -> list[str]:
        """Return one line for each distinct combination of hardware and versions."""
        lines = (
            "; ".join([*run.machine.values(), *(f"{k} {v}" for k, v in run.versions.items())])
            for run in self.runs
        )
        return list(dict.fromkeys(lines))


def format_report(report: Report) -> str:
    lines: list[Any] = []
    for title, rows in report.build_sections().items():
        lines += [SEPARATING_LINE, [title]]
        lines += [
            [
                "  " * (1 + row.is_nested) + _escape_control_characters(row.name),
                *map(_escape_control_characters, row.cells),
            ]
            for row in rows
        ]
    titles = [textwrap.fill(_escape_control_characters(title), 24) for title in report.get_titles()]
    table = tabulate(
        lines[1:],
        ["", *titles],
        disable_numparse=True,
        preserve_whitespace=True,
        colalign=["left"] + ["right"] * len(titles),
    )
    notes = [E_INDEX_NOTE, *report.get_notes(), *report.describe_machines()]
    comparisons = [
        _escape_control_characters(f"{title}: {change}")
        for title, change in report.get_titled_changes()
    ]
    return "\n\n".join(
        [
            table,
            *(textwrap.fill(_escape_control_characters(note), 80) for note in notes),
            *comparisons,
        ]
    )


def _escape_control_characters(text: str) -> str:
    """Escape control characters, so that a name cannot inject terminal escape sequences."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
