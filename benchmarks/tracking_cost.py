"""The time that tracking adds to a frame, and the time that a frame stride saves.

python benchmarks/tracking_cost.py CLIP [--model MODEL] [--crowd IMAGE]
"""

import argparse
import statistics
import tempfile
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from pathlib import Path
from threading import Event

from clips import write_resized_clip
from timing import describe_machine, time_interleaved

import maskrt
from maskrt.media.images import read_image
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import Source
from maskrt.runtime.stream_scheduler import MIN_TRACKED_SCORE
from maskrt.runtime.tracking import Tracker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clip", type=Path)
parser.add_argument("--model", default="usd-yolox-nano")
parser.add_argument("--crowd", type=Path, help="an image with many objects, timed as a still video")
parser.add_argument("--frames", type=int, default=120)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
model = maskrt.load(arguments.model, threads=1)
tracking_options = [model.options._replace(box_conf=MIN_TRACKED_SCORE)]


def time_frames(name: str, frames: list[DecodedFrame]) -> None:
    """Both jobs see the same frames in the same order. `frames` repeats with rising times."""
    tracker = Tracker(model.options.conf)
    plain_frames, tracked_frames, indices = cycle(frames), cycle(frames), count()

    def segment_and_track() -> None:
        index = next(indices)
        frame = replace(next(tracked_frames), index=index, time=index * frames[0].interval)
        tracker.assign_ids(model.predict_batch([frame.pixels], tracking_options)[0], frame)

    jobs = {"plain": lambda: model(next(plain_frames).pixels), "tracked": segment_and_track}
    times = time_interleaved(jobs, 4 * arguments.rounds, 8)
    instance_count = statistics.mean(len(model(frame.pixels)) for frame in frames[::10])
    print(
        f"{name}, {instance_count:.1f} instances: {times['plain']:.2f} ms, with tracking "
        f"{times['tracked']:.2f} ms ({times['tracked'] / times['plain'] - 1:+.1%})"
    )


def run_stream(clip: Path, **options: object) -> None:
    deque(maskrt.stream(model, clip, **options), 0)


def decode_clip(clip: Path, frame_stride: int) -> None:
    deque(read_frames(Source.from_file(clip), Event(), frame_stride=frame_stride), 0)


print(describe_machine("edgefirst-tracker", "onnxruntime"))
with tempfile.TemporaryDirectory() as directory:
    clip = write_resized_clip(arguments.clip, Path(directory, "a.mp4"), arguments.frames, None)
    clip_frames = list(read_frames(Source.from_file(clip), Event()))
    time_frames("One frame of the clip", clip_frames[len(clip_frames) // 2 :])
    if arguments.crowd:
        time_frames("The crowd", [replace(clip_frames[0], image=read_image(arguments.crowd))])
    stream_jobs = {
        "stream": partial(run_stream, clip),
        "stream, track=True": partial(run_stream, clip, track=True),
        "stream, frame_stride=5": partial(run_stream, clip, frame_stride=5),
        "decoding alone": partial(decode_clip, clip, 1),
        "decoding alone, frame_stride=5": partial(decode_clip, clip, 5),
    }
    for name, milliseconds in time_interleaved(stream_jobs, arguments.rounds, 1).items():
        print(f"{name:32} {milliseconds / len(clip_frames):6.2f} ms for each frame of the source")
