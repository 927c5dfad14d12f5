"""The `mdnn` preset against the paper's networks in PyTorch with pydensecrf and scikit-image.

DSN and DFCN have seeded weights, which run as fast as trained ones. The later stages get the
preset's saliency, so that both sides split the same region. Also times a 24 MP JPEG.
"""

import io
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import describe_machine, time_interleaved

import maskrt
from maskrt.export.networks.paper import DFCN, DSN, normalize_image
from maskrt.media.images import read_image, sample_photos

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import references


def main() -> None:
    model = maskrt.load("mdnn", "cpu")
    image = references.read_resized_image(sample_photos()[0], model.manifest.preprocessing.width)
    saliency = model.pipeline.infer([image])["saliency"][0, 0]
    dsn = DSN().eval()
    dfcn = DFCN().eval()

    @torch.inference_mode()
    def run_paper_pipeline() -> np.ndarray:
        pixels = normalize_image(torch.from_numpy(image).permute(2, 0, 1)[None])
        count = 1 + int(dsn(torch.nn.functional.interpolate(pixels, 224, mode="bilinear")).argmax())
        features = dfcn(pixels)[1][0].numpy()
        return references.cluster_region(
            image, references.run_dense_crf(image, saliency) > 0.5, features, count
        )

    print(describe_machine("onnxruntime", "torch"))
    maskrt_ms, paper_ms = time_interleaved(
        {"maskrt": partial(model, image), "paper": run_paper_pipeline}, 3, 3
    ).values()
    print(
        f"Side {len(image)}: maskrt {maskrt_ms:.0f} ms, the paper's stack {paper_ms:.0f} ms, "
        f"{paper_ms / maskrt_ms:.1f}x"
    )

    # Add noise, so that decoding costs as much as for a camera's JPEG.
    large = np.array(Image.fromarray(image).resize((6000, 4000))) // 8 * 7
    large += np.random.default_rng(0).integers(0, 12, (4000, 6000, 1), np.uint8)
    Image.fromarray(large).save(file := io.BytesIO(), "JPEG", quality=92)
    jobs = {"total": model, "decoding": read_image}
    total_ms, decode_ms = time_interleaved(
        {name: partial(function, file.getvalue()) for name, function in jobs.items()}, 3, 3
    ).values()
    print(f"24 MP JPEG: {total_ms:.0f} ms to masks, of which decoding is {decode_ms:.0f} ms")


if __name__ == "__main__":
    main()
