import logging
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from maskrt.cli.eval import print_metrics
from maskrt.cli.export import check_and_write
from maskrt.cli.label import read_training_set
from maskrt.cli.options import PATH, bundle_output_options, dataset_options, parse_size
from maskrt.core.errors import MaskrtError, require_extra
from maskrt.training.options import (
    DICTIONARY_METHODS,
    FEATURE_HEADS,
    HEAD_KINDS,
    SAM,
    PaperOptions,
    SalientOptions,
    UsdOptions,
)

if TYPE_CHECKING:
    from maskrt.runtime.bundle import Bundle

log = logging.getLogger(__name__)

T = TypeVar("T", UsdOptions, SalientOptions, PaperOptions)

PAPER_MODEL = "mdnn-paper"


@click.command()
@click.argument("bundle")
@dataset_options("images")
@bundle_output_options
@click.option(
    "--epochs",
    type=int,
    help=f"[default: USD {UsdOptions.epochs}, mdnn {SalientOptions.epochs}, "
    f"{PAPER_MODEL} {PaperOptions.epochs}]",
)
@click.option("--seed", type=int, help="The random seed.  [default: 0]")
@click.option("--views", type=int, help="USD, mdnn: random crops of each image.")
@click.option(
    "--cache-gb",
    type=float,
    help="The size limit of the feature cache.  "
    f"[default: USD {UsdOptions.cache_gb}, mdnn {SalientOptions.cache_gb}]",
)
@click.option(
    "--head",
    type=click.Choice(HEAD_KINDS),
    help="USD: train a fast head on the detector's features in the whole box (default), or at its "
    "centre as the paper does; or fine-tune a pretrained portable head, which needs fewer images.",
)
@click.option(
    "--dictionary",
    type=click.Choice(DICTIONARY_METHODS),
    help=f"USD: how atoms are computed.  [default: {UsdOptions.dictionary}]",
)
@click.option(
    "--atoms", type=int, help="USD: coefficients for each object.  [default: 256 for dct, else 32]"
)
@click.option("--width", type=int, help=f"USD: the head's channels.  [default: {UsdOptions.width}]")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="USD: shorten training to this duration."
)
@click.option(
    "--shards",
    type=PATH,
    help="USD: more images, from `python -m maskrt.training.portable label`.",
)
@click.option("--sam", metavar="NAME", help=f"USD: the model that labels masks.  [default: {SAM}]")
@click.option(
    "--labels", type=PATH, help="USD: where SAM's masks are saved.  [default: OUTPUT.labels]"
)
@click.option(
    "--objects",
    type=PATH,
    nargs=2,
    metavar="IMAGES ANNOTATIONS",
    help="mdnn: additional instances to learn to separate; they need not be salient.",
)
@click.option(
    "--checkpoints",
    type=PATH,
    help=f"{PAPER_MODEL}: the checkpoint directory.  [default: OUTPUT.checkpoints]",
)
@click.option("--dsn", type=PATH, help=f"{PAPER_MODEL}: initial weights.  [default: ImageNet's]")
@click.option("--dfcn", type=PATH, help=f"{PAPER_MODEL}: initial weights.  [default: random]")
@click.option(
    "--size",
    callback=parse_size,
    metavar="SIDE",
    help=f"{PAPER_MODEL}: the input size.  [default: 340]",
)
def fit(
    bundle: str,
    images: Path,
    annotations: Path | None,
    output: Path,
    overwrite: bool,
    **options: Any,
) -> None:
    """Train on your own images.

    BUNDLE is a USD bundle or preset, whose detector gets a dictionary and a head; where there are
    no masks, SAM predicts them. It can also be mdnn, to retrain that preset's heads, or mdnn-paper,
    to train DSN and DFCN end to end.
    """
    from maskrt.api import open_bundle
    from maskrt.runtime.bundle import validate_output_directory

    option_values = {name: value for name, value in options.items() if value not in (None, {})}
    validate_output_directory(output, overwrite)
    with require_extra("train"):
        import onnxscript  # noqa: F401 (PyTorch would import it only after training)

        base_bundle = None if bundle == PAPER_MODEL else open_bundle(bundle)
        if base_bundle and base_bundle.manifest.pipeline == "usd":
            fitted_bundle = _fit_usd(base_bundle, images, annotations, option_values, output)
        elif annotations is None:
            raise MaskrtError(
                "MDNN learns which objects are salient from masks; pass --annotations"
            )
        elif base_bundle:
            fitted_bundle = _fit_salient(base_bundle, images, annotations, option_values)
        else:
            fitted_bundle = _fit_paper(images, annotations, option_values, output)
    check_and_write(fitted_bundle, output, overwrite)


