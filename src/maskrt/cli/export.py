import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrt.cli.deploy import output_options, parse_deployment
from maskrt.cli.options import (
    PATH,
    Decorator,
    calibration_option,
    parse_size,
)
from maskrt.core.errors import require_extra
from maskrt.export.presets.head_paths import PORTABLE_HEAD, PORTABLE_HEADS

if TYPE_CHECKING:
    from maskrt.runtime.bundle import Bundle

log = logging.getLogger(__name__)

_LAYOUTS = (
    "yolov5, yolov8, yolov8-xyxy, yolo26, yolo26-candidates, dense, yolox, yolox-decoded, rtdetr, "
    "dfine, detr, detr-sigmoid, rfdetr, fcos or xyxy"
)
_INPUT_OPTIONS = {"names", "size", "letterbox", "mean", "std"}
_GRAPH_OPTIONS = {"bgr", "layout", "tensors", "taps", "backbone_ends", "neck_ends"}
# The required and the optional options for each bundle source.
_SOURCE_OPTIONS = {
    "preset": ({"preset"}, {"names", "size", "head"}),
    "darknet": ({"cfg", "weights"}, {"names", "size", "head"}),
    "detector": ({"onnx"}, _INPUT_OPTIONS | _GRAPH_OPTIONS | {"head"}),
    "hugging face": ({"hf"}, {"names", "size", "head"}),
    "end to end": ({"onnx", "dictionary"}, _INPUT_OPTIONS),
    "checkpoints": ({"dsn", "dfcn"}, {"size"}),
}


def _make_tensor_option(option: str, name: str, help_text: str) -> Decorator:
    return click.option(
        option, name, multiple=True, metavar="NAME", help=f"With --onnx: {help_text}. Repeatable."
    )


@click.command("export")
@click.argument("preset", required=False, metavar="[PRESET|BUNDLE|ONNX]")
@click.option("--cfg", type=PATH, help="A Darknet cfg.")
@click.option("--weights", type=PATH, help="Its weights.")
@click.option(
    "--names",
    type=PATH,
    help="Labels: one per line, a data.yaml or a config.json.  [default: the model's own]",
)
@click.option(
    "--size", callback=parse_size, metavar="WxH", help="Input size.  [default: the network's]"
)
@click.option("--onnx", type=PATH, help="An ONNX detector or instance segmenter.")
@click.option("--hf", metavar="NAME", help="A Transformers detector: a Hub name or a directory.")
@click.option("--layout", help=f"With --onnx: {_LAYOUTS}.  [default: detected]")
@_make_tensor_option(
    "--tensor", "tensors", "a tensor to read boxes and scores from, in the layout's order"
)
@_make_tensor_option("--tap", "taps", "a feature map for a fitted head to read")
@_make_tensor_option(
    "--backbone-end", "backbone_ends", "an output tensor of the backbone, for bench"
)
@_make_tensor_option("--neck-end", "neck_ends", "an output tensor of the neck, for bench")
@click.option(
    "--dictionary",
    type=PATH,
    help="With --onnx that outputs coefficients: its atoms, as a .npy file.",
)
@click.option(
    "--letterbox/--stretch",
    default=None,
    help="With --onnx: how images are fitted to the input.  [default: the layout's]",
)
@click.option(
    "--mean",
    type=float,
    nargs=3,
    metavar="R G B",
    help="With --onnx: subtracted from pixels in 0..1.",
)
@click.option(
    "--std",
    type=float,
    nargs=3,
    metavar="R G B",
    help="With --onnx: the divisor applied after --mean.",
)
@click.option(
    "--bgr/--rgb", default=None, help="With --onnx: the channel order.  [default: the layout's]"
)
@click.option("--dsn", type=PATH, help="A checkpoint of MDNN's counting network.")
@click.option("--dfcn", type=PATH, help="A checkpoint of its saliency network.")
@click.option(
    "--head",
    type=click.Choice([*PORTABLE_HEADS, "none"]),
    help="A detector's mask head.  [default: its own, or else portable]",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="[default: fp32; a bundle that is relabelled or for another runtime keeps its own]",
)
@calibration_option
@output_options
def export_command(
    output: Path, overwrite: bool, precision: str | None, calibration: Path | None, **options: Any
) -> None:
    """Create a validated bundle from a preset, a bundle, ONNX, Darknet files or checkpoints."""
    from maskrt.export.onnx_cache import is_onnx_path
    from maskrt.export.presets.registry import get_preset_names
    from maskrt.runtime.bundle import validate_output_directory

    deployment = parse_deployment(output, overwrite, options)
    arguments = {name: value for name, value in options.items() if value not in (None, ())}
    if is_onnx_path(arguments.get("preset", "")) and "onnx" not in arguments:
        arguments["onnx"] = Path(arguments.pop("preset"))
    source = _identify_source(set(arguments))
    if not deployment:
        validate_output_directory(output, overwrite)
    elif source == "preset" and arguments["preset"] not in get_preset_names():
        arguments.pop("size", None)  # it selects among the sizes that the bundle accepts
    head = arguments.pop("head", None)
    is_relabelling = source == "preset" and "names" in arguments
    bundle = _make_bundle(source, arguments)
    if source in ("darknet", "detector", "hugging face") and not bundle.manifest.is_segmenter:
        head = head or PORTABLE_HEAD
    if head:
        bundle = _replace_head(bundle, head)
    if deployment:
        deployment.write(bundle, precision, calibration, options["size"])
        return
    if not is_relabelling:
        precision = precision or "fp32"
    check_and_write(bundle, output, overwrite, precision, calibration)


