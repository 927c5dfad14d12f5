"""Converts a graph to FP16 with explicit casts and weights, as strongly typed TensorRT requires."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from maskrt.core.errors import MaskrtError
from maskrt.export.graph.editor import GraphEditor
from maskrt.export.graph.traversal import SHAPE_OPERATORS, find_constants
from maskrt.export.precision.analysis import CONVOLUTIONS, MATRIX_PRODUCTS, GraphAnalysis
from maskrt.export.precision.ranges import measure_ranges

FP16_MAX = float(np.finfo(np.float16).max)
_FP16_MIN_NORMAL = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 2  # other images may give activations this many times larger than the measured ones

# The operators that may run in FP16, with the inputs that have the output's type. Each has an FP16
# kernel in TensorRT and in ONNX Runtime's CUDA provider. Reductions, Pow and Exp overflow easily.
_TYPED_INPUTS = {
    **dict.fromkeys(
        """AveragePool DepthToSpace Elu Erf Expand Flatten Gather GatherElements Gelu
        GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity LeakyRelu MaxPool Neg Relu
        Reshape Resize Sigmoid Slice Softmax Softplus SpaceToDepth Split Squeeze Tanh Tile Transpose
        Unsqueeze""".split(),
        slice(1),
    ),
    **dict.fromkeys(
        """Add BatchNormalization Clip Concat Div InstanceNormalization LayerNormalization Max Min
        Mul PRelu Sub Sum""".split(),
        slice(None),
    ),
    **dict.fromkeys(CONVOLUTIONS | MATRIX_PRODUCTS, slice(None)),
    "Cast": slice(0),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
# These round nothing and add no cast, so they may follow the last layer in FP16.
_LOSSLESS_OPERATORS = {"Concat", "Identity", "Relu", "Transpose"}


def select_half_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that run in FP16: the layers, and the nodes between them that read only FP16."""
    analysis = GraphAnalysis(model)
    interior = analysis.find_layer_inputs(analysis.layers) - analysis.find_coordinates()
    byte_inputs = {
        value.name
        for value in model.graph.input
        if value.type.tensor_type.elem_type == TensorProto.UINT8
    }
    operators = set(_TYPED_INPUTS)
    half_tensors = set[str]()
    if any(opset.version < 12 for opset in model.opset_import if not opset.domain):
        operators.remove("Clip")  # the CUDA provider has only an FP32 kernel for it

    def can_run_in_half(node: onnx.NodeProto) -> bool:
        if node.op_type not in operators:
            return False
        if interior.isdisjoint(node.output) and node.op_type not in _LOSSLESS_OPERATORS:
            return False
        if node.op_type == "Cast":
            return node.input[0] in byte_inputs  # FP16 represents every byte exactly
        inputs = _get_typed_inputs(node)
        activations = analysis.activations.intersection(inputs)
        constants = (analysis.constants[name] for name in inputs if name in analysis.constants)
        return bool(activations) and activations <= half_tensors and all(map(_fits_half, constants))

    nodes = []
    for node in model.graph.node:
        if node.output[0] in analysis.layers or can_run_in_half(node):
            nodes.append(node)
            half_tensors.update(_get_typed_outputs(node))
    return nodes


def check_overflow(model: onnx.ModelProto, role: str, batches: Sequence[np.ndarray]) -> None:
    """Raise MaskrtError if a tensor that an FP16 node reads or writes nears the FP16 maximum."""
    node_names: dict[str, str] = {}
    for node in select_half_nodes(model):
        for name in (*_get_typed_outputs(node), *_get_typed_inputs(node)):
            node_names.setdefault(name, node.name or node.output[0])
    constants = find_constants(model.graph)
    ranges = measure_ranges(model, node_names.keys() - constants.keys(), batches)
    for name, node_name in node_names.items():
        if name in constants:
            peak = _get_peak(constants[name])
            limit = FP16_MAX
        else:
            peak = (ranges[name] * (-1, 1)).max()
            limit = FP16_MAX / _HEADROOM
        if not peak <= limit:
            raise MaskrtError(
                f"{node_name} in the {role} reaches {peak:,.0f} in tensor {name!r}, and FP16 "
                f"overflows at {FP16_MAX:,.0f}; export this model as fp32"
            )


def to_half(model: onnx.ModelProto, simulate: bool = False) -> onnx.ModelProto:
    """Convert `model` to FP16. Its inputs and outputs keep their types.

    ONNX Runtime's CPU provider computes an FP16 graph in FP32, which hides rounding and overflow.
    With `simulate`, the graph is FP32 but rounds every FP16 weight and result, which shows them.
    """
    editor = GraphEditor(model)
    constants = find_constants(model.graph)
    half_nodes = {node.output[0] for node in select_half_nodes(model)}
    half_names: dict[str, str] = {}

    def add_cast(source: str, output: str, to: int) -> str:
        editor.nodes.append(helper.make_node("Cast", [source], [output], f"{output}/cast", to=to))
        return output

    def convert_input(name: str) -> str:
        if name in half_names:
            return half_names[name]
        if name in constants:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(constants[name]).astype(np.float16)
            result = editor.add_constant(
                f"{name}/half", values.astype(np.float32) if simulate else values
            )
        else:
            result = add_cast(name, f"{name}/half", TensorProto.FLOAT16)
            if simulate:
                result = add_cast(result, f"{name}/rounded", TensorProto.FLOAT)
        half_names[name] = result
        return result

    for node in editor.original_nodes:
        if node.output[0] not in half_nodes:
            if node.op_type in SHAPE_OPERATORS:  # reading a shape needs no cast
                node.input[0] = half_names.get(node.input[0], node.input[0])
            editor.nodes.append(node)
            continue
        inputs = _get_typed_inputs(node)
        outputs = _get_typed_outputs(node)
        node.input[:] = [convert_input(name) if name in inputs else name for name in node.input]
        node.output[: len(outputs)] = [
            f"{name}/exact" if simulate else f"{name}/half" for name in outputs
        ]
        if node.op_type == "Cast" and not simulate:
            next(item for item in node.attribute if item.name == "to").i = TensorProto.FLOAT16
        editor.nodes.append(node)
        for name in outputs:
            if simulate:
                add_cast(f"{name}/exact", f"{name}/half", TensorProto.FLOAT16)
            add_cast(f"{name}/half", name, TensorProto.FLOAT)  # pruned if no FP32 node reads it
            half_names[name] = name if simulate else f"{name}/half"
    return editor.make_model()


def _get_typed_inputs(node: onnx.NodeProto) -> list[str]:
    return [name for name in node.input[_TYPED_INPUTS[node.op_type]] if name]


def _get_typed_outputs(node: onnx.NodeProto) -> list[str]:
    """Other operators' further outputs are indices or statistics, which keep their types."""
    return list(node.output if node.op_type == "Split" else node.output[:1])


def _get_peak(constant: onnx.TensorProto) -> float:
    return float(np.abs(numpy_helper.to_array(constant)).max(initial=0))


def _fits_half(constant: onnx.TensorProto) -> bool:
    """False for an attention mask of -3e38, and for an epsilon that would round to zero."""
    peak = _get_peak(constant)
    underflows = np.prod(constant.dims) == 1 and 0 < peak < _FP16_MIN_NORMAL
    return peak <= FP16_MAX and not underflows
