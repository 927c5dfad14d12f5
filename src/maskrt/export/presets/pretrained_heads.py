"""The pretrained heads. Weights may be stored in FP16, to keep the package small."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper

from maskrt.core.labels import normalize_class_name
from maskrt.core.manifest import Manifest, Origin
from maskrt.export.graph.attach_head import HEAD_ORIGIN, attach_head
from maskrt.export.presets.coco_labels import COCO_LABELS
from maskrt.export.presets.dct import compute_dct_dictionary
from maskrt.export.presets.dinov2 import DINOV2_WEIGHTS
from maskrt.export.presets.head_paths import (
    LARGE_PORTABLE_HEAD,
    PORTABLE_HEAD,
    PORTABLE_HEADS,
    PRETRAINED_HEADS_DIRECTORY,
)
from maskrt.export.presets.large_head import insert_trunk
from maskrt.runtime.bundle import DICTIONARY_FILE_NAME, Bundle, parse_dictionary

_SOURCES = {
    "mdnn": "maskrt, fitted on DUTS-TR and COCO",
    PORTABLE_HEAD: (
        "maskrt's portable head: MobileNetV4 (timm, Apache-2.0) tuned on COCO and DUTS-TR"
    ),
    LARGE_PORTABLE_HEAD: (
        "maskrt's large portable head: DINOv2-S (Apache-2.0) and the portable head, with decoders "
        "fitted on COCO and DUTS-TR"
    ),
}


def attach_pretrained_head(bundle: Bundle, name: str = PORTABLE_HEAD) -> Bundle:
    """A portable head works with any detector; any other only with its preset's network."""
    origin = Origin(
        name=HEAD_ORIGIN,
        licence="Apache-2.0" if name in PORTABLE_HEADS else "MIT",
        source=_SOURCES.get(name, "maskrt, fitted on COCO"),
    )
    return attach_head(bundle, *load_adapted_head(name, bundle.manifest), origin)


def find_portable_head(manifest: Manifest) -> str | None:
    """Return the name of the bundle's pretrained portable head, or None if it has another."""
    titles = {name: _SOURCES[name].partition(":")[0] for name in PORTABLE_HEADS}
    sources = [origin.source or "" for origin in manifest.origins if origin.name == HEAD_ORIGIN]
    return next((n for n, title in titles.items() for s in sources if s.startswith(title)), None)


def load_adapted_head(name: str, manifest: Manifest) -> tuple[onnx.ModelProto, np.ndarray | None]:
    """As `load_pretrained_head`, with a portable head adapted to a bundle's labels and channels."""
    head, dictionary = load_pretrained_head(name)
    if name in PORTABLE_HEADS:
        map_class_embedding(head, manifest.labels)
        if manifest.preprocessing.channels == 1:
            _adapt_to_grayscale(head)
    return head, dictionary


def load_pretrained_head(name: str) -> tuple[onnx.ModelProto, np.ndarray | None]:
    """A head in FP32, and its dictionary if it has one."""
    head = onnx.load(PRETRAINED_HEADS_DIRECTORY / name / "head.onnx")
    for constant in head.graph.initializer:
        if constant.data_type == onnx.TensorProto.FLOAT16:
            _convert_initializer(constant, np.float32)
    if name == LARGE_PORTABLE_HEAD:
        insert_trunk(head, safetensors.numpy.load_file(DINOV2_WEIGHTS.fetch()))
    if name in PORTABLE_HEADS:
        atom_count = head.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
        return head, compute_dct_dictionary(math.isqrt(atom_count))
    dictionary_path = PRETRAINED_HEADS_DIRECTORY / name / DICTIONARY_FILE_NAME
    if not dictionary_path.exists():
        return head, None
    return head, parse_dictionary(dictionary_path.read_bytes(), DICTIONARY_FILE_NAME)


def pack_weights(head: onnx.ModelProto) -> onnx.ModelProto:
    """Store the convolution weights in FP16, in place, for `load_pretrained_head` to restore."""
    kernels = {node.input[1] for node in head.graph.node if node.op_type == "Conv"}
    for constant in head.graph.initializer:
        if constant.name in kernels:
            _convert_initializer(constant, np.float16)
    return head


def map_class_embedding(head: onnx.ModelProto, labels: Sequence[str]) -> None:
    """Reindex a portable head's class embedding by `labels`, in place, if it has one.

    As trained, row 0 is for an unknown class, and COCO's classes follow.
    """
    coco_rows = {normalize_class_name(label): row for row, label in enumerate(COCO_LABELS, start=1)}
    rows = [coco_rows.get(normalize_class_name(label), 0) for label in labels]
    for table in head.graph.initializer:
        if table.name.endswith("class_embedding.weight"):
            table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[rows], table.name))


def _adapt_to_grayscale(head: onnx.ModelProto) -> None:
    """Repeat the image's one plane, once it is float: TensorRT cannot concatenate uint8."""
    nodes = head.graph.node
    index, cast = next(
        (i, n) for i, n in enumerate(nodes) if n.op_type == "Cast" and "image" in n.input
    )
    nodes.insert(index + 1, onnx.helper.make_node("Concat", ["grey"] * 3, cast.output, axis=1))
    cast.output[0] = "grey"


def _convert_initializer(constant: onnx.TensorProto, dtype: type) -> None:
    values: np.ndarray = numpy_helper.to_array(constant).astype(dtype)
    constant.CopyFrom(numpy_helper.from_array(values, constant.name))
