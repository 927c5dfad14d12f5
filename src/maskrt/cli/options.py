"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from maskrt.core.call_options import split_class_names
from maskrt.runtime.settings import CLUSTERINGS, DEFAULT_MODEL, ENGINES, Settings

PATH = click.Path(path_type=Path)

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _combine_options(*options: Decorator) -> Decorator:
    def apply_options(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _parse_classes(
    context: click.Context, parameter: Any, values: tuple[str, ...]
) -> tuple[str, ...] | None:
    names = split_class_names(values)
    if values and not names:
        raise click.BadParameter("expected class names or IDs, such as person,car")
    return names or None


def model_options(conf: float | None, multiple: bool = False) -> Decorator:
    """Return the options for `maskrt.load`. --model and --engine can be made repeatable."""
    repeat_note = " Repeatable." * multiple
    return _combine_options(
        click.option(
            "-m",
            "--model",
            default=[DEFAULT_MODEL] if multiple else DEFAULT_MODEL,
            multiple=multiple,
            help=f"A preset, a bundle directory or an ONNX file.{repeat_note}",
        ),
        click.option("--device", default="auto", help="auto, cpu or cuda."),
        click.option(
            "--engine",
            type=click.Choice(ENGINES),
            multiple=multiple,
            help=f"The GPU inference engine.{repeat_note}  [default: the best installed]",
        ),
        click.option(
            "--conf",
            type=float,
            default=conf,
            help="Keep scores above this.  [default: the bundle's, or 0.25]",
        ),
        click.option(
            "--classes",
            metavar="A,B",
            multiple=True,
            callback=_parse_classes,
            help="Keep only these class names or IDs.  [default: all]",
        ),
        click.option(
            "--iou", default=Settings.iou, help="USD: the overlap at which NMS drops a box."
        ),
        click.option(
            "--max-instances", default=Settings.max_instances, help="The limit per image."
        ),
        click.option("--threads", type=int, help="Inference threads.  [default: every core]"),
        click.option(
            "--count", type=int, help="MDNN: the number of objects.  [default: predicted]"
        ),
        click.option(
            "--clustering", type=click.Choice(CLUSTERINGS), help="MDNN: spectral is the paper's."
        ),
    )


def _parse_label_mapping(
    context: click.Context, parameter: Any, values: tuple[str, ...]
) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter("expected CATEGORY=LABEL")
    return {
        name.strip(): label.strip() for name, label in (value.split("=", 1) for value in values)
    }


def parse_size(context: click.Context, parameter: Any, value: str | None) -> tuple[int, int] | None:
    """Parse WIDTHxHEIGHT, or the side of a square, into (height, width)."""
    if value is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×]\s*(\d+)\s*)?", value)):
        raise click.BadParameter("expected WIDTHxHEIGHT, such as 608x352, or one number")
    return int(match[2] or match[1]), int(match[1])


map_option = click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=_parse_label_mapping,
    metavar="CATEGORY=LABEL",
    help="Map a category to a model's label; an empty LABEL excludes it. Repeatable.",
)


def dataset_options(*required: str) -> Decorator:
    help_texts = {
        "images": "The directory of images.",
        "annotations": (
            "A COCO JSON file, a YOLO data.yaml, or a directory of YOLO labels, Pascal VOC labels "
            "or masks."
        ),
    }
    path_options = (
        click.option(f"--{name}", type=PATH, required=name in required, help=help_text)
        for name, help_text in help_texts.items()
    )
    return _combine_options(*path_options, map_option)


ray_options = _combine_options(
    click.option("--ray", is_flag=True, help="Run on Ray, in a private cluster on this machine."),
    click.option("--ray-address", metavar="ADDRESS", help="Run on Ray, in the cluster at ADDRESS."),
)

calibration_option = click.option(
    "--calibration",
    type=PATH,
    metavar="DIR",
    help="Representative images, for the accuracy check and INT8 calibration.",
)

bundle_output_options = _combine_options(
    click.option("-o", "--output", type=PATH, required=True, help="The bundle directory to write."),
    click.option("--overwrite", is_flag=True, help="Replace an existing bundle."),
)
