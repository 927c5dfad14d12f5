"""Time the work outside the networks in a 1080p frame with ten objects, on two threads.

python benchmarks/frame_overhead.py MODEL [MODEL...]
"""

import statistics
import sys
import time
from collections.abc import Mapping

import numpy as np
from PIL import Image
from timing import describe_machine

import maskrt
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.engines import Engine

OBJECT_COUNT = 10
FRAME_COUNT = 8  # copies, so that a frame is not in the CPU's cache when it arrives
RUN_COUNT = 60


class TimedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.seconds = 0.0

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outputs = self.engine(arrays)
        self.seconds += time.perf_counter() - start
        return outputs


def make_frame() -> np.ndarray:
    """The sample photos in a 2x2 grid."""
    photos = [Image.fromarray(read_image(path)).resize((960, 540)) for path in sample_photos()]
    tiles = [np.asarray(photos[index % len(photos)]) for index in range(4)]
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])


def measure_model(name: str) -> str:
    model = maskrt.load(name, "cpu", threads=2)
    frames = [make_frame() for _ in range(FRAME_COUNT)]
    scores = model(frames[0], conf=0.001).scores
    options = [model.make_options(conf=float(scores[: OBJECT_COUNT + 1][-2:].mean()))]
    engines = {role: TimedEngine(getattr(model.pipeline, role)) for role in model.manifest.graphs}
    vars(model.pipeline).update(engines)
    rows = []
    for index in range(RUN_COUNT):
        for engine in engines.values():
            engine.seconds = 0
        start = time.perf_counter()
        (instances,) = model.predict_batch([frames[index % FRAME_COUNT]], options)
        total = time.perf_counter() - start
        networks = [engine.seconds for engine in engines.values()]
        rows.append([total, *networks, total - sum(networks)])
    medians = [1000 * statistics.median(column) for column in zip(*rows, strict=True)]
    names = "frame", *engines, "outside"
    times = ", ".join(f"{key} {ms:.2f} ms" for key, ms in zip(names, medians, strict=True))
    return f"{name}: {len(instances)} objects, {times} ({medians[-1] / medians[0]:.1%})"


if __name__ == "__main__":
    print(describe_machine("onnxruntime", "numba"))
    for model_name in sys.argv[1:]:
        print(measure_model(model_name))
