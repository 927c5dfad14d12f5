"""COCO AP of a bundle in each precision and graph variant, all run on the CPU.

TensorRT's variants are simulated: FP16 by rounding every weight and result, and INT8 by running its
Q/DQ pairs as written.
"""

import argparse

import onnx

from maskrt.api import open_bundle
from maskrt.benchmarks.coco import evaluate_coco
from maskrt.core.threads import get_cpu_count
from maskrt.export.precision import set_precision
from maskrt.export.precision.half import to_half
from maskrt.media.datasets.coco import read_dataset
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "images", "annotations"):
        parser.add_argument(argument)
    parser.add_argument("--calibration", help="image directory; without it, INT8 is not measured")
    args = parser.parse_args()
    bundle = open_bundle(args.model)
    half = to_half(onnx.load_from_string(bundle.graph("detector")), simulate=True)
    engines = {
        "FP32": CpuEngine(bundle.graph("detector")),
        "FP16, simulated": CpuEngine(half.SerializeToString(), optimise=False),
    }
    if args.calibration:
        int8 = set_precision(bundle, "int8", args.calibration)
        engines["INT8 for the CPU"] = CpuEngine(int8.graph("detector", "cpu"))
        engines["INT8 for TensorRT, simulated"] = CpuEngine(
            int8.graph("detector", "gpu"), optimise=False
        )
    # Without `threads`, `evaluate` would open new engines and ignore the one set below.
    model = Model(bundle, "cpu", Settings(conf=0.005, threads=get_cpu_count()))
    dataset = read_dataset(args.images, args.annotations, model.labels)
    for name, engine in engines.items():
        model.pipeline.detector = engine
        metrics = evaluate_coco(model, dataset)
        print(
            f"{name:30}",
            *(f"{kind} AP {100 * metrics[kind]['ap']:.2f}" for kind in ("box", "mask")),
        )
