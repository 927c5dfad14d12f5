"""Inputs and outputs of `maskrt segment`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

import maskrt
from support.clips import write_clip
from support.networks import make_red_box_image

# The command, with a model that is slow enough for a test to interrupt the job.
_SLOW_CLI_SCRIPT = """
import signal, time
from maskrt.cli import main
from maskrt.runtime.model import Model

call = Model.predict_batch
Model.predict_batch = lambda *arguments: time.sleep(0.05) or call(*arguments)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
main()
"""


def write_image(path, right=50, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_red_box_image(96, 128, (10, 20, right, 61))).save(path, **options)
    return path


def write_truncated_clip(path, frame_count):
    """The header states 100 frames, and the file ends after about `frame_count` of them."""
    write_clip(path, 100, codec="mpeg4", movflags="faststart")
    data = path.read_bytes()
    start = data.index(b"mdat")
    path.write_bytes(data[: start + (len(data) - start) * frame_count // 100])
    return path


def read_result_lines(directory):
    return [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]


def count_lines(directory):
    """Count complete lines. Safe while the file is being written."""
    path = directory / "results.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def read_output_files(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@contextmanager
def start_segment_process(*arguments):
    """Run `maskrt segment` in a subprocess, so that a test can send it signals."""
    with subprocess.Popen(
        [sys.executable, "-c", _SLOW_CLI_SCRIPT, "segment", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(Path(maskrt.__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
