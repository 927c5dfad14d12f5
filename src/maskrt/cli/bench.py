import itertools
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from maskrt.cli.eval import check_report_target
from maskrt.cli.options import PATH, dataset_options, model_options, parse_size
from maskrt.core.errors import MaskrtError

_REPORT_OPTIONS = {"json", "html", "baseline", "saved", "fail_on_regression", "tolerance"}


@click.command()
@model_options(conf=None, multiple=True)
@dataset_options()
@click.option("--batch-size", type=int, multiple=True, default=[1], help="Repeatable.")
@click.option(
    "--frame-size", callback=parse_size, metavar="WxH", help="Resize the images to this first."
)
@click.option("--runs", default=100, help="Calls to time.")
@click.option("--warmup", default=5, help="Untimed warm-up calls; at least one per image.")
@click.option("--cold-start/--no-cold-start", default=True, help="Also measure a cold start.")
@click.option("--json", type=PATH, help="Write the results to this file.")
@click.option("--html", type=PATH, help="Write a report with charts here.")
@click.option("--baseline", type=PATH, help="Saved results to compare with.")
@click.option("--saved", type=PATH, help="Saved results to report instead of measuring.")
@click.option(
    "--fail-on-regression",
    is_flag=True,
    help="Fail if worse than the baseline, or if the measurement is too noisy to tell.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1000),
    default=10,
    help="The largest slowdown, in per cent, that is not a regression.",
)
def bench(
    model: tuple[str, ...],
    engine: tuple[str, ...],
    batch_size: tuple[int, ...],
    json: Path | None,
    html: Path | None,
    baseline: Path | None,
    saved: Path | None,
    fail_on_regression: bool,
    tolerance: float,
    **options: Any,
) -> None:
    """Time every stage, and report E-Index and AP_E.

    Without --images it times the sample images. With --annotations it also reports AP, and measures
    time at the score threshold of `maskrt eval`. Every combination of the models, engines and batch
    sizes is run.
    """
    from maskrt.benchmarks.comparison import check_no_regression, compare_runs
    from maskrt.benchmarks.runs import read_runs, to_json
    from maskrt.benchmarks.table import Report, format_report
    from maskrt.core.files import write_atomically

    if fail_on_regression and not baseline:
        raise MaskrtError("--fail-on-regression needs --baseline, a file that --json wrote")
    output_paths = [path.resolve() for path in (json, html) if path]
    if len(set(output_paths)) < len(output_paths) or (
        baseline and baseline.resolve() in output_paths
    ):
        raise MaskrtError("--json, --html and --baseline must be different files")
    check_report_target(json, "bench", rb'\[?\s*\{\s*"bench_format":')
    check_report_target(html, "bench", rb'(?s).*<meta name="generator" content="maskrt bench">')
    baseline_runs = read_runs(baseline) if baseline else []
    if saved:
        _reject_measurement_options()
        runs = read_runs(saved)
    else:
        from maskrt.api import open_bundle
        from maskrt.benchmarks import harness
        from maskrt.benchmarks.accuracy import read_ground_truth
        from maskrt.core.labels import resolve_class_ids

        # Reject an invalid name or label before the first model is measured.
        images, annotations, classes = map(options.get, ("images", "annotations", "classes"))
        for name in model[1:]:
            manifest = open_bundle(name).manifest
            if classes is not None:
                resolve_class_ids(classes, manifest.labels)
            if images and annotations:
                read_ground_truth(manifest, images, annotations, options["mapping"], classes)
        runs = [
            harness.bench(name, engine=engine_name, batch_size=size, **options)
            for name, engine_name, size in itertools.product(model, engine or [None], batch_size)
        ]
    if json:
        with write_atomically(json) as temporary_path:
            temporary_path.write_bytes(to_json(runs))
    report = Report(
        baseline_runs,
        runs,
        compare_runs(baseline_runs, runs, tolerance / 100) if baseline_runs else (),
    )
    click.echo(format_report(report))
    if html:
        from maskrt.benchmarks import page

        with write_atomically(html) as temporary_path:
            temporary_path.write_text(page.render_html(report), "utf-8")
    if fail_on_regression:
        check_no_regression(report.changes)


def _reject_measurement_options() -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in _REPORT_OPTIONS and source is ParameterSource.COMMANDLINE:
            raise MaskrtError(f"--saved measures nothing; omit {option.opts[-1]}")
