"""Replaces slow layers of YOLO networks by faster ones that compute the same values."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from maskrt.export.graph.builder import Builder
from maskrt.export.graph.traversal import (
    Producers,
    find_ancestors,
    find_constants,
    map_producers,
    trace_first_inputs,
)
from maskrt.export.importers.graph_rewrites import get_attribute, replace_producer
from maskrt.export.importers.input_format import Size

Constants = Mapping[str, TensorProto]

_ACTIVATION_OPERATORS = ("Sigmoid", "Mul", "Relu", "LeakyRelu", "HardSwish")
_CHANNEL_BLOCK = 8  # fast convolution kernels need a multiple of it


def fuse_focus_layer(graph: onnx.GraphProto, input_name: str, size: Size) -> None:
    """Replace YOLOX's Focus layer, four strided slices and a convolution, by one convolution."""
    producers, constants = map_producers(graph.node), find_constants(graph)
    node = next((node for node in graph.node if node.op_type == "Conv"), None)
    if node is None or (weights := _get_weights(node, constants)) is None:
        return
    concat = producers.get(node.input[0])
    if concat is None or concat.op_type != "Concat" or get_attribute(concat, "axis") != 1:
        return
    offsets = [
        _find_slice_offsets(producers, constants, name, input_name, size) for name in concat.input
    ]
    if sorted(offsets) != [(0, 0), (0, 1), (1, 0), (1, 1)]:
        return
    kernel, bias = weights
    fused = np.empty((len(kernel), 3, 2 * kernel.shape[2], 2 * kernel.shape[3]), np.float32)
    for (row, column), part in zip(offsets, np.split(kernel, 4, axis=1), strict=True):
        fused[:, :, row::2, column::2] = part
    pads = [2 * pad for pad in get_attribute(node, "pads", [0] * 4)]
    op = Builder(f"{node.output[0]}/focus")
    op("Conv", input_name, fused, bias, pads=pads, strides=[2, 2])
    replace_producer(graph, node.output[0], op)


def fuse_box_distribution(graph: onnx.GraphProto, opset: int) -> None:
    """Compute YOLOv8's expected box distances with reductions.

    ONNX Runtime is several times slower at its Softmax, whose rows have only 16 bins.
    """
    producers, constants = map_producers(graph.node), find_constants(graph)
    for node in [node for node in graph.node if node.op_type == "Conv"]:
        weights = _get_weights(node, constants)
        if weights is None or node.input[0] not in producers or weights[1].any():
            continue
        if weights[0].shape != (1, weights[0].size, 1, 1) or any(get_attribute(node, "pads", [])):
            continue
        name, axes = _trace_transposes(producers, node.input[0], [0, 1, 2, 3])
        softmax = producers.get(name)
        if softmax is None or softmax.op_type != "Softmax":
            continue
        axis = get_attribute(softmax, "axis", -1 if opset >= 13 else 1) % 4
        if axis != axes[1] or (opset < 13 and axis != 3):  # it used to flatten the later axes
            continue
        logits, axes = _trace_transposes(producers, softmax.input[0], axes)
        op = Builder(f"{node.output[0]}/mean")
        maxima = _add_reduction(op, "ReduceMax", logits, axes[1], opset >= 18)
        masses = op("Exp", op("Sub", logits, maxima))
        moments = op("Mul", masses, weights[0].reshape(-1, *[1] * (3 - axes[1])))
        sums = [_add_reduction(op, "ReduceSum", x, axes[1], opset >= 13) for x in (moments, masses)]
        op("Transpose", op("Div", *sums), perm=axes)
        replace_producer(graph, node.output[0], op)


def fuse_prototype_upsampling(graph: onnx.GraphProto, prototypes: str) -> None:
    """Merge the 2x upsampling and the 3x3 convolution before a YOLO segmenter's `prototypes`.

    An output pixel depends on only 2x2 input pixels, so one 2x2 convolution computes the four
    pixel parities as channel groups, with 4/9 of the arithmetic. The pointwise layers that follow
    run on those groups, and the pixels are interleaved last.
    """
    producers, constants = map_producers(graph.node), find_constants(graph)
    chain = trace_first_inputs(producers, prototypes, ("Conv", *_ACTIVATION_OPERATORS))
    upsampling = producers[chain[-1]]
    if len(chain) < 2 or (node := producers[chain[-2]]).op_type != "Conv":
        return
    weights = _get_weights(node, constants)
    if weights is None or weights[0].shape[2:] != (3, 3) or get_attribute(node, "pads") != [1] * 4:
        return
    upsampling_kernel = _get_upsampling_kernel(upsampling, constants, weights[0].shape[1])
    tail_names = find_ancestors(producers, [prototypes], stop_at=[node.output[0]])
    tail = [n for n in graph.node if n.output[0] in tail_names and n.output[0] not in constants]
    if upsampling_kernel is None or not all(
        _is_pointwise(n, constants, {node.output[0], *tail_names}) for n in tail
    ):
        return
    op = Builder(f"{prototypes}/fused")
    # A channel of ones carries the upsampling's bias, which the zero padding must not get.
    features = upsampling.input[0]
    if upsampling.op_type == "ConvTranspose":
        extra_count = upsampling_kernel.shape[0] - constants[upsampling.input[1]].dims[0]
        features = op("Pad", features, [0, 0, 0, 0, 0, extra_count, 0, 0], 1.0)
    kernel = _compose_kernels(upsampling_kernel, weights[0])
    names = {node.output[0]: op("Conv", features, kernel, np.tile(weights[1], 4), pads=[1] * 4)}
    for layer in tail:
        if pointwise := _get_weights(layer, constants):
            tiled = (np.concatenate([values] * 4) for values in pointwise)
            names[layer.output[0]] = op("Conv", names[layer.input[0]], *tiled, group=4)
        else:
            names[layer.output[0]] = op(layer.op_type, *(names[name] for name in layer.input))
            op.nodes[-1].attribute.extend(layer.attribute)
    op("Slice", op("DepthToSpace", names[prototypes], blocksize=2), [1, 1], [-1, -1], [2, 3])
    replace_producer(graph, prototypes, op)


