"""Quantizes a graph to INT8 with Q/DQ pairs, in one variant for each engine.

TensorRT requires symmetric signed values on convolution inputs, and float biases; it fuses the
remaining nodes itself. ONNX Runtime's CPU provider requires unsigned values, and falls back to
float wherever a tensor between two convolutions has no Q/DQ pair. Its weights have 7 bits, so
that the fast kernel of x86 CPUs without VNNI cannot saturate.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from maskrt.export.graph.editor import GraphEditor
from maskrt.export.graph.traversal import (
    find_constants,
    map_consumers,
    map_producers,
    trace_first_inputs,
)
from maskrt.export.precision.analysis import GraphAnalysis
from maskrt.runtime.engines.onnx_runtime import SEVEN_BIT_TAG

# These only rearrange values, so their inputs and output use the same scale.
_SCALE_PRESERVING_OPERATORS = {"Concat", "MaxPool", "Resize", "Slice", "Split"}
# AVX2's kernel adds two products in int16: 2 × 255 × 64 is the most that fits.
_MAX_CPU_WEIGHT, _MAX_TENSORRT_WEIGHT = 64, 127

Ranges = Mapping[str, np.ndarray]


def find_quantizable_layers(model: onnx.ModelProto) -> list[str]:
    """Return the outputs of the quantizable convolutions: all except prediction and decoding.

    The first convolution is included only if it reads `image / 255`, which quantizes losslessly.
    A transformer has no such convolutions, so its products with weight matrices are returned.
    """
    analysis = GraphAnalysis(model)
    initializers = {constant.name for constant in model.graph.initializer}
    layers = [
        node
        for node in analysis.nodes
        if node.op_type == "Conv" and node.output[0] in analysis.layers
    ]
    interior = analysis.find_layer_inputs(node.output[0] for node in layers)
    convolutions = [
        node
        for node in layers
        if node.output[0] in interior and initializers.issuperset(node.input[1:])
    ]
    interior_layers = analysis.layers & analysis.find_layer_inputs(analysis.layers)
    is_lossless = convolutions and convolutions[0].input[0] == _find_scaled_image(model)
    return [node.output[0] for node in convolutions[0 if is_lossless else 1 :]] or [
        node.output[0]
        for node in analysis.nodes
        if node.op_type == "MatMul" and node.output[0] in interior_layers
        if node.input[1] in initializers and len(analysis.constants[node.input[1]].dims) == 2
    ]


def _find_scaled_image(model: onnx.ModelProto) -> str | None:
    """Return the name of the tensor `image / 255`, if the graph starts by computing it."""
    cast, scale, *_ = model.graph.node
    factors = [
        numpy_helper.to_array(constant)
        for constant in model.graph.initializer
        if constant.name == scale.input[-1]
    ]
    is_scalar_multiply = (
        (cast.op_type, scale.op_type) == ("Cast", "Mul") and factors and factors[0].shape == ()
    )
    return scale.output[0] if is_scalar_multiply and factors[0] == np.float32(1 / 255) else None


def find_calibration_tensors(model: onnx.ModelProto) -> set[str]:
    """Return the tensors whose ranges either variant requires."""
    layers = set(find_quantizable_layers(model))
    inputs = {node.input[0] for node in model.graph.node if node.output[0] in layers}
    return inputs | set(_find_scale_groups(model, layers))


def quantize_for_tensorrt(
    model: onnx.ModelProto, layers: Collection[str], ranges: Ranges
) -> onnx.ModelProto:
    editor = GraphEditor(model)
    quantized_inputs = set()
    pixels = _find_scaled_image(model)
    for node in editor.original_nodes:
        # Pixels exceed the int8 range, and grouped convolutions are too cheap to benefit.
        is_grouped = any(
            attribute.name == "group" and attribute.i > 1 for attribute in node.attribute
        )
        if node.output[0] in layers and node.input[0] != pixels and not is_grouped:
            data, weights = node.input[:2]
            if data not in quantized_inputs:
                quantized_inputs.add(data)
                scale = np.abs(_compute_mean_range(ranges[data])).max() / 127
                _add_qdq_pair(editor, data, f"{data}/int8", np.float32(scale), np.int8(0))
            kernel = numpy_helper.to_array(editor.constants[weights])
            axis = int(node.op_type == "MatMul")  # of the output channels
            scales = _compute_weight_scales(kernel.swapaxes(0, axis), _MAX_TENSORRT_WEIGHT)
            node.input[:2] = f"{data}/int8", f"{node.output[0]}/weights"
            zero_points = np.zeros(len(scales), np.int8)
            _add_qdq_pair(editor, weights, node.input[1], scales, zero_points, axis)
        editor.nodes.append(node)
    return editor.make_model()


def quantize_for_cpu(
    model: onnx.ModelProto, layers: Collection[str], ranges: Ranges
) -> onnx.ModelProto:
    editor = GraphEditor(model)
    groups = _find_scale_groups(model, layers)
    pixels = _find_scaled_image(model)
    leaky_inputs = {node.input[0] for node in editor.original_nodes if node.op_type == "LeakyRelu"}
    scales: dict[str, np.float32] = {}
    quantized_sources: dict[str, str] = {}  # maps each alias to its quantized tensor
    # A graph that was imported partly quantized may have 8-bit weights of its own.
    is_float = all(
        c.data_type != onnx.TensorProto.INT8 for c in find_constants(model.graph).values()
    )
    tag = SEVEN_BIT_TAG if is_float else ""
    for node in editor.original_nodes:
        name = node.output[0]
        source = quantized_sources.get(node.input[0]) if node.input else None
        if name in layers:
            _quantize_weights(editor, node, scales[quantized_sources[node.input[0]]], tag)
        if name in groups and name == pixels:
            scales[name] = np.float32(1 / 255)
            quantized_sources[name] = name
            inputs = [
                "image",
                editor.add_constant(f"{name}/scale", scales[name]),
                editor.add_constant(f"{name}/zero", np.uint8(0)),
            ]
            editor.nodes.append(helper.make_node("DequantizeLinear", inputs, [name]))
            continue
        editor.nodes.append(node)
        for index, output in enumerate(list(node.output)):
            if output not in groups:
                continue
            group_ranges = np.array(
                [_compute_mean_range(ranges[member]) for member in groups[output]]
            )
            # A leaky ReLU scales negative values by 0.1, so clipping their range costs little.
            low = min(group_ranges.min(), 0) * (0.6 if output in leaky_inputs else 1)
            high = max(group_ranges.max(), 0)
            scales[output] = np.float32((high - low) / 255)
            quantized_sources[output] = output
            node.output[index] = f"{output}/float"
            _add_qdq_pair(
                editor,
                node.output[index],
                output,
                scales[output],
                np.uint8(round(-low / scales[output])),
            )
        if name in groups:
            continue
        if source and node.op_type == "Identity":
            quantized_sources[name] = source
        elif source and node.op_type == "Transpose":
            # A tap: a transpose of the uint8 tensor cancels the engine's own layout conversion.
            node.input[0] = f"{source}/q"
            node.output[0] = f"{name}/q"
            inputs = [node.output[0], f"{source}/scale", f"{source}/zero"]
            editor.nodes.append(helper.make_node("DequantizeLinear", inputs, [name]))
    return editor.make_model()


def _find_scale_groups(model: onnx.ModelProto, layers: Collection[str]) -> dict[str, set[str]]:
    """Map each tensor to be quantized to the set of tensors that use the same scale."""
    producers = map_producers(model.graph.node)
    consumers = map_consumers(model.graph.node)
    groups: dict[str, set[str]] = {}

    def add_tensor(name: str) -> str:
        name = trace_first_inputs(producers, name, {"Identity"})[-1]
        node = producers[name]
        if name not in groups:
            groups[name] = {name}
            sources = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
            if node.op_type in _SCALE_PRESERVING_OPERATORS | {"Add"} and all(
                source in producers for source in sources
            ):
                for source in map(add_tensor, sources):
                    if node.op_type in _SCALE_PRESERVING_OPERATORS:
                        merged_group = groups[name] | groups[source]
                        groups.update(dict.fromkeys(merged_group, merged_group))
        return name

    for node in (node for node in model.graph.node if node.output[0] in layers):
        if node.op_type == "MatMul":  # its kernel has a float output
            groups[node.input[0]] = {node.input[0]}
            continue
        add_tensor(node.input[0])
        output_consumers = consumers[node.output[0]]
        is_fused_with_relu = [consumer.op_type for consumer in output_consumers] == ["Relu"]
        add_tensor(output_consumers[0].output[0] if is_fused_with_relu else node.output[0])
    return groups


def _compute_mean_range(ranges: np.ndarray) -> np.ndarray:
    """Return the mean minimum and maximum, so that one outlier image cannot inflate the scale."""
    return ranges.mean(axis=0) + np.array([0, 1e-6])


def _compute_weight_scales(weights: np.ndarray, max_integer: int) -> np.ndarray:
    return (np.abs(weights).reshape(len(weights), -1).max(axis=1).clip(1e-6) / max_integer).astype(
        np.float32
    )


def round_kernel(kernel: np.ndarray) -> np.ndarray:
    """Round each weight up or down so that the errors cancel in each window and each filter.

    Neighbouring activations are similar, so the output's error depends mostly on those sums.
    """
    windows = kernel.astype(np.float64).reshape(*kernel.shape[:2], -1)
    window_sums = windows.sum(axis=2)
    window_sums = _round_to_sums(window_sums, np.rint(window_sums.sum(axis=1)))
    return _round_to_sums(windows, window_sums).reshape(kernel.shape)


def _round_to_sums(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Round up the values with the largest fractions, until the last axis adds up to `sums`."""
    floors = np.floor(values)
    ranks = (floors - values).argsort(axis=-1).argsort(axis=-1)
    return floors + (ranks < (sums - floors.sum(axis=-1))[..., None])


