"""Seeded damage to generated videos. For a sweep, in tests/: `python -m support.damage 250`."""

import sys
import tempfile
import zlib
from collections import Counter, namedtuple
from itertools import product
from pathlib import Path

import numpy as np

from support.clips import make_textured_image, read_until_error, write_yuv_clip

FRAME_COUNT = 30
FORMATS = [
    ("mp4", "libx264"),
    ("mp4", "libx265"),
    ("mkv", "libx264"),
    ("mkv", "libx265"),
    ("webm", "libvpx-vp9"),
    ("ts", "libx264"),
    ("ts", "libx265"),
    ("ts", "mpeg2video"),
    ("flv", "libx264"),
    ("avi", "mpeg4"),
    ("ogv", "libvpx"),
]
KINDS = ("truncate", "delete", "zero", "overwrite")
Trial = namedtuple("Trial", "kind seed outcome")


def write_healthy_clip(directory, suffix, codec):
    images = [make_textured_image(index) for index in range(FRAME_COUNT)]
    muxer = {"movflags": "faststart"} if suffix == "mp4" else {}
    return write_yuv_clip(directory / f"{codec}.{suffix}", images, codec, **muxer)


def apply_damage(data, kind, rng):
    start = int(rng.integers(len(data)))
    size = int(rng.integers(64, 4096))
    size = min(size, len(data) - start)
    if kind == "truncate":
        return data[:start]
    replacement = {"delete": b"", "zero": bytes(size), "overwrite": rng.bytes(size)}[kind]
    return data[:start] + replacement + data[start + size :]


def read_checksums(path):
    frames, error = read_until_error(path)
    return [zlib.crc32(frame.pixels) for frame in frames], error


def is_detectable(suffix, codec, kind):
    """False where docs/video.md says that the format cannot reveal damage inside one frame."""
    if kind in ("truncate", "delete") or suffix in ("mkv", "ogv", "ts"):
        return True
    return kind == "zero" and codec in ("libx264", "libx265")


def run_trials(path, kinds, trial_count):
    expected, error = read_checksums(path)
    assert error is None and len(expected) == FRAME_COUNT, error
    data = path.read_bytes()
    damaged_path = path.with_stem("damaged")
    for kind, seed in product(kinds, range(trial_count)):
        rng = np.random.default_rng([seed, KINDS.index(kind), zlib.crc32(path.name.encode())])
        damaged_path.write_bytes(apply_damage(data, kind, rng))
        actual, error = read_checksums(damaged_path)
        outcome = "reported" if error else "clean" if actual == expected else "missed"
        yield Trial(kind, seed, outcome)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for suffix, codec in FORMATS:
            path = write_healthy_clip(Path(directory), suffix, codec)
            trials = run_trials(path, KINDS, int(sys.argv[1]))
            missed = Counter(trial.kind for trial in trials if trial.outcome == "missed")
            print(suffix, codec, "missed:", {kind: missed[kind] for kind in KINDS}, flush=True)
