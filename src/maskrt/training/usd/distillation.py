"""python -m maskrt.training.usd.distillation: shards that a portable head labels, on a CPU."""

from itertools import islice
from pathlib import Path

import click
import numpy as np
import torch

from maskrt.core.progress import show_progress
from maskrt.export.presets.head_paths import PORTABLE_HEAD, PORTABLE_HEADS
from maskrt.export.presets.pretrained_heads import load_pretrained_head
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.training.portable.dataset import Shard, decode_shard, split_samples
from maskrt.training.portable.sources import read_coco_boxes

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def label_shard(shard: Shard, head: CpuEngine, dictionary: np.ndarray) -> Shard:
    """Return `shard` with the soft mask that `head` predicts in each box."""
    objects, coefficients = shard.objects, []
    for index, image in enumerate(shard.images.numpy()):
        rows = objects.image_indices == index
        inputs = {
            "image": image[None],
            "kept_boxes": objects.boxes[None, rows].numpy(),
            "kept_classes": objects.class_indices[None, rows].int().numpy(),
        }
        coefficients.append(head(inputs)["kept_coefficients"][0])
    shapes = np.tensordot(np.concatenate(coefficients), dictionary, 1)  # about -1 to 1
    masks = torch.from_numpy((128 + 160 * shapes).clip(0, 255).astype(np.uint8))
    return Shard(shard.images, objects._replace(masks=masks))


@click.command()
@click.argument("images", type=_DIRECTORY)
@click.argument("labels", type=_DIRECTORY)
@click.option("--exclude", type=_DIRECTORY, help="A directory of images to leave out, by stem.")
@click.option("--count", type=click.IntRange(1), default=10_240, help="The number of images.")
@click.option("--head", type=click.Choice(PORTABLE_HEADS), default=PORTABLE_HEAD)
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True)
def main(
    images: Path, labels: Path, exclude: Path | None, count: int, head: str, output: Path
) -> None:
    """Write shards for `maskrt fit --shards`, from COCO IMAGES and their boxes as YOLO LABELS."""
    if output.exists():
        raise click.UsageError(f"{output} exists; name a new directory")
    graph, dictionary = load_pretrained_head(head)
    assert dictionary is not None
    engine = CpuEngine(graph.SerializeToString(), torch.get_num_threads())
    excluded_stems = {path.stem for path in exclude.iterdir()} if exclude else set()
    batches = split_samples(islice(read_coco_boxes(images, labels, excluded_stems), count))
    output.mkdir(parents=True)
    for index, samples in enumerate(show_progress(batches, "Labelling", "shards")):
        shard = label_shard(decode_shard(samples), engine, dictionary)
        shard.save(output / f"{index:05}.safetensors")


if __name__ == "__main__":
    main()