def _quantize_weights(
    editor: GraphEditor, node: onnx.NodeProto, input_scale: np.float32, tag: str
) -> None:
    weights, *bias = (numpy_helper.to_array(editor.constants[name]) for name in node.input[1:])
    axis = int(node.op_type == "MatMul")  # of the output channels
    weights = weights.swapaxes(0, axis)
    scales = _compute_weight_scales(weights, _MAX_CPU_WEIGHT)
    if bias:  # the bias of a near-zero filter must still fit in int32
        scales = np.maximum(scales, np.abs(bias[0]) / input_scale / 2**30).astype(np.float32)
    kernel = round_kernel((weights.T / scales).T).clip(-_MAX_CPU_WEIGHT, _MAX_CPU_WEIGHT)
    bias_scales = scales * input_scale
    operands = [
        (kernel.swapaxes(0, axis), scales, np.int8),
        *((np.rint(values / bias_scales), bias_scales, np.int32) for values in bias),
    ]
    for index, (values, operand_scales, dtype) in enumerate(operands, start=1):
        name = node.input[index] = f"{node.output[0]}{tag}/input{index}"
        integers = editor.add_constant(f"{name}/integers", values.astype(dtype))
        scale = editor.add_constant(f"{name}/scale", operand_scales)
        zero_point = editor.add_constant(f"{name}/zero", np.zeros(len(operand_scales), dtype))
        editor.nodes.append(
            helper.make_node("DequantizeLinear", [integers, scale, zero_point], [name], axis=axis)
        )


def _add_qdq_pair(
    editor: GraphEditor,
    source: str,
    output: str,
    scale: np.ndarray | np.generic,
    zero_point: np.ndarray | np.generic,
    axis: int = 0,
) -> None:
    parameters = [
        editor.add_constant(f"{output}/scale", scale),
        editor.add_constant(f"{output}/zero", zero_point),
    ]
    for op_type, node_input, node_output in (
        ("QuantizeLinear", source, f"{output}/q"),
        ("DequantizeLinear", f"{output}/q", output),
    ):
        node = helper.make_node(
            op_type, [node_input, *parameters], [node_output], f"{output}/{op_type}"
        )
        if scale.ndim:
            node.attribute.append(helper.make_attribute("axis", axis))
        editor.nodes.append(node)
