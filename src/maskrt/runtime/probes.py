"""Small real runs on the GPU, since an installed library may still fail at its first use."""

import numpy as np
from onnx.parser import parse_model

from maskrt.core.errors import MaskrtError
from maskrt.core.files import compute_sha256
from maskrt.core.manifest import Graph, Manifest, Preprocessing, Tensor
from maskrt.kernels import resize
from maskrt.kernels.device import get_cuda_device
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

_IMAGE = np.full((16, 16, 3), (10, 20, 30), np.uint8)
# One box, whose score is a thousandth of a pixel's channel sum. The convolution needs cuDNN.
_DETECTOR = """
<ir_version: 8, opset_import: ["": 18]>
probe (uint8[1, 3, 1, 1] image) => (float[1, 1, 4] boxes, float[1, 1, 1] scores)
<float[1, 3, 1, 1] weights = {0.001, 0.001, 0.001}, int64[1] axis = {3},
 float[4] corners = {0, 0, 100, 100}>
{
    pixels = Cast<to = 1>(image)
    sums = Conv(pixels, weights)
    scores = Squeeze(sums, axis)
    boxes = Mul(scores, corners)
}
"""


def probe_kernel() -> None:
    """Compile and launch a CUDA kernel; raise unless its result is right."""
    device = get_cuda_device()
    planes = device.xp.empty((3, 1, 1), np.uint8)
    resize(_IMAGE, planes)
    actual = device.download(planes).ravel().tolist()
    if actual != (expected := _IMAGE[0, 0].tolist()):
        raise MaskrtError(f"a kernel gave {actual}, expected {expected}")


def probe_engine(engine: str) -> None:
    """Load and run a one-layer detector with that library; raise unless its result is right."""
    onnx = parse_model(_DETECTOR).SerializeToString()
    inputs = (Tensor("image", "uint8", (1, 3, 1, 1)),)
    outputs = Tensor("boxes", "float32", (1, 1, 4)), Tensor("scores", "float32", (1, 1, 1))
    manifest = Manifest(
        pipeline="usd",
        labels=("probe",),
        preprocessing=Preprocessing(1, 1),
        graphs={"detector": Graph("probe.onnx", inputs, outputs)},
        files={"probe.onnx": compute_sha256(onnx)},
    )
    model = Model(Bundle(manifest, {"probe.onnx": onnx}), "cuda", Settings(0.01, engine=engine))
    actual = model(_IMAGE).scores.tolist()
    expected = int(_IMAGE[0, 0].sum()) / 1000
    if len(actual) != 1 or abs(actual[0] - expected) > 1e-3:
        raise MaskrtError(f"a small engine gave the scores {actual}, expected [{expected}]")
