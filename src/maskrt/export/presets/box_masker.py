"""Opens a portable head on the CPU, for boxes that the caller supplies."""

from collections.abc import Sequence

import onnx

from maskrt.export.presets.head_paths import (
    LARGE_PORTABLE_HEAD,
    PORTABLE_HEAD,
    PRETRAINED_HEADS_DIRECTORY,
)
from maskrt.export.presets.pretrained_heads import load_pretrained_head, map_class_embedding
from maskrt.runtime.box_masks import BoxMasker
from maskrt.runtime.engines.onnx_runtime import CpuEngine

# Least-squares weights of `compute_iou_features` on COCO, from benchmarks/labelling.py.
_IOU_WEIGHTS = {PORTABLE_HEAD: (1.33, -0.42, -0.30), LARGE_PORTABLE_HEAD: (1.90, 0.01, -0.90)}


def load_box_masker(
    name: str = PORTABLE_HEAD, labels: Sequence[str] = ("",), threads: int | None = None
) -> BoxMasker:
    """The masker's class ids index `labels`. A label that COCO lacks is the unknown class."""
    head, dictionary = load_pretrained_head(name)
    assert dictionary is not None
    crop_size = _infer_crop_size(onnx.load(PRETRAINED_HEADS_DIRECTORY / name / "head.onnx"))
    map_class_embedding(head, labels)
    engine = CpuEngine(head.SerializeToString(), threads)
    return BoxMasker(engine, dictionary, crop_size, _IOU_WEIGHTS[name])


def _infer_crop_size(head: onnx.ModelProto) -> int:
    """Return the width of the first convolution's input."""
    graph = onnx.shape_inference.infer_shapes(head).graph
    name = next(node.input[0] for node in graph.node if node.op_type == "Conv")
    crops = next(tensor for tensor in graph.value_info if tensor.name == name)
    return crops.type.tensor_type.shape.dim[-1].dim_value
