"""The `mdnn` preset of this checkout against another checkout's, from a 1080p array to masks.

python benchmarks/mdnn_speed.py BASELINE/src
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from peers.worker import Jobs, serve_jobs
from PIL import Image

import maskrt

SAMPLES = Path(__file__).parents[1] / "src/maskrt/media/samples"


def make_jobs(directory: Path, thread_count: int) -> Jobs:
    model = maskrt.load("mdnn", "cpu", threads=thread_count)
    return {
        path.stem: partial(model, np.array(Image.open(path).resize((1920, 1080))))
        for path in directory.glob("*.jpg")
    }


def compare_checkouts(baseline: str) -> None:
    from outputs import request_timing  # the baseline cannot import these
    from timing import describe_machine, run_interleaved

    print(describe_machine("onnxruntime"))
    command = [sys.executable, __file__, SAMPLES, str(os.cpu_count())]
    pipe = subprocess.PIPE
    start_worker = partial(subprocess.Popen, command, stdin=pipe, stdout=pipe, text=True)
    with start_worker(env={**os.environ, "PYTHONPATH": baseline}) as old, start_worker() as new:
        for worker in (old, new):
            worker.stdout.readline()  # the handshake
        for name in sorted(path.stem for path in SAMPLES.glob("*.jpg")):
            timers = {
                "old": partial(request_timing, old, name),
                "new": partial(request_timing, new, name),
            }
            old_ms, new_ms = run_interleaved(timers, rounds=8, runs=5).values()
            print(f"{name}: baseline {old_ms:.1f} ms, this {new_ms:.1f} ms, {old_ms / new_ms:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        compare_checkouts(sys.argv[1])
    else:
        serve_jobs(make_jobs)