def _compose_kernels(upsampling: np.ndarray, convolution: np.ndarray) -> np.ndarray:
    """Return (4 O, I, 2, 2) from the (I, C, 2, 2) `upsampling` and the (O, C, 3, 3) `convolution`.

    With padding 1, group (row, column) at (i, j) is the pixel (2 i + row - 1, 2 j + column - 1).
    """
    kernel = np.zeros((2, 2, len(convolution), len(upsampling), 2, 2))
    for row, column, y, x in np.ndindex(2, 2, 3, 3):
        (source_y, parity_y), (source_x, parity_x) = divmod(row + y, 2), divmod(column + x, 2)
        product = convolution[:, :, y, x] @ upsampling[:, :, parity_y, parity_x].T
        kernel[row, column, :, :, source_y, source_x] += product
    return kernel.reshape(-1, len(upsampling), 2, 2)


def _get_upsampling_kernel(
    node: onnx.NodeProto, constants: Constants, channel_count: int
) -> np.ndarray | None:
    """Return `node` as a (I, C, 2, 2) transposed convolution, with any bias as further inputs."""
    if node.op_type == "Resize":
        scales = constants.get(node.input[2]) if len(node.input) > 2 else None
        is_doubling = (
            scales is not None
            and numpy_helper.to_array(scales).tolist() == [1, 1, 2, 2]
            and get_attribute(node, "mode", b"nearest") == b"nearest"
            and get_attribute(node, "coordinate_transformation_mode") == b"asymmetric"
            and get_attribute(node, "nearest_mode") == b"floor"
        )
        return np.eye(channel_count)[:, :, None, None] * np.ones((2, 2)) if is_doubling else None
    weights = _get_weights(node, constants, "ConvTranspose", stride=2)
    if weights is None or weights[0].shape[2:] != (2, 2) or get_attribute(node, "output_shape"):
        return None
    if any(get_attribute(node, "pads", [])) or any(get_attribute(node, "output_padding", [])):
        return None
    kernel, bias = weights
    bias_kernel = np.zeros((_CHANNEL_BLOCK - len(kernel) % _CHANNEL_BLOCK, channel_count, 2, 2))
    bias_kernel[0] = bias[:, None, None]
    return np.concatenate([kernel, bias_kernel])


def _is_pointwise(node: onnx.NodeProto, constants: Constants, feature_names: set[str]) -> bool:
    if weights := _get_weights(node, constants):
        return weights[0].shape[2:] == (1, 1) and not any(get_attribute(node, "pads", []))
    return node.op_type in _ACTIVATION_OPERATORS and all(
        name in feature_names and name not in constants for name in node.input
    )


def _get_weights(
    node: onnx.NodeProto, constants: Constants, op_type: str = "Conv", stride: int = 1
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return (kernel, bias) if `node` is a plain 2-D `op_type` with that stride."""
    operands = [name for name in node.input[1:] if name]
    if (
        node.op_type != op_type
        or not all(name in constants for name in operands)
        or len(constants[operands[0]].dims) != 4
        or get_attribute(node, "strides", [1, 1]) != [stride, stride]
        or get_attribute(node, "group", 1) != 1
        or get_attribute(node, "dilations", [1, 1]) != [1, 1]
        or get_attribute(node, "auto_pad", b"NOTSET") != b"NOTSET"
    ):
        return None
    kernel, *bias = (numpy_helper.to_array(constants[name]) for name in operands)
    return kernel, bias[0] if bias else np.zeros(kernel.shape[op_type != "Conv"], np.float32)


def _trace_transposes(producers: Producers, name: str, axes: list[int]) -> tuple[str, list[int]]:
    """Return the tensor that `name` is a transposition of, and where `axes` are in it."""
    while (node := producers.get(name)) and node.op_type == "Transpose":
        permutation: Sequence[int] = get_attribute(node, "perm", [3, 2, 1, 0])
        name, axes = node.input[0], [permutation[axis] for axis in axes]
    return name, axes


def _add_reduction(op: Builder, op_type: str, x: str, axis: int, has_axes_input: bool) -> str:
    return op(op_type, x, [axis]) if has_axes_input else op(op_type, x, axes=[axis])


def _find_slice_offsets(
    producers: Producers,
    constants: Constants,
    name: str,
    input_name: str,
    size: Size,
) -> tuple[int, int]:
    """Return (row, column) if `name` is `input[..., row::2, column::2]`, and else (-1, -1)."""
    if name not in producers:
        return -1, -1
    chain = [producers[link] for link in trace_first_inputs(producers, name, ["Slice"])]
    slices: list[tuple[int, int, int, int]] = []
    for node in chain:
        if node.op_type != "Slice" or sum(operand in constants for operand in node.input) != 4:
            return -1, -1
        starts, stops, axes, steps = (numpy_helper.to_array(constants[n]) for n in node.input[1:])
        slices += zip(axes % 4, starts, stops, steps, strict=True)
    slices.sort()
    if (
        chain[-1].input[0] != input_name
        or [(axis, step) for axis, _, _, step in slices] != [(2, 2), (3, 2)]
        or any(stop < size[axis - 2] or size[axis - 2] % 2 for axis, _, stop, _ in slices)
    ):
        return -1, -1
    return int(slices[0][1]), int(slices[1][1])
