"""python -m maskrt.training.portable.large"""

from pathlib import Path

import click
import numpy as np
import onnx
import torch

from maskrt.core.files import get_cache_directory
from maskrt.core.progress import show_progress
from maskrt.export.presets.pretrained_heads import pack_weights
from maskrt.training.cache import fill_cache, open_cache
from maskrt.training.portable.cli_options import COUNT, INPUT_PAIR, OUTPUT
from maskrt.training.portable.large.examples import (
    EXAMPLE_DTYPE,
    ExampleEncoder,
    generate_coco_views,
    generate_salient_views,
)
from maskrt.training.portable.large.onnx_export import Ensemble, export_large_head
from maskrt.training.portable.large.trainer import train_decoder

_ENCODING_BATCH_SIZE = 8
_MAX_CACHE_BYTES = 16e9


@click.command()
@click.option("--coco", metavar="IMAGES JSON", help="Images with COCO masks.", **INPUT_PAIR)
@click.option("--salient", metavar="IMAGES MASKS", help="Saliency masks.", **INPUT_PAIR)
@click.option("--steps", "step_count", default=4000, help="For each decoder.", **COUNT)
@click.option("--decoders", "decoder_count", default=2, **COUNT)
@click.option("-o", "--output", "output_file", help="The head's ONNX file.", **OUTPUT)
def main(
    coco: tuple[Path, Path],
    salient: tuple[Path, Path],
    step_count: int,
    decoder_count: int,
    output_file: Path,
) -> None:
    """Train the large portable head."""
    torch.manual_seed(0)
    views = list(show_progress(generate_coco_views(*coco), "COCO masks", "views"))
    views += show_progress(generate_salient_views(*salient), "Saliency masks", "views")
    encoder = ExampleEncoder(views)
    starts = range(0, len(views), _ENCODING_BATCH_SIZE)
    batches = [views[start : start + _ENCODING_BATCH_SIZE] for start in starts]
    cache = open_cache(get_cache_directory(), EXAMPLE_DTYPE, len(views), _MAX_CACHE_BYTES)
    examples = fill_cache(cache, encoder, batches, "Caching features")
    rng = np.random.default_rng(0)
    decoders = [train_decoder(examples, step_count, rng) for _ in range(decoder_count)]
    head = export_large_head(Ensemble(decoders, encoder.patch_mean, encoder.patch_std))
    onnx.save(pack_weights(head), output_file)


if __name__ == "__main__":
    main()
