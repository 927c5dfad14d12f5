"""Resident memory of `maskrt segment`, with overlays, along a long video.

python benchmarks/video_memory.py CLIP [--model MODEL]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from clips import write_looped_clip

WINDOW = 200  # frames; the queues fill and empty from one frame to the next

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clip", type=Path)
parser.add_argument("--model", default="usd-yolov4-tiny")
parser.add_argument("--at", type=int, nargs=2, default=(2_000, 20_000))
arguments = parser.parse_args()

samples = []
frame_count = 0
with tempfile.TemporaryDirectory() as directory:
    clip = write_looped_clip(arguments.clip, Path(directory, "clip.mp4"), arguments.at[1] + WINDOW)
    (results := Path(directory, "results.jsonl")).touch()
    command = [
        sys.executable,
        "-m",
        "maskrt",
        "segment",
        clip,
        "-m",
        arguments.model,
        "-o",
        directory,
    ]
    with subprocess.Popen(command) as process, results.open("rb") as lines:
        while frame_count < arguments.at[1] and process.poll() is None:
            samples.append((frame_count, psutil.Process(process.pid).memory_info().rss / 1e6))
            time.sleep(0.05)
            frame_count += lines.read().count(b"\n")
        process.terminate()

first, last = arguments.at
sizes = {
    frame_index: statistics.median(
        size for frame, size in samples if frame_index - WINDOW <= frame <= frame_index
    )
    for frame_index in (*range(first, last, first), last)
}
for frame_index, size in sizes.items():
    print(f"Frame {frame_index:6}: {size:.1f} MB")
print(f"Growth: {sizes[last] / sizes[first] - 1:.2%}")
