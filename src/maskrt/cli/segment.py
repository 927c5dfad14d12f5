from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrt.cli.options import PATH, map_option, model_options, ray_options
from maskrt.core.errors import MaskrtError
from maskrt.core.ray_cluster import configure_ray_environment
from maskrt.runtime.settings import Settings

if TYPE_CHECKING:
    from maskrt.instances import MaskFormat
    from maskrt.jobs.images import Executor
    from maskrt.jobs.job import Job
    from maskrt.media.file_discovery import Listing
    from maskrt.runtime.model import Model

_MAX_STREAM_BATCH_SIZE = 8  # without --batch-size


@click.command()
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=PATH, required=True, help="The output directory.")
@click.option(
    "--overwrite", is_flag=True, help="Replace results from another model or other settings."
)
@click.option("--samples", is_flag=True, help="Use the built-in sample images as inputs.")
@click.option("--overlays/--no-overlays", default=True, help="Draw the results on each input.")
@click.option("--cutouts", is_flag=True, help="Write each instance as a PNG with alpha.")
@click.option("--label-maps", is_flag=True, help="Write a PNG in which instance n has the value n.")
@click.option("--coco", is_flag=True, help="Also write the images' results as coco-results.json.")
@click.option("--coco-ids", type=PATH, metavar="JSON", help="As --coco, with this file's ids.")
@map_option
@click.option(
    "--mask-format",
    type=click.Choice(["rle", "polygon"]),
    default="rle",
    help="The masks in results.jsonl: COCO's run-length encoding or its polygons.",
)
@click.option("--track", is_flag=True, help="Give each object in a video a track_id.")
@click.option(
    "--frame-stride", default=1, metavar="N", help="Segment every N-th frame of each video."
)
@click.option(
    "--reconnect-timeout",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long to retry a live source.  [default: without limit, once it has connected]",
)
@ray_options
@click.option(
    "--batch-size", type=int, help="Images per inference call.  [default: one per live source]"
)
@model_options(conf=None)
def segment(
    inputs: tuple[str, ...],
    output: Path,
    overwrite: bool,
    samples: bool,
    overlays: bool,
    cutouts: bool,
    label_maps: bool,
    coco: bool,
    coco_ids: Path | None,
    mapping: dict[str, str],
    mask_format: MaskFormat,
    track: bool,
    frame_stride: int,
    reconnect_timeout: float | None,
    ray: bool,
    ray_address: str | None,
    **settings: Any,
) -> None:
    """Find masks in images, videos, directories, cameras (0, 1 ...) and streams (rtsp://...).

    Writes overlays and results.jsonl. A second run processes only new or changed inputs.
    """
    if not (inputs or samples):
        raise click.UsageError("name an image, a video, a directory or a stream, or pass --samples")
    if mapping and not coco_ids:
        raise click.UsageError("--map requires --coco-ids")
    from maskrt.jobs.coco_results import CocoResults
    from maskrt.jobs.images import segment_images
    from maskrt.jobs.job import open_job
    from maskrt.jobs.recipe import make_recipe
    from maskrt.media.file_discovery import Listing
    from maskrt.media.images import sample_photos
    from maskrt.media.outputs.images import IMAGE_SUFFIXES, VIDEO_SUFFIX
    from maskrt.media.video.sources import VIDEO_SUFFIXES, parse_sources
    from maskrt.runtime.concurrency import BULK_RUN_COUNT

    sources = parse_sources([*inputs, *(sample_photos() if samples else [])])
    streams = [source for source in sources if not source.path]
    paths = [source.path for source in sources if source.path]
    requested = {"overlay": overlays, "label_map": label_maps, "cutouts": cutouts}
    kinds = [kind for kind, enabled in requested.items() if enabled]
    if settings["batch_size"] is None:
        settings["batch_size"] = min(len(streams), _MAX_STREAM_BATCH_SIZE) or 1

    with closing(Listing(paths, (*IMAGE_SUFFIXES.values(), VIDEO_SUFFIX), VIDEO_SUFFIXES)) as files:
        video_count = len(streams) + files.count_files(videos=True)
        if video_count:
            from maskrt.jobs.videos import segment_videos
            from maskrt.runtime.stream_scheduler import StreamOptions

            stream_options = StreamOptions(reconnect_timeout, frame_stride, track)
        elif (track or frame_stride != 1) and files.count_files():
            option = "--track" if track else "--frame-stride"
            raise MaskrtError(f"{option} is for videos and streams, and the inputs are all images")
        bulk = not streams and (video_count > 0 or files.count_files() >= BULK_RUN_COUNT)
        on_ray = ray or ray_address is not None
        model, execute_tasks = (
            _load_for_ray(ray_address, **settings) if on_ray else _load_locally(bulk, **settings)
        )
        if (cutouts or label_maps) and not model.gives_masks:
            raise MaskrtError(
                "cut-outs and label maps need masks, and this bundle gives only boxes"
            )
        coco_results = None
        if coco or coco_ids:
            coco_results = CocoResults(output, files, model.labels, coco_ids, mapping, mask_format)
        image_settings = settings | {"mask_format": mask_format}
        video_settings = image_settings | {"track": track, "frame_stride": frame_stride}
        image_recipe = make_recipe(model.manifest, image_settings)
        video_recipe = make_recipe(model.manifest, video_settings)
        urls = {source.name for source in streams}
        with open_job(output, files, urls, image_recipe, video_recipe, kinds, overwrite) as job:
            for path, error in files.errors.items():
                job.report_failure(path, error)
            try:
                segment_images(job, files, execute_tasks)
                job.store.commit()
                finished = True
                if video_count:
                    if on_ray:  # a video's frames come in order, from one decoder
                        model, _ = _load_locally(bulk, **settings)
                    finished = segment_videos(job, files, streams, model, stream_options)
                if coco_results:
                    coco_results.write(job, model.gives_masks)
            except KeyboardInterrupt:
                finished = False
        _print_summary(job, files, video_count)
        if not finished:
            raise MaskrtError("stopped before the end; run the same command again to resume")
        if job.failed_inputs:
            input_count = files.count_files() + video_count + len(files.errors)
            noun = "images" if input_count == files.count_files() else "inputs"
            raise MaskrtError(f"{len(job.failed_inputs)} of {input_count} {noun} failed")


