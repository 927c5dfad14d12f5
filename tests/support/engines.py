import numpy as np
import onnx
import pytest

from maskrt.export.precision import int8
from maskrt.export.precision.half import to_half
from maskrt.export.precision.ranges import measure_ranges
from maskrt.runtime.engines.building import ShapeProfile, build_engine


def assert_builds_in_every_precision(bundle):
    """Build TensorRT-RTX engines, without an accuracy check: seeded weights detect nothing."""
    trt = pytest.importorskip("tensorrt_rtx")
    preprocessing = bundle.manifest.preprocessing
    shape = 1, preprocessing.channels, preprocessing.height, preprocessing.width
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for role, graph in bundle.manifest.graphs.items():
        variants = [model := onnx.load_from_string(bundle.graph(role))]
        if role != "head":
            variants.append(to_half(model))
            if layers := set(int8.find_quantizable_layers(model)):
                ranges = measure_ranges(model, int8.find_calibration_tensors(model), [image])
                variants.append(int8.quantize_for_tensorrt(model, layers, ranges))
        engine_sizes = [
            len(
                build_engine(
                    trt, variant.SerializeToString(), graph, ShapeProfile((1, 2, 4), 100), None
                )
            )
            for variant in variants
        ]
        assert engine_sizes[0] > 0.8 * len(bundle.graph(role)), (role, engine_sizes)
        if len(bundle.graph(role)) > 10e6:  # a smaller graph's engine is mostly kernels
            assert all(size < engine_sizes[0] for size in engine_sizes[1:]), (role, engine_sizes)
