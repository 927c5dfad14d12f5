"""Frames per second of each video interface, and of the model alone on decoded frames.

python benchmarks/video_rate.py CLIP [--model MODEL] [--height 1080]
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from clips import write_resized_clip
from timing import describe_machine

import maskrt
from maskrt.cli import cli

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clip", type=Path)
parser.add_argument("--model", default="usd-yolov4-tiny")
parser.add_argument("--height", type=int, help="scale the clip to this first")
parser.add_argument("--frames", type=int, default=150)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()

load = functools.cache(maskrt.load)
model = load(arguments.model)
with tempfile.TemporaryDirectory() as directory:
    clip = write_resized_clip(
        arguments.clip, Path(directory, "clip.mp4"), arguments.frames, arguments.height
    )
    frames = list(maskrt.stream(model, clip))
    frames[-1].plot()

    def run_segment(*options: str) -> None:
        """Run `maskrt segment` with the model already loaded."""
        with mock.patch("maskrt.api.load", load):
            command = ["segment", str(clip), "-m", arguments.model, *options]
            command += ["-o", tempfile.mkdtemp(dir=directory)]
            assert f"Frames: {len(frames)}." in CliRunner().invoke(cli, command).output

    run_segment("--no-overlays")
    jobs = {
        "the model alone": lambda: deque((model(frame.image) for frame in frames), 0),
        "maskrt.stream": lambda: deque(maskrt.stream(model, clip), 0),
        "segment --no-overlays": lambda: run_segment("--no-overlays"),
        "segment": run_segment,
    }
    rates: dict[str, list[float]] = {name: [] for name in jobs}
    # Interleaved, so that drift affects all jobs equally.
    for _ in range(arguments.rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            rates[name].append(len(frames) / (time.perf_counter() - start))

print(describe_machine("av", "onnxruntime"))
mean_instance_count = statistics.mean(len(frame.instances) for frame in frames)
print(
    f"{len(frames)} frames of {frames[0].image.shape[1::-1]}, "
    f"with {mean_instance_count:.1f} instances each"
)
model_rate = statistics.median(rates["the model alone"])
for name, values in rates.items():
    rate = statistics.median(values)
    print(f"{name:24} {rate:6.1f} frames/s  {rate / model_rate:4.0%}")
