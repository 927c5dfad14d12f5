"""The GPU check's measurements. Each runs in a process of its own, and prints one line of JSON.

Times are medians by the wall clock, from a call until its results are on the host.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskrt import Tracer
from maskrt.api import open_bundle
from maskrt.benchmarks.accuracy import get_default_conf, get_primary_ap, read_ground_truth
from maskrt.cli import cli
from maskrt.kernels.batch import Batch
from maskrt.media.images import sample_photos
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

FRAME_SIZE = 1920, 1080
OBJECT_COUNT = 10
RUN_COUNT = 300
MAX_OUTSIDE_MS = {"usd": 0.15, "mdnn": 1.5}
MIN_SPEEDUP = 3
MAX_AP_DIFFERENCE = 0.3

Report = dict[str, Any]


def make_frame(bundle: Bundle) -> np.ndarray:
    """A 1080p frame: one sample photo for MDNN, and a 4x3 mosaic of them for a detector."""
    columns, rows = (4, 3) if bundle.manifest.pipeline == "usd" else (1, 1)
    tile_size = FRAME_SIZE[0] // columns, FRAME_SIZE[1] // rows
    tiles = [np.array(Image.open(path).resize(tile_size)) for path in sample_photos()[:3]]
    return np.vstack(
        [
            np.hstack([tiles[(row + column) % len(tiles)] for column in range(columns)])
            for row in range(rows)
        ]
    )


def load_for_frame(bundle: Bundle, frame: np.ndarray, **options: Any) -> Model:
    """A detector gets the score threshold at which it finds OBJECT_COUNT objects."""
    settings = Settings(**options)
    if bundle.manifest.pipeline == "usd":
        scores = Model(bundle, "cpu", Settings(conf=0.001))(frame).scores
        settings = replace(settings, conf=float(scores[: OBJECT_COUNT + 1][-2:].mean()))
    return Model(bundle, "cuda", settings)


def measure_milliseconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(RUN_COUNT + RUN_COUNT // 10):
        start = time.perf_counter()
        function()
        durations.append(1000 * (time.perf_counter() - start))
    return round(statistics.median(durations[-RUN_COUNT:]), 4)


def measure_engines(model: Model, bundle: Bundle) -> float:
    """A CUDA graph of the engines alone, launched and synchronised on the worker thread."""
    engines = [model.backend.open_engine(bundle, role) for role in bundle.manifest.graphs]

    def enqueue_engines(batch: Batch) -> None:
        for engine in engines:
            engine(engine.inputs)

    runner = model.backend.prepare_steps([enqueue_engines])

    def time_engines(batch: Batch) -> float:
        return measure_milliseconds(lambda: runner.run_step(enqueue_engines, batch))

    return model.backend.process_batch(time_engines, [], [], [])


def measure_throughput(model: Model, frames: Sequence[Any]) -> int:
    """Frames a second from eight calling threads."""
    batch = list(frames[: model.settings.batch_size])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model, [batch] * 8))
        start = time.perf_counter()
        frame_count = sum(map(len, pool.map(model, [batch] * RUN_COUNT)))
    return round(frame_count / (time.perf_counter() - start))


def measure_latency(model_name: str) -> Report:
    bundle = open_bundle(model_name)
    frame = make_frame(bundle)
    model = load_for_frame(bundle, frame)
    device_frame = model.backend.device.upload_shared(frame)
    total_ms = measure_milliseconds(lambda: model(device_frame))
    engines_ms = measure_engines(model, bundle)
    with Tracer() as tracer:
        for _ in range(RUN_COUNT):
            model(device_frame)
    outside_ms = round(total_ms - engines_ms, 4)
    is_captured = model.pipeline.runner.is_captured
    return {
        "ok": is_captured and outside_ms <= MAX_OUTSIDE_MS[bundle.manifest.pipeline],
        "engine": model.engine,
        "precision": bundle.manifest.precision,
        "is_captured": is_captured,
        "objects": len(model(frame)),
        "device_frame_ms": total_ms,
        "engines_ms": engines_ms,
        "outside_engines_ms": outside_ms,
        "host_frame_ms": measure_milliseconds(lambda: model(frame)),
        "host_frames_per_second": measure_throughput(model, [frame]),
        "spans_ms": {name: round(ms / RUN_COUNT, 4) for name, ms in tracer.totals_ms().items()},
    }


def measure_speedup(model_name: str) -> Report:
    """Beside Ultralytics' fastest way to full-size masks. Both start from a host frame."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks" / "peers"))
    from ultralytics_gpu import make_predictors

    bundle = open_bundle(model_name)
    frame = make_frame(bundle)
    model = load_for_frame(bundle, frame)
    side = bundle.manifest.preprocessing.width
    with tempfile.TemporaryDirectory() as directory:
        predictors = make_predictors(frame, side, len(model(frame)), Path(directory))
        peer_ms = {name: measure_milliseconds(predict) for name, predict in predictors.items()}
    own_ms = measure_milliseconds(lambda: model(frame))
    speedup = round(min(peer_ms.values()) / own_ms, 2)
    return {"ok": speedup >= MIN_SPEEDUP, "ms": own_ms, "peer_ms": peer_ms, "speedup": speedup}


def measure_accuracy(model_name: str, images: str, annotations: str) -> Report:
    bundle = open_bundle(model_name)
    settings = Settings(get_default_conf(Path(annotations)))
    ap = {}
    for device in ("cuda", "cpu"):
        model = Model(bundle, device, settings)
        ground_truth = read_ground_truth(model.manifest, Path(images), Path(annotations), None)
        metrics = ground_truth.evaluate(model)
        kind, value = get_primary_ap(metrics)
        ap[device] = round(100 * value, 2)
    return {"ok": abs(ap["cuda"] - ap["cpu"]) <= MAX_AP_DIFFERENCE, "kind": kind, **ap}


def run_command(*arguments: str) -> Report:
    """A maskrt command, which raises if it fails."""
    cli.main(list(arguments), standalone_mode=False)
    return {"ok": True}


MEASUREMENTS = {
    "latency": measure_latency,
    "speedup": measure_speedup,
    "accuracy": measure_accuracy,
    "command": run_command,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    print(json.dumps(MEASUREMENTS[options.measurement](*options.arguments)))


if __name__ == "__main__":
    main()
