"""Plots the table under "Accuracy against latency" in docs/figures.md, as docs/latency.png."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SERIES = {  # by the table's second column
    "A preset": {"marker": "o", "color": "#0b6bcb"},
    "Imported": {"marker": "D", "color": "#1a9a5c"},
    "Its own package": {"marker": "x", "color": "#c2410c"},
}


def read_rows() -> list[list[str]]:
    section = (
        (DOCS_DIRECTORY / "figures.md").read_text().partition("## Accuracy against latency")[2]
    )
    lines = dropwhile(lambda line: not line.startswith("|"), section.splitlines())
    table = list(takewhile(lambda line: line.startswith("|"), lines))[2:]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in table]


def main() -> None:
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    rows = read_rows()
    for series, style in SERIES.items():
        points = [(float(ms), float(ap), name) for name, kind, ms, ap, *_ in rows if kind == series]
        axes.scatter(*list(zip(*points, strict=True))[:2], label=series, zorder=2, **style)
        for ms, ap, name in points if series != "Its own package" else []:
            axes.annotate(name, (ms, ap), (0, 7), textcoords="offset points", ha="center", size=8)
    axes.set(xscale="log", xlabel="Milliseconds from a 1080p frame to masks at that size")
    axes.set(ylabel="Mask AP", xticks=[10, 20, 50, 100, 200, 500, 1000])
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(DOCS_DIRECTORY / "latency.png", dpi=110)


if __name__ == "__main__":
    main()
