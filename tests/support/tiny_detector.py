"""Writes a detector with seeded weights. As a script, it takes the ONNX file's path."""

import sys

import numpy as np
import onnx
from onnx import numpy_helper, parser

# YOLOv8's output layout, with two classes and 64 anchors.
_DETECTOR = """
<ir_version: 8, opset_import: ["": 17]>
detector (float[1, 3, 64, 64] images) => (float[1, 6, 64] output) {
    maps = Conv <strides = [8, 8]> (images, weights)
    shape = Constant <value_ints = [1, 6, 64]> ()
    logits = Reshape (maps, shape)
    probabilities = Sigmoid (logits)
    output = Mul (probabilities, scales)
}
"""


def write_onnx_detector(path):
    model = parser.parse_model(_DETECTOR)
    weights = np.random.default_rng(0).normal(0, 0.1, (6, 3, 8, 8))
    scales = np.array([64, 64, 30, 30, 1, 1])[:, None]
    for name, array in ("weights", weights), ("scales", scales):
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    onnx.save(model, path)


if __name__ == "__main__":
    write_onnx_detector(sys.argv[1])
