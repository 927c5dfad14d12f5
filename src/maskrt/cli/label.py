from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrt.cli.options import PATH
from maskrt.core.errors import MaskrtError, require_extra

if TYPE_CHECKING:
    from maskrt.jobs.labelling.job import LabellingJob
    from maskrt.jobs.labelling.labellers import Labeller
    from maskrt.media.datasets.coco import Dataset
    from maskrt.media.datasets.document import Document
    from maskrt.runtime.bundle import Bundle

# Up to this detector input size, a quarter of SAM's canvas has enough resolution for `fit`.
_MAX_TILED_INPUT_SIZE = 640


@click.command("label")
@click.option("--images", type=PATH, help="The directory of images; optional with a data.yaml.")
@click.option(
    "--annotations",
    type=PATH,
    required=True,
    help="A COCO JSON file, a YOLO data.yaml, or a directory of YOLO or Pascal VOC labels.",
)
@click.option(
    "-o", "--output", type=PATH, required=True, help="A .json file for COCO, or a YOLO directory."
)
@click.option("--head", metavar="NAME", help="portable or portable-large.  [default: portable]")
@click.option("--sam", metavar="NAME", help="Use this SAM: a Hugging Face name or a directory.")
@click.option(
    "--mask-format",
    type=click.Choice(["polygon", "rle"]),
    default="polygon",
    help="COCO: how new masks are stored.",
)
@click.option("--replace-masks", is_flag=True, help="Also label the boxes that have masks.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output that differs.")
@click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: every core]")
def label_command(
    images: Path | None,
    annotations: Path,
    output: Path,
    head: str | None,
    sam: str | None,
    mask_format: Any,
    replace_masks: bool,
    overwrite: bool,
    threads: int | None,
) -> None:
    """Add masks to a dataset of boxes.

    Every annotation, ID, box and existing mask is kept. New masks are marked as model-labelled,
    with a predicted IoU. An interrupted run resumes when it is started again.
    """
    from maskrt.jobs.labelling.coco_output import CocoOutput
    from maskrt.jobs.labelling.contact_sheet import write_contact_sheet
    from maskrt.jobs.labelling.job import LabellingJob
    from maskrt.jobs.labelling.yolo_output import YoloOutput
    from maskrt.media.datasets.loader import read_document

    is_coco = output.suffix.lower() == ".json"
    if head and sam:
        raise MaskrtError("--head and --sam each choose the model; pass one of them")
    if not is_coco and output.suffix.lower() in (".jsonl", ".txt", ".xml", ".yaml", ".yml", ".zip"):
        raise MaskrtError(f"--output must be a .json file or a directory, got {output}")
    if not is_coco and mask_format == "rle":
        raise MaskrtError("YOLO stores only polygons; omit --mask-format, or write a .json file")
    document = read_document(images, annotations)
    writer = (CocoOutput if is_coco else YoloOutput)(output, document, overwrite)
    labeller = _make_labeller(document, head, sam, threads)
    with closing(LabellingJob(document, labeller, mask_format, replace_masks)) as job:
        job.run()
        writer.write(job)
        _print_summary(job)
        click.echo(f"Dataset: {writer.path}")
        if job.least_certain:
            write_contact_sheet(job.least_certain, document, writer.contact_sheet_path)
            click.echo(f"Least certain masks: {writer.contact_sheet_path}")
    if failure_count := len(job.failed_image_ids) + len(document.read_errors):
        image_count = len(document.file.images) + len(document.read_errors)
        raise MaskrtError(
            f"{failure_count} of {image_count} images failed; "
            "correct them, and run this again with --overwrite"
        )


def _make_labeller(
    document: "Document", head: str | None, sam: str | None, threads: int | None
) -> "Labeller":
    if sam:
        with require_extra("train"):
            import torch
            import transformers  # noqa: F401 (the labeller imports it only when it loads SAM)

            from maskrt.training.sam import SamLabeller
        if threads:
            torch.set_num_threads(threads)
        return SamLabeller(sam)
    from maskrt.export.presets.head_paths import PORTABLE_HEAD, require_portable_head
    from maskrt.jobs.labelling.labellers import PortableLabeller

    require_portable_head(head or PORTABLE_HEAD)
    class_names = [category.name for category in document.file.categories]
    return PortableLabeller(head or PORTABLE_HEAD, class_names, threads)


def _print_summary(job: "LabellingJob") -> None:
    from maskrt.jobs.labelling.annotations import Outcome

    counts = job.outcome_counts
    cache_note = f" ({job.cached_image_count:,} cached)" if job.cached_image_count else ""
    image_count = len(job.document.file.images)
    click.echo(f"{counts.total():,} annotations of {image_count:,} images{cache_note}:")
    for outcome in Outcome:
        if counts[outcome]:
            click.echo(f"  {counts[outcome]:,} {outcome.value}")
    if mask_count := counts[Outcome.LABELLED] + counts[Outcome.NOT_FOUND]:
        mean_iou = job.predicted_iou_sum / mask_count
        click.echo(f"Mean predicted IoU of {job.labeller.name}: {mean_iou:.2f}")


def read_training_set(
    bundle: "Bundle",
    images: Path,
    annotations: Path | None,
    mapping: Mapping[str, str] | None,
    sam: str | None,
    label_directory: Path,
) -> tuple["Dataset", str]:
    """Return `fit`'s dataset, and the name of the SAM that labelled it ("" if none did)."""
    from maskrt.jobs.labelling.training_set import detect_boxes, label_training_set
    from maskrt.media.datasets.loader import read_document
    from maskrt.training.options import SAM
    from maskrt.training.sam import SamLabeller

    # The categories of detected boxes are the labels in order, so they need no matching.
    labels = bundle.manifest.labels if annotations else None
    if annotations:
        document = read_document(images, annotations, bundle.manifest.labels, "train")
        dataset = document.to_dataset(labels, mapping)
        if dataset.has_masks and not sam:
            return dataset, ""
    else:
        document = detect_boxes(bundle, images)
    spec = bundle.manifest.preprocessing
    tiles_per_side = 2 if max(spec.height, spec.width) <= _MAX_TILED_INPUT_SIZE else 1
    labeller = SamLabeller(sam or SAM, tiles_per_side)
    document = label_training_set(document, labeller, label_directory)
    click.echo(f"Model-labelled masks: {document.source}")
    click.echo(f"Least certain masks: {document.source.with_suffix('.jpg')}")
    return document.to_dataset(labels, mapping), labeller.name
