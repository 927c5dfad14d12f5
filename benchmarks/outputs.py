"""Times overlays, cut-outs and 12 MP JPEG directories against another checkout of maskrt.

python benchmarks/outputs.py BASELINE/src PHOTO_DIRECTORY [MODEL...]

With models, which the baseline must be able to load, it times JPEG files with --no-overlays; else
the outputs. The 12 MP JPEGs are enlarged photos with seeded noise,
which makes them as large as a phone's.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import maskrt
from maskrt.cli import cli

try:
    from maskrt.media.outputs.images import encode_outputs
    from maskrt.media.visualization import draw_instances
except ImportError:  # the baseline is release 0.1.0
    from maskrt.media.draw import draw_on as draw_instances
    from maskrt.media.pictures import encode_pictures as encode_outputs

PHOTO_SIZE = (4032, 3024)
FILE_COUNTS = 16, 96  # the time includes loading the model, which the larger directory amortizes


def enlarge_photo(path: Path, size: tuple[int, int], noise: float = 3.5) -> np.ndarray:
    pixels = np.asarray(Image.open(path).convert("RGB").resize(size))
    grain = np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32)
    return (pixels + noise * grain).clip(0, 255).astype(np.uint8)


def make_ellipses(size: tuple[int, int], count: int, radius: float) -> maskrt.Instances:
    """`radius` is a fraction of the image's sides."""
    centers = np.random.default_rng(0).uniform(radius, 1 - radius, (count, 2))
    y, x = np.ogrid[0 : 1 : size[0] * 1j, 0 : 1 : size[1] * 1j]
    dense = [(x - cx) ** 2 + (y - cy) ** 2 < radius**2 for cx, cy in centers]
    masks = maskrt.Masks.from_dense(np.array(dense))
    return maskrt.Instances(size, masks.boxes(), [0.9] * count, [0] * count, ("a", "b"), masks)


def write_inputs(directory: Path, photos: list[Path]) -> dict[str, tuple]:
    for orientation, name in (1, "landscape"), (6, "portrait"):
        (exif := Image.Exif())[0x0112] = orientation
        for index, path in enumerate(photos[:2]):
            image = Image.fromarray(enlarge_photo(path, PHOTO_SIZE))
            image.save(first := directory / f"{name}{index}.jpg", quality=92, exif=exif)
            for count in FILE_COUNTS:
                (copy_directory := directory / f"{name}-{count}").mkdir(exist_ok=True)
                for copy_index in range(index, count, 2):
                    (copy_directory / f"{copy_index}.jpg").write_bytes(first.read_bytes())
    print(f"JPEG size: {first.stat().st_size / 1e6:.1f} MB")
    photo, frame = enlarge_photo(photos[0], PHOTO_SIZE), enlarge_photo(photos[0], (1920, 1080), 1)
    subject, crowd = (1, 0.35), (10, 0.1)
    return {
        "draw 10 masks at 1080p": ("draw", frame, crowd),
        "12 MP overlay": ("overlay", photo, subject),
        "12 MP cut-out": ("cutouts", photo, subject),
        "10 cut-outs at 1080p": ("cutouts", frame, crowd),
    }


def make_job(kind: str, *arguments: object) -> Callable[[], object]:
    if kind == "call":
        return partial(maskrt.load(arguments[0], device="cpu"), arguments[1])
    if kind == "segment":
        return partial(run_segment, *arguments)
    pixels, ellipses = arguments
    instances = make_ellipses(pixels.shape[:2], *ellipses)
    if kind == "draw":
        return partial(draw_instances, pixels.copy(), instances)
    return partial(encode_outputs, pixels, instances, {kind: "output"})


def run_segment(*arguments: object) -> None:
    with tempfile.TemporaryDirectory() as output:
        command = ["segment", *map(str, arguments), "--device", "cpu", "-o", output]
        cli.main(command, standalone_mode=False)


def serve_jobs(path: Path) -> None:
    """Run each job that is named on stdin, and print its milliseconds."""
    responses, sys.stdout = sys.stdout, sys.stderr
    cases, jobs = pickle.loads(path.read_bytes()), {}
    for name in map(str.strip, sys.stdin):
        if name not in jobs:
            jobs[name] = make_job(*cases[name])
        start = time.perf_counter()
        jobs[name]()
        print(1000 * (time.perf_counter() - start), file=responses, flush=True)


def request_timing(worker: subprocess.Popen, name: str) -> float:
    print(name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare_checkouts(directory: Path, baseline: str, photos: str, *models: str) -> None:
    from timing import describe_machine, run_interleaved  # the baseline cannot import it

    print(describe_machine("numba", "pillow", "simplejpeg"))
    cases = write_inputs(directory, sorted(Path(photos).iterdir()))
    if models:
        cases = {}
    for model in models:
        for name in ("landscape", "portrait"):
            prefix = f"{Path(model).name}, {name}"
            cases[f"{prefix}: model(path)"] = "call", model, directory / f"{name}0.jpg"
            for count in FILE_COUNTS:
                arguments = "segment", directory / f"{name}-{count}", "-m", model, "--no-overlays"
                cases[f"{prefix}: {count} files"] = arguments
    (path := directory / "cases.pickle").write_bytes(pickle.dumps(cases))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start_worker = partial(subprocess.Popen, [sys.executable, __file__, path], text=True, **options)
    with start_worker(env={**os.environ, "PYTHONPATH": baseline}) as old, start_worker() as new:
        print(f"{'':52} baseline ms  this ms  speed-up")
        for name in cases:
            timers = {
                "old": partial(request_timing, old, name),
                "new": partial(request_timing, new, name),
            }
            old_ms, new_ms = run_interleaved(
                timers, rounds=1, runs=1 if "files" in name else 5
            ).values()
            print(f"{name:52} {old_ms:11.1f} {new_ms:8.1f} {old_ms / new_ms:8.2f}x", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve_jobs(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            compare_checkouts(Path(name), *sys.argv[1:])
