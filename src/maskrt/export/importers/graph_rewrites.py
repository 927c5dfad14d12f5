"""In-place rewrites of an imported graph that keep its results."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from maskrt.export.graph.builder import Builder
from maskrt.export.graph.traversal import (
    find_constants,
    iterate_inputs,
    map_consumers,
)

# Tracing can leave FP64 in a graph, and TensorRT and some ONNX Runtime operators lack it.
_OTHER_FLOAT_TYPES = TensorProto.FLOAT16, TensorProto.DOUBLE


def get_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes topologically, stably. FP16 converters append their Cast nodes at the end."""
    nodes = list(graph.node)
    indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    pending = [{indices[name] for name in iterate_inputs(n) if name in indices} for n in nodes]
    if all(max(inputs, default=-1) < index for index, inputs in enumerate(pending)):
        return
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, inputs in enumerate(pending):
        for producer in inputs:
            consumers[producer].append(index)
    ready = [index for index, inputs in enumerate(pending) if not inputs]
    order = []
    while ready:
        order.append(index := heapq.heappop(ready))
        for consumer in consumers[index]:
            pending[consumer].remove(index)
            if not pending[consumer]:
                heapq.heappush(ready, consumer)
    order += [index for index, inputs in enumerate(pending) if inputs]  # a cycle fails to load
    sorted_graph = onnx.GraphProto(node=[nodes[index] for index in order])
    del graph.node[:]
    graph.node.extend(sorted_graph.node)


def convert_to_float32(graph: onnx.GraphProto) -> None:
    """Convert FP16 and FP64 tensors to FP32, the precision of a bundle's reference graph."""
    for subgraph in _iterate_graphs(graph):
        attributes = [attribute for node in subgraph.node for attribute in node.attribute]
        for tensor in (*subgraph.initializer, *(a.t for a in attributes if a.HasField("t"))):
            if tensor.data_type in _OTHER_FLOAT_TYPES:
                values = numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i in _OTHER_FLOAT_TYPES:
                attribute.i = TensorProto.FLOAT
        for value in (*subgraph.input, *subgraph.output, *subgraph.value_info):
            if value.type.tensor_type.elem_type in _OTHER_FLOAT_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def upgrade_opset(model: onnx.ModelProto, opset: int) -> None:
    """Convert `model` to `opset` if ONNX can; otherwise it still runs at its own."""
    try:
        converted = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError):
        return
    # The converter also stores inferred shapes, which would go stale when a graph is edited.
    for field in ("node", "initializer"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(converted.graph, field))
    model.ClearField("opset_import")
    model.opset_import.extend(converted.opset_import)


def replace_producer(graph: onnx.GraphProto, name: str, op: Builder) -> None:
    """Make the last of `op`'s nodes compute the tensor `name`, in place of its current producer."""
    index = next(index for index, node in enumerate(graph.node) if name in node.output)
    del graph.node[index]
    op.nodes[-1].output[0] = name
    for node in reversed(op.nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(op.constants)


def generalize_batch_reshapes(
    graph: onnx.GraphProto, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Make each Reshape from (1, ...) to a constant (1, ...) copy its input's batch size."""
    constants = find_constants(graph)
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            target = numpy_helper.to_array(constants[node.input[1]])
            if (
                target[:1].tolist() == [1]
                and shapes.get(node.input[0], ())[:1] == (1,)
                and target.all()
            ):
                del node.attribute[:]  # `allowzero` would make the 0 a size
                _replace_input(graph, node, 1, np.concatenate([[0], target[1:]]).astype(np.int64))


def reverse_input_channels(graph: onnx.GraphProto, input_name: str) -> bool:
    """Reverse the kernel's channels if one convolution alone reads the input; return whether."""
    consumers, constants = map_consumers(graph.node), find_constants(graph)
    if len(consumers[input_name]) != 1:
        return False
    (node,) = consumers[input_name]
    if node.op_type != "Conv" or node.input[1] not in constants:
        return False
    kernel = numpy_helper.to_array(constants[node.input[1]])
    if kernel.shape[1] == 3:
        _replace_input(graph, node, 1, kernel[:, ::-1])
    return kernel.shape[1] == 3


def _replace_input(
    graph: onnx.GraphProto, node: onnx.NodeProto, index: int, values: np.ndarray
) -> None:
    """Add a new constant, because other nodes may share the old one."""
    node.input[index] = f"{node.output[0]}/{node.input[index]}"
    graph.initializer.append(numpy_helper.from_array(values, node.input[index]))


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_graphs(attribute.g)
