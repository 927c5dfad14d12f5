import json
import re
from pathlib import Path
from typing import Any

import click

from maskrt.cli.options import PATH, dataset_options, model_options
from maskrt.core.errors import MaskrtError


@click.command("eval")
@dataset_options("images", "annotations")
@click.option("--json", "report_path", type=PATH, help="Also write the metrics, in 0..1, here.")
@model_options(conf=None)
def eval_command(
    images: Path,
    annotations: Path,
    mapping: dict[str, str],
    report_path: Path | None,
    **settings: Any,
) -> None:
    """Measure accuracy.

    COCO, YOLO or Pascal VOC annotations give box and mask AP, with --conf at 0.005 by default. A
    directory of masks gives saliency metrics and AP^r, with the model's own --conf.
    """
    from maskrt.api import load, open_bundle
    from maskrt.benchmarks.accuracy import get_default_conf, read_ground_truth
    from maskrt.core.files import write_atomically

    check_report_target(report_path, "eval", rb'\{\s*"settings":')
    manifest = open_bundle(settings["model"]).manifest
    if settings["conf"] is None:
        settings["conf"] = get_default_conf(annotations, manifest.default_conf)
    ground_truth = read_ground_truth(
        manifest, images, annotations, mapping, settings.get("classes")
    )
    metrics = ground_truth.evaluate(load(**settings))
    print_metrics(metrics)
    if report_path:
        with write_atomically(report_path) as temporary_path:
            temporary_path.write_text(
                json.dumps({"settings": settings, **metrics}, indent=2) + "\n"
            )


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print AP in per cent and the other metrics in 0..1, as papers report them."""
    click.echo(f"{metrics['images']} images")
    for group, values in metrics.items():
        if isinstance(values, dict):
            cells = (
                f"{name} "
                + (
                    "-"
                    if value is None
                    else f"{100 * value:.1f}"
                    if name.startswith("ap")
                    else f"{value:.3f}"
                )
                for name, value in values.items()
            )
            click.echo(f"{group:10} {'  '.join(cells)}")


def check_report_target(path: Path | None, command: str, prefix_pattern: bytes) -> None:
    """Raise unless `path` is writable and is new, empty, or starts with `prefix_pattern`."""
    if path is None:
        return
    from maskrt.core.files import require_creatable

    if path.is_file():
        with path.open("rb") as file:
            if not (prefix := file.read(256)) or re.match(prefix_pattern, prefix):
                return
    if path.exists():
        raise MaskrtError(
            f"{path} exists and is not a report of maskrt {command}; pass another path"
        )
    require_creatable(path)
