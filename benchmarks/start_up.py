"""How long the command line takes to start: help, a first run, and a warm run of one image.

python benchmarks/start_up.py [--model MODEL]

The first run has an empty cache and no compiled loops. So that it downloads nothing, set
MASKRT_WEIGHTS, or for a model from Hugging Face run it once before.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial

from timing import run_maskrt

from maskrt.media.images import sample_photos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="mdnn")
model = parser.parse_args().model

with tempfile.TemporaryDirectory() as directory:
    env = os.environ | {"MASKRT_CACHE": directory, "NUMBA_CACHE_DIR": directory}
    run = partial(run_maskrt, env=env)

    def run_segment() -> tuple[float, float]:
        return run(
            "segment", sample_photos()[0], "-m", model, "-o", tempfile.mkdtemp(dir=directory)
        )

    for name, runs in {
        "--help": [run("--help") for _ in range(5)],
        "segment, first run": [run_segment()],
        "segment, warm": [run_segment() for _ in range(5)],
    }.items():
        seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:20} {seconds:5.2f} s {megabytes:5.0f} MB")
