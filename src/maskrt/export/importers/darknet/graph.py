"""Builds a Darknet network's ONNX graph, from uint8 pixels to decoded boxes and scores."""

import numpy as np
import onnx

from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.darknet.activations import ACTIVATIONS
from maskrt.export.importers.darknet.layers import (
    IMAGE_INDEX,
    Convolution,
    Layer,
    MaxPool,
    Network,
    Route,
    Shortcut,
    Upsample,
    Yolo,
    get_tensor_name,
)
from maskrt.export.importers.darknet.stages import find_stage_ends, select_taps
from maskrt.export.importers.darknet.weights import Weights

Chunks = dict[int, list[str]]  # each layer's output tensors, in channel order


def build_graph(network: Network, weights: Weights) -> onnx.ModelProto:
    op = Builder("pre")
    op(
        "Mul",
        op("Cast", "image", to=onnx.TensorProto.FLOAT),
        1 / 255,
        out=get_tensor_name(IMAGE_INDEX),
    )
    chunks: Chunks = {IMAGE_INDEX: [get_tensor_name(IMAGE_INDEX)]}
    for index, layer in enumerate(network.layers):
        if not isinstance(layer, Yolo):
            op.scope = get_tensor_name(index)
            chunks[index] = _add_layer_chunks(op, network, weights, index, chunks)
            if len(chunks[index]) > 1:
                op("Concat", *chunks[index], axis=1, out=get_tensor_name(index))
            else:
                op("Identity", *chunks[index], out=get_tensor_name(index))
    op.scope = "decode"
    yolo_layers = list(network.yolo_layers.values())
    boxes, scores = zip(*(_add_decoding(op, network, layer) for layer in yolo_layers), strict=True)
    op("Transpose", op("Concat", *boxes, axis=2), perm=[0, 2, 1], out="boxes")
    op("Concat", *scores, axis=2, out="scores")
    end_names = (name for names in find_stage_ends(network).values() for name in names)
    op.remove_unused({"boxes", "scores", *end_names, *(tap.source for tap in select_taps(network))})
    candidate_count = sum(
        len(yolo.anchors) * yolo.shape.height * yolo.shape.width for yolo in yolo_layers
    )
    return op.make_model(
        "darknet",
        [make_value_info("image", np.uint8, ["batch", *network.get_shape(IMAGE_INDEX)])],
        [
            make_value_info("boxes", np.float32, ["batch", candidate_count, 4]),
            make_value_info("scores", np.float32, ["batch", network.class_count, candidate_count]),
        ],
    )


def _add_layer_chunks(
    op: Builder, network: Network, weights: Weights, index: int, chunks: Chunks
) -> list[str]:
    """Add a layer, and return its output as a list of chunks along the channel axis.

    A convolution is split into one node per group if a [route] selects a group of it, because a
    Slice forces engines to convert out of their blocked layouts and back.
    """
    layer = network.layers[index]
    if isinstance(layer, Convolution):
        routes = (
            route for route in network.layers if isinstance(route, Route) and index in route.sources
        )
        chunk_count = max((route.groups for route in routes), default=1) if layer.groups == 1 else 1
        kernels, biases = (np.split(array, chunk_count) for array in weights[index])
        return [
            _add_convolution(op, layer, *chunk_weights)
            for chunk_weights in zip(kernels, biases, strict=True)
        ]
    if not isinstance(layer, Route):
        return [_add_weightless_layer(op, layer)]
    selected = []
    for source in layer.sources:
        channel_count = network.get_shape(source).channels // layer.groups
        if layer.groups == 1:
            selected += chunks[source]
        elif (
            isinstance(network.layers[source], Convolution) and len(chunks[source]) == layer.groups
        ):
            selected.append(chunks[source][layer.group])
        else:
            start = layer.group * channel_count
            selected.append(
                op("Slice", get_tensor_name(source), [start], [start + channel_count], [1])
            )
    return selected


def _add_convolution(op: Builder, layer: Convolution, kernel: np.ndarray, bias: np.ndarray) -> str:
    output = op(
        "Conv",
        get_tensor_name(layer.sources[0]),
        kernel,
        bias,
        kernel_shape=layer.kernel[2:],
        group=layer.groups,
        strides=layer.strides,
        dilations=[layer.dilation] * 2,
        pads=[layer.padding] * 4,
    )
    return ACTIVATIONS[layer.activation](op, output)


def _add_weightless_layer(op: Builder, layer: Layer) -> str:
    inputs = [get_tensor_name(source) for source in layer.sources]
    match layer:
        case MaxPool():
            before = layer.padding // 2
            after = layer.padding - layer.padding // 2
            pads = [before, before, after, after]
            return op(
                "MaxPool",
                inputs[0],
                kernel_shape=[layer.size] * 2,
                strides=layer.strides,
                pads=pads,
            )
        case Shortcut():
            output = inputs[0]
            for other in inputs[1:]:
                output = op("Add", output, other)
            return ACTIVATIONS[layer.activation](op, output)
        case Upsample():
            output = op(
                "Resize",
                inputs[0],
                "",
                np.array([1, 1, layer.factor, layer.factor], np.float32),
                mode="nearest",
                coordinate_transformation_mode="asymmetric",
                nearest_mode="floor",
            )
            return output if layer.scale == 1 else op("Mul", output, layer.scale)
    return inputs[0]


def _add_decoding(op: Builder, network: Network, layer: Yolo) -> tuple[str, str]:
    """Add one level's (B, 4, A) corners in input pixels and (B, C, A) scores, anchor-major."""
    _, rows, columns = layer.shape
    anchor_count = len(layer.anchors)
    field_count = 5 + layer.class_count
    raw = op(
        "Reshape", get_tensor_name(layer.sources[0]), [0, anchor_count, field_count, rows * columns]
    )
    raw = op("Reshape", op("Transpose", raw, perm=[0, 2, 1, 3]), [0, field_count, -1])

    def slice_fields(name: str, start: int, stop: int) -> str:
        return op("Slice", name, [start], [stop], [1])

    # With new_coords, the preceding convolution has already applied the sigmoid.
    activated = raw if layer.new_coords else op("Sigmoid", raw)
    stride = np.array([[network.input.width / columns], [network.input.height / rows]])
    cells = np.tile(np.indices((rows, columns))[::-1].reshape(2, -1), anchor_count)
    origin = (cells - (layer.scale_xy - 1) / 2) * stride
    centre = op("Add", op("Mul", slice_fields(activated, 0, 2), stride * layer.scale_xy), origin)
    priors = np.repeat(np.array(layer.anchors).T, rows * columns, axis=1)
    size = slice_fields(raw, 2, 4)
    if layer.new_coords:
        half_size = op("Mul", op("Mul", size, size), 2 * priors)
    else:
        half_size = op("Mul", op("Exp", size), priors / 2)
    corners = op("Concat", op("Sub", centre, half_size), op("Add", centre, half_size), axis=1)
    return corners, op(
        "Mul", slice_fields(activated, 5, field_count), slice_fields(activated, 4, 5)
    )
