"""Traversals of ONNX graphs. Tensors are identified by name, and nodes are in topological order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx

SHAPE_OPERATORS = {"Shape", "Size"}  # their outputs do not depend on their input's values

Producers = Mapping[str, onnx.NodeProto]


def iterate_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the tensors that `node` reads, including those read by its If or Loop subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            yield from iterate_inputs(subgraph_node)


def map_producers(nodes: Iterable[onnx.NodeProto]) -> Producers:
    """Map each tensor to the node that outputs it. Omitted optional outputs have no entry."""
    return {name: node for node in nodes for name in node.output if name}


def map_consumers(nodes: Iterable[onnx.NodeProto]) -> Mapping[str, list[onnx.NodeProto]]:
    """Map each tensor to the nodes that read it. An unread tensor maps to an empty list."""
    consumers = defaultdict(list)
    for node in nodes:
        for name in iterate_inputs(node):
            consumers[name].append(node)
    return consumers


def find_ancestors(
    producers: Producers, names: Iterable[str], stop_at: Collection[str] = ()
) -> set[str]:
    """Return `names` and the tensors they depend on, without entering any tensor in `stop_at`."""
    ancestors: set[str] = set()
    stack = list(names)
    while stack:
        name = stack.pop()
        if name not in ancestors and name not in stop_at:
            ancestors.add(name)
            if name in producers:
                stack += iterate_inputs(producers[name])
    return ancestors


def find_descendants(
    nodes: Iterable[onnx.NodeProto], names: Iterable[str], stop_operators: Collection[str] = ()
) -> set[str]:
    """Return `names` and the tensors that depend on them, except through `stop_operators`."""
    descendants = set(names)
    for node in nodes:
        if node.op_type not in stop_operators and not descendants.isdisjoint(iterate_inputs(node)):
            descendants.update(filter(None, node.output))
    return descendants


def trace_first_inputs(producers: Producers, name: str, operators: Collection[str]) -> list[str]:
    """Return `name` and the node outputs that lead to it through first inputs of `operators`."""
    chain = [name]
    while (
        (node := producers.get(chain[-1]))
        and node.op_type in operators
        and node.input[0] in producers
    ):
        chain.append(node.input[0])
    return chain


def find_required_nodes(
    nodes: Sequence[onnx.NodeProto], output_names: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes and tensors that `output_names` depend on.

    The other nodes must be removed, because ONNX Runtime computes every node of a graph.
    """
    tensor_names = find_ancestors(map_producers(nodes), output_names) - {""}
    return [node for node in nodes if not tensor_names.isdisjoint(node.output)], tensor_names


def find_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The initializers and Constant nodes, under their own names and their Identity aliases."""
    constants = {constant.name: constant for constant in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants
