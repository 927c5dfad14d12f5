"""Imports the published YOLOX-nano, and verifies that it is the network that its head fits."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.export.graph.traversal import find_constants, map_producers, trace_first_inputs
from maskrt.export.importers.onnx_detector import import_detector
from maskrt.export.presets.coco_labels import COCO_LABELS
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

# A 16:9 frame is 448x256, which has 8% more pixels than 416x256 and almost no padding.
_DEFAULT_SIZE = 448, 448
# The stride and the channel count of the taps that the head reads, in order.
_TAP_SHAPES = [(4, 32), (8, 64), (8, 64), (16, 128), (16, 128)]
# The best detection in sample photos' top left square: its label, score and xyxy box.
_EXPECTED_DETECTIONS = {
    "astronaut": ("person", 0.92, (12, 23, 384, 502)),
    "coffee": ("cup", 0.63, (153, 48, 400, 299)),
}
_SCORE_TOLERANCE = 0.1
_BOX_TOLERANCE = 10  # pixels


def build_yolox_bundle(path: Path, size: tuple[int, int] | None) -> Bundle:
    size = size or _DEFAULT_SIZE
    if size[0] % 32 or size[1] % 32:
        raise MaskrtError(f"--size must be a multiple of 32, got {size[1]}x{size[0]}")
    # The file declares 416x416, although no layer depends on that size.
    model = onnx.load(path)
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    dimensions[2].dim_param, dimensions[3].dim_param = "height", "width"
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "candidates"
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, dynamic_path := Path(directory) / path.name)
        bundle = import_detector(dynamic_path, COCO_LABELS, size)
        # The stored detections are for the default size.
        is_default = size == _DEFAULT_SIZE
        verify_detector(
            bundle if is_default else import_detector(dynamic_path, COCO_LABELS, _DEFAULT_SIZE),
            path,
        )
    return bundle


def find_stage_ends(bundle: Bundle) -> dict[str, tuple[str, ...]]:
    """Return the manifest's `stage_ends`. Taps end both stages at strides 8 and 16."""
    graph = onnx.load_from_string(bundle.graph("detector")).graph
    producers, constants = map_producers(graph.node), find_constants(graph)
    # At stride 32, the backbone's output goes through one convolution to the first upsampling.
    upsampled = next(node.input[0] for node in graph.node if node.op_type == "Resize")
    convolution = trace_first_inputs(producers, upsampled, {"Mul", "Sigmoid"})[-1]
    backbone32 = producers[convolution].input[0]
    # The neck's output is the input of the detection head's only 256-channel convolution.
    neck32 = [
        node.input[0]
        for node in graph.node
        if node.op_type == "Conv" and constants[node.input[1]].dims[:2] == [64, 256]
    ][-1]
    _, backbone8, neck8, backbone16, neck16, *_ = (tap.source for tap in bundle.manifest.taps)
    return bundle.manifest.stage_ends | {
        "backbone": (backbone8, backbone16, backbone32),
        "neck": (neck8, neck16, neck32),
    }


def verify_detector(bundle: Bundle, path: Path) -> None:
    """Exports of the same weights differ in their tensor names, so check structure and results."""
    tap_shapes = [(tap.stride, tap.channels) for tap in bundle.manifest.taps]
    if tap_shapes[: len(_TAP_SHAPES)] != _TAP_SHAPES:
        raise MaskrtError(
            f"{path} has feature maps with (stride, channels) {tap_shapes}, expected {_TAP_SHAPES}"
        )
    model = Model(bundle, "cpu", Settings(conf=0.05))
    paths = {sample_path.stem: sample_path for sample_path in sample_photos()}
    for name, (label, score, box) in _EXPECTED_DETECTIONS.items():
        image = read_image(paths[name])
        side = min(image.shape[:2])
        instances = model(image[:side, :side])
        is_match = (
            (np.array(instances.labels, str) == label)
            & (np.abs(instances.scores - score) < _SCORE_TOLERANCE)
            & (np.abs(instances.boxes - box) < _BOX_TOLERANCE).all(axis=1)
        )
        if not is_match.any():
            raise MaskrtError(
                f"{path} does not detect the {label} at {box} in the sample photo {name}, as "
                "YOLOX-nano does; import it with `maskrt export --onnx` instead"
            )
