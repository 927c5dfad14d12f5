"""Time and peak memory of `maskrt segment` on directories of small images: first run and rerun.

python benchmarks/directory_scaling.py [--model MODEL] [--counts 1000 10000] [-- OPTIONS OF SEGMENT]
"""

import argparse
import tempfile
from pathlib import Path

from PIL import Image
from timing import run_maskrt

from maskrt.media.images import sample_photos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="usd-yolov4-tiny")
parser.add_argument("--counts", type=int, nargs="+", default=(1, 1_000, 10_000))
parser.add_argument("options", nargs="*")
arguments = parser.parse_args()


def measure_segment(directory: Path) -> str:
    files = directory / "in", "-o", directory / "out"
    seconds, megabytes = run_maskrt("segment", *files, "-m", arguments.model, *arguments.options)
    return f"{seconds:6.2f} s {megabytes:6.1f} MB"


images = [Image.open(path).resize((128, 96)) for path in sample_photos()]
for count in arguments.counts:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "in").mkdir()
        for index in range(count):
            images[index % len(images)].save(Path(name, "in", f"{index}.jpg"))
        print(
            f"{count:7} files: {measure_segment(Path(name))}; rerun: {measure_segment(Path(name))}",
            flush=True,
        )
