import logging
from pathlib import Path
from typing import Any

import click

from maskrt.cli.options import calibration_option
from maskrt.core.errors import MaskrtError
from maskrt.runtime.settings import Settings

log = logging.getLogger(__name__)


def _parse_batch_sizes(context: click.Context, parameter: Any, value: str) -> tuple[int, ...]:
    parts = [part.strip() for part in value.split(",")]
    sizes = [int(part) for part in parts] if all(part.isdecimal() for part in parts) else []
    sizes = [1, *sizes, *sizes] if len(sizes) == 1 else sizes
    if len(sizes) != 3 or not 1 <= sizes[0] <= sizes[1] <= sizes[2]:
        raise click.BadParameter("expected MAX, or MIN,OPT,MAX in ascending order")
    return tuple(sizes)


@click.command("build")
@click.argument("bundle")
@click.option("--rtx", is_flag=True, help="Use TensorRT-RTX, which needs no GPU to build.")
@click.option(
    "--batch-size",
    "batch",
    default="1",
    callback=_parse_batch_sizes,
    metavar="[MIN,OPT,]MAX",
    help="Batch sizes to serve.",
)
@click.option(
    "--max-instances",
    default=Settings.max_instances,
    help="Maximum boxes per image in one call of the head's engine.",
)
@calibration_option
def build_command(
    bundle: str,
    rtx: bool,
    batch: tuple[int, int, int],
    max_instances: int,
    calibration: Path | None,
) -> None:
    """Build TensorRT engines into a bundle's `engines` directory."""
    from maskrt.api import open_bundle
    from maskrt.runtime.accuracy_check import read_check_images
    from maskrt.runtime.backends.selection import find_gpu, format_gpu_name
    from maskrt.runtime.engines.building import RTX_GPUS, ShapeProfile, import_tensorrt
    from maskrt.runtime.engines.store import EngineStore
    from maskrt.runtime.loading import check_gpu_model
    from maskrt.runtime.model import Model
    from maskrt.runtime.static_shapes import fix_input_size

    settings = Settings(
        max_instances=max_instances, batch_size=batch[2], engine="rtx" if rtx else "tensorrt"
    )
    try:
        name, capability = find_gpu()
    except MaskrtError as error:
        if not rtx:
            raise MaskrtError(
                f"TensorRT builds on the GPU that will run the engine: {error}; or pass --rtx"
            ) from error
        name = ""
        capability = 0
    trt = import_tensorrt(rtx)
    loaded_bundle = open_bundle(bundle)
    images = read_check_images(calibration)
    store = EngineStore(
        fix_input_size(loaded_bundle),
        trt,
        format_gpu_name(name, capability),
        ShapeProfile(batch, max_instances),
    )
    paths = {
        role: store.get_bundle_path(role) or store.get_cache_path(role)
        for role in loaded_bundle.manifest.graphs
    }
    for role, path in paths.items():
        store.ensure_plan(role, path)
    if rtx and capability not in RTX_GPUS:
        log.warning(
            "Unverified: this machine has no supported GPU. "
            "The accuracy check runs when the engines are first loaded on one."
        )
    else:
        try:
            check = check_gpu_model(Model(loaded_bundle, "cuda", settings), loaded_bundle, images)
        except MaskrtError:
            for path in paths.values():
                path.unlink()
            raise
        loaded_bundle.record_check(check)
    click.echo("\n".join(f"Wrote {path}" for path in paths.values()))
    if rtx:
        supported_gpus = "; ".join(
            f"SM {capability} ({names})" for capability, names in RTX_GPUS.items()
        )
        click.echo(
            f"They serve {supported_gpus}. "
            "They do not serve Turing, Hopper or Jetson: build on those without --rtx."
        )
