"""Writes the single graph in the layout of DeepStream's Mask R-CNN parser, with its config.

The parser is NvDsInferParseCustomMrcnnTLTV2, in DeepStream's nvdsinfer_custombboxparser.cpp.
"""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from maskrt.core.manifest import Manifest
from maskrt.export.bundling.assembly import describe_tensors
from maskrt.export.deployment.outputs import validate_output_files, write_files
from maskrt.export.graph.builder import Builder, make_value_info

log = logging.getLogger(__name__)

_MIN_MASK_SIZE = 32
_MASK_CELL_BUDGET = 100 * 80 * _MIN_MASK_SIZE**2
DETECTIONS_OUTPUT = "generate_detections"
MASKS_OUTPUT = "mask_fcn_logits/BiasAdd"
_PARSER_LIBRARY = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"


class DeepStreamDirectory:
    def __init__(self, directory: Path) -> None:
        self.graph = directory / "model.onnx"
        self.labels = directory / "labels.txt"
        self.config = directory / "config_infer_primary.txt"

    def validate(self, overwrite: bool) -> None:
        validate_output_files(
            [self.graph, self.labels, self.config, *self._find_engines()], overwrite
        )

    def write(
        self, model: onnx.ModelProto, manifest: Manifest, conf: float, overwrite: bool
    ) -> None:
        """`model` is a single graph with masks."""
        self.validate(overwrite)
        files = {
            self.graph: convert_layout(model, len(manifest.labels)).SerializeToString(),
            self.labels: format_labels(manifest.labels).encode(),
            self.config: self._format_config(manifest, conf).encode(),
        }
        # nvinfer would go on loading an earlier export's engine.
        write_files(files, self._find_engines())

    def _find_engines(self) -> list[Path]:
        return sorted(self.graph.parent.glob(f"{self.graph.name}_b*.engine"))

    def _format_config(self, manifest: Manifest, conf: float) -> str:
        spec = manifest.preprocessing
        return f"""\
[property]
gie-unique-id=1
onnx-file={self.graph.name}
labelfile-path={self.labels.name}
# nvinfer saves its engine under this name, in which b1 is the batch size.
model-engine-file={self.graph.name}_b1_gpu0_fp32.engine
batch-size=1
# The graph sets each layer's precision. Its NMS needs FP32, so network-mode must stay 0.
network-mode=0
strongly-typed=1
# The graph takes pixels in 0..255, resized bilinearly, and normalises them.
net-scale-factor=1.0
model-color-format={0 if spec.channels == 3 else 2}
scaling-filter=1
maintain-aspect-ratio={int(spec.letterbox)}
symmetric-padding={int(spec.letterbox and spec.anchor == "centre")}
# Instance segmentation, with no clustering after the graph's NMS.
network-type=3
cluster-mode=4
output-instance-mask=1
segmentation-threshold=0.5
# The parser indexes the masks with this value, so it must equal the graph's class count.
num-detected-classes={len(manifest.labels)}
parse-bbox-instance-mask-func-name=NvDsInferParseCustomMrcnnTLTV2
custom-lib-path={_PARSER_LIBRARY}

[class-attrs-all]
pre-cluster-threshold={conf}
"""


def get_max_mask_size(row_count: int, class_count: int) -> int:
    """The parser reads a mask for every class, so the output grows with rows × classes × size²."""
    return max(math.isqrt(_MASK_CELL_BUDGET // (row_count * class_count)), _MIN_MASK_SIZE)


def convert_layout(single_graph: onnx.ModelProto, class_count: int) -> onnx.ModelProto:
    """Return the graph with nvinfer's float input, and the parser's two outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(single_graph)
    graph = model.graph
    shapes = {tensor.name: tensor.shape for tensor in describe_tensors(graph.output)}
    batch, row_count, *mask_shape = shapes["masks"]
    op = Builder("deepstream")
    corners = op("Gather", "boxes", [1, 0, 3, 2], axis=2)  # the parser's rows start y1, x1, y2, x2
    class_ids = op("Cast", "class_ids", to=TensorProto.FLOAT)
    columns = (op("Unsqueeze", name, [2]) for name in (class_ids, "scores"))
    op("Concat", corners, *columns, axis=2, out=DETECTIONS_OUTPUT)
    op("Expand", op("Unsqueeze", "masks", [2]), [1, 1, class_count, 1, 1], out=MASKS_OUTPUT)
    graph.node.extend(op.nodes)
    graph.initializer.extend(op.constants)
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.output[:]
    graph.output.append(make_value_info(DETECTIONS_OUTPUT, np.float32, [batch, row_count, 6]))
    graph.output.append(
        make_value_info(MASKS_OUTPUT, np.float32, [batch, row_count, class_count, *mask_shape])
    )
    return model


def format_labels(labels: Sequence[str]) -> str:
    """One label a line. nvinfer cuts a line at `;` and skips empty lines, with no escapes."""
    lines = []
    for class_id, label in enumerate(labels):
        line = re.sub(r"[\r\n\0]+", " ", label).replace(";", ",") or str(class_id)
        if line != label:
            log.warning("DeepStream's label file cannot store %r, so it has %r", label, line)
        lines.append(line)
    return "\n".join(lines) + "\n"