def _load_locally(bulk: bool, **settings: Any) -> tuple[Model, Executor]:
    from maskrt.api import load
    from maskrt.jobs.images import execute_locally
    from maskrt.runtime.concurrency import get_bulk_thread_count

    if settings["threads"] is None and bulk:
        settings["threads"] = get_bulk_thread_count()
    model = load(**settings)
    return model, partial(execute_locally, model)


def _load_for_ray(
    address: str | None, model: str, device: str, **options: Any
) -> tuple[Model, Executor]:
    """Also load the model here, on the CPU, so that errors precede the cluster's start."""
    configure_ray_environment(address)  # before Ray is imported
    from maskrt.api import open_bundle
    from maskrt.jobs.ray_data import execute_on_ray
    from maskrt.runtime.model import Model

    if device not in ("auto", "cpu", "cuda"):
        raise MaskrtError(f"with --ray, device must be auto, cpu or cuda, got {device!r}")
    bundle = open_bundle(model)
    settings = Settings(**options)
    cpu_model = Model(bundle, "cpu", replace(settings, engine=None))
    return cpu_model, partial(execute_on_ray, bundle, device, settings, address)


def _print_summary(job: Job, files: Listing, video_count: int) -> None:
    from maskrt.jobs.store import RESULTS

    fields = {
        "Instances": job.instance_count,
        "Images": job.image_count if files.count_files() else None,
        "Frames": job.frame_count if video_count else None,
        "Dropped": job.dropped_count or None,
        "Already done": job.up_to_date_count or None,
        "Renamed": job.rename_count or None,
        "Skipped": files.describe_skipped() or None,
        "Results": job.store.directory / RESULTS,
    }
    click.echo(". ".join(f"{name}: {value}" for name, value in fields.items() if value is not None))
