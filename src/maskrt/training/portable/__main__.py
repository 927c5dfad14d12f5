"""python -m maskrt.training.portable label|train"""

import logging
from itertools import chain, islice
from pathlib import Path

import click
import onnx
import safetensors.torch
import torch

from maskrt.core.progress import show_progress
from maskrt.export.presets.downloads import HubFile
from maskrt.export.presets.pretrained_heads import pack_weights
from maskrt.training.portable.cli_options import COUNT, INPUT_PAIR, OUTPUT
from maskrt.training.portable.dataset import (
    Shard,
    Source,
    concatenate_shards,
    decode_shard,
    split_samples,
)
from maskrt.training.portable.labelling import SAM_MODEL, SamLabeller
from maskrt.training.portable.network import VARIANTS, PortableNetwork
from maskrt.training.portable.onnx_export import export_head
from maskrt.training.portable.polygons import generate_polygons
from maskrt.training.portable.sources import read_coco_boxes, read_coco_masks, read_salient_masks
from maskrt.training.portable.trainer import Trainer, measure_iou

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CHECKPOINT_COUNT = 10


@click.group()
def main() -> None:
    """Train a portable head. At full size, both steps need a GPU."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("maskrt").setLevel(logging.INFO)


@main.command("label")
@click.option("--coco", metavar="IMAGES JSON", help="Images with COCO masks.", **INPUT_PAIR)
@click.option("--salient", metavar="IMAGES MASKS", help="Saliency masks.", **INPUT_PAIR)
@click.option("--boxes", metavar="IMAGES LABELS", help="COCO's boxes, for YOLO.", **INPUT_PAIR)
@click.option("--salient-images", "salient_count", default=5277, **COUNT)
@click.option("--box-images", "box_image_count", default=25_000, **COUNT)
@click.option("--polygons", "polygon_count", default=4608, **COUNT)
@click.option("-o", "--output", "output_directory", help="A new directory.", **OUTPUT)
def write_shards(
    coco: tuple[Path, Path],
    salient: tuple[Path, Path],
    boxes: tuple[Path, Path],
    salient_count: int,
    box_image_count: int,
    polygon_count: int,
    output_directory: Path,
) -> None:
    """Write the training set, with masks from SAM 2.1 for the images that have only boxes."""
    if output_directory.exists():
        raise click.UsageError(f"{output_directory} exists; name a new directory")
    coco_samples = dict(read_coco_masks(*coco))
    with_masks = chain(
        coco_samples.values(),
        islice(read_salient_masks(*salient), salient_count),
        generate_polygons(polygon_count),
    )
    with_boxes = islice(read_coco_boxes(*boxes, excluded_stems=coco_samples), box_image_count)
    labeller = SamLabeller(SAM_MODEL, _DEVICE, batch_size=16 if _DEVICE == "cuda" else 1)
    shards = chain(
        map(decode_shard, split_samples(with_masks)),
        map(labeller.label_shard, map(decode_shard, split_samples(with_boxes))),
    )
    output_directory.mkdir(parents=True)
    for index, shard in enumerate(show_progress(shards, "Labelling", "shards")):
        shard.save(output_directory / f"{index:05}.safetensors")


@main.command("train")
@click.argument("variant_name", type=click.Choice(list(VARIANTS)))
@click.argument("shard_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", type=click.FloatRange(0, min_open=True), required=True)
@click.option("--batch-size", type=click.IntRange(2), help="[default: the variant's]")
@click.option("-o", "--output", "output_file", help="The head's ONNX file.", **OUTPUT)
def train_head(
    variant_name: str,
    shard_directory: Path,
    seconds: float,
    batch_size: int | None,
    output_file: Path,
) -> None:
    """Train a head on the output of `label`. Its checkpoint is saved beside the ONNX file."""
    variant, shard_files = VARIANTS[variant_name], sorted(shard_directory.glob("*.safetensors"))
    if not shard_files:
        raise click.UsageError(f"{shard_directory} has no shards; write them with `label`")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    dataset = concatenate_shards([Shard.load(path, _DEVICE) for path in shard_files])
    encoder = HubFile(variant.encoder_repository, "model.safetensors", variant.encoder_sha256)
    network = PortableNetwork(variant, safetensors.torch.load_file(encoder.fetch()))
    trainer = Trainer(network, _DEVICE, batch_size or variant.batch_size, _DEVICE == "cuda")
    checkpoint_count = 0
    for elapsed_fraction in trainer.train(dataset, seconds):
        if int(elapsed_fraction * _CHECKPOINT_COUNT) > checkpoint_count:
            checkpoint_count = int(elapsed_fraction * _CHECKPOINT_COUNT)
            weights = {name: values.contiguous() for name, values in network.state_dict().items()}
            safetensors.torch.save_file(weights, output_file.with_suffix(".safetensors"))
    rows = (dataset.objects.sources == Source.VALIDATION).nonzero()[:, 0]
    for use_classes, condition in ((True, "with"), (False, "without")):
        iou = measure_iou(network, dataset, rows, use_classes)
        click.echo(f"Mean IoU of {len(rows)} held-back objects, {condition} classes: {iou:.3f}")
    onnx.save(pack_weights(export_head(network.cpu(), variant.frequency_count)), output_file)


if __name__ == "__main__":
    main()
