"""Time for each GFLOP of Darknet networks at 416×416 on the CPU, with seeded weights."""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import describe_machine, time_interleaved

from maskrt.export.importers.darknet import import_darknet
from maskrt.export.importers.darknet.layers import Convolution, read_network
from maskrt.runtime.engines.onnx_runtime import CpuEngine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.darknet import write_darknet

SIZE = 416, 416

if __name__ == "__main__":
    image = np.random.default_rng(0).integers(0, 256, (1, 3, *SIZE), np.uint8)
    jobs = {}
    for cfg in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            weights = write_darknet(Path(directory), Path(cfg).read_text())["weights"]
            engine = CpuEngine(import_darknet(cfg, weights, size=SIZE).graph("detector"))
        jobs[cfg] = partial(engine, {"image": image})
    print(describe_machine("onnxruntime"))
    for cfg, time_ms in time_interleaved(jobs, 4, 5).items():
        layers = [
            layer for layer in read_network(cfg, SIZE).layers if isinstance(layer, Convolution)
        ]
        gflop = sum(2 * math.prod((*layer.kernel, *layer.shape[1:])) for layer in layers) / 1e9
        print(
            f"{Path(cfg).stem:14} {gflop:5.1f} GFLOP  {time_ms:6.1f} ms  "
            f"{time_ms / gflop:.2f} ms/GFLOP"
        )