def _identify_source(option_names: set[str]) -> str:
    for source, (required, optional) in _SOURCE_OPTIONS.items():
        if required <= option_names <= required | optional:
            return source
    raise click.UsageError(
        "pass a preset or a bundle, or --cfg and --weights, or --onnx, or --hf, "
        "or --dsn and --dfcn, and only the options that apply to that source"
    )


def _make_bundle(source: str, arguments: dict[str, Any]) -> "Bundle":
    from maskrt.api import open_bundle
    from maskrt.export.importers.darknet import import_darknet
    from maskrt.export.importers.end_to_end import import_end_to_end
    from maskrt.export.importers.onnx_detector import import_detector
    from maskrt.export.importers.onnx_model import MODEL_PREFIX
    from maskrt.export.presets.registry import get_preset_names, make_preset
    from maskrt.export.relabelling import relabel_bundle

    if source == "preset":
        name, size, names = arguments["preset"], arguments.get("size"), arguments.get("names")
        if size and name not in get_preset_names():
            raise click.UsageError("--size applies only to a preset; a bundle's size is fixed")
        bundle = make_preset(name, size) if name in get_preset_names() else open_bundle(name)
        return relabel_bundle(bundle, names) if names else bundle
    if source == "darknet":
        return import_darknet(**arguments)
    if source == "detector":
        bundle = import_detector(arguments.pop("onnx"), **arguments)
        for tap in bundle.manifest.taps:
            tensor_name = tap.source.removeprefix(MODEL_PREFIX)
            log.info("Stride %d: --tap %s (%d channels)", tap.stride, tensor_name, tap.channels)
        return bundle
    if source == "end to end":
        return import_end_to_end(arguments.pop("onnx"), **arguments)
    with require_extra("train"):
        if source == "hugging face":
            from maskrt.export.importers.hugging_face import import_hugging_face

            return import_hugging_face(arguments.pop("hf"), **arguments)
        from maskrt.export.networks.checkpoints import import_checkpoints

        return import_checkpoints(**arguments)


def _replace_head(bundle: "Bundle", head: str) -> "Bundle":
    from maskrt.export.graph.attach_head import detach_head
    from maskrt.export.presets.pretrained_heads import attach_pretrained_head

    if bundle.manifest.pipeline != "usd":
        raise click.UsageError("--head applies only to a detector, and this is an MDNN model")
    if bundle.manifest.is_segmenter:
        raise click.UsageError(
            "--head applies only to a detector, and this model has its own masks"
        )
    return detach_head(bundle, ()) if head == "none" else attach_pretrained_head(bundle, head)


def check_and_write(
    bundle: "Bundle",
    output: Path,
    overwrite: bool,
    precision: str | None = "fp32",
    calibration: Path | None = None,
) -> None:
    from maskrt.export.bundling.validation import validate_bundle
    from maskrt.export.precision import set_precision

    validate_bundle(bundle)
    if precision:
        bundle = set_precision(bundle, precision, calibration)
    bundle.write(output, overwrite)
    quoted_path = shlex.quote(f"./{output}" if len(output.parts) == 1 else str(output))
    click.echo(f"Wrote {output}. To run it:\n  maskrt segment IMAGES -m {quoted_path} -o out")
    head = bundle.manifest.graphs.get("head")
    head_inputs = {tensor.name for tensor in head.inputs} if head else set()
    if bundle.manifest.taps and head_inputs.isdisjoint(tap.name for tap in bundle.manifest.taps):
        benefit = "a faster mask head trained on your objects" if head else "masks"
        click.echo(f"For {benefit}:\n  maskrt fit {quoted_path} --images IMAGES -o NEW_BUNDLE")