def _parse_options(options_type: type[T], option_values: dict[str, Any]) -> T:
    if unknown_names := set(option_values) - {field.name for field in fields(options_type)}:
        option = min(unknown_names).replace("mapping", "map").replace("_", "-")
        raise MaskrtError(f"--{option} does not apply to this kind of model; see maskrt fit --help")
    return options_type(**option_values)


def _log_read_errors(messages: Iterable[str]) -> None:
    for message in sorted(messages):
        log.warning("Skipped: %s", message)


def _pop_sibling_directory(option_values: dict[str, Any], option: str, output: Path) -> Path:
    """Pop the directory `option`, which defaults to OUTPUT.option and must be outside `output`."""
    directory = option_values.pop(option, Path(f"{output.resolve()}.{option}"))
    if directory.resolve().is_relative_to(output.resolve()):
        raise MaskrtError(f"--{option} must be outside the output directory {output}")
    return directory


def _fit_usd(
    bundle: "Bundle",
    images: Path,
    annotations: Path | None,
    option_values: dict[str, Any],
    output: Path,
) -> "Bundle":
    from maskrt.training.usd.fit import fit_usd, require_fittable

    mapping = option_values.pop("mapping", None)
    sam = option_values.pop("sam", None)
    directory = _pop_sibling_directory(option_values, "labels", output)
    options = _parse_options(UsdOptions, option_values)
    if mapping and not annotations:
        raise MaskrtError("--map requires --annotations, whose categories it renames")
    require_fittable(bundle, options)
    dataset, sam = read_training_set(bundle, images, annotations, mapping, sam, directory)
    result = fit_usd(bundle, dataset, options, sam)
    _log_read_errors(result.read_errors)
    if (error := result.reconstruction_error) is not None:
        click.echo(f"Dictionary's reconstruction error (1 - mIoU): {error:.3f}")
    if ious := result.validation_ious:
        summary = ", ".join(f"{name} {iou:.3f}" for name, iou in ious.items())
        qualifier = ", against model-labelled masks" if sam else ""
        click.echo(f"Mask IoU on validation images{qualifier}: {summary}")
        if ious["fitted head"] < ious["portable head"]:
            advice = "" if options.head not in FEATURE_HEADS else ", or pass --head portable"
            click.echo(f"The fitted head is less accurate; train on more images{advice}.")
    return result.bundle


def _fit_salient(
    bundle: "Bundle", images: Path, annotations: Path, option_values: dict[str, Any]
) -> "Bundle":
    from maskrt.benchmarks.saliency import evaluate_saliency
    from maskrt.runtime.loading import load_model
    from maskrt.training.mdnn.heads import fit_heads
    from maskrt.training.mdnn.sources import FRAGMENT_LABEL

    if not bundle.manifest.taps:
        raise MaskrtError(
            f"DSN and DFCN train from checkpoints: maskrt fit {PAPER_MODEL} --dsn F --dfcn F"
        )
    objects = option_values.pop("objects", None)
    result = fit_heads(
        bundle, images, annotations, objects, _parse_options(SalientOptions, option_values)
    )
    _log_read_errors(result.read_errors)
    if result.validation_samples:
        pairs = [
            (
                sample.image,
                (sample.labels * (sample.labels != FRAGMENT_LABEL), sample.has_instance_labels),
            )
            for sample in result.validation_samples
        ]
        click.echo("Validation set: ", nl=False)
        print_metrics(evaluate_saliency(load_model(result.bundle), pairs, lambda pair: pair))
    return result.bundle


def _fit_paper(
    images: Path, annotations: Path, option_values: dict[str, Any], output: Path
) -> "Bundle":
    from maskrt.export.networks.checkpoints import import_checkpoints
    from maskrt.training.mdnn.paper import fit_networks

    directory = _pop_sibling_directory(option_values, "checkpoints", output)
    options = _parse_options(PaperOptions, option_values)
    checkpoints = fit_networks(images, annotations, directory, options)
    log.info("Exporting the checkpoints in %s", directory)
    return import_checkpoints(*checkpoints, options.size)
