"""Compares the graph traversals with SciPy's reachability, and checks them on If subgraphs."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnx.parser import parse_model
from scipy.sparse.csgraph import shortest_path

from maskrt.export.graph.traversal import find_ancestors, find_descendants, map_producers
from maskrt.export.precision.half import select_half_nodes


@given(st.data())
def test_ancestors_and_descendants_match_reachability(data):
    tensor_count = data.draw(st.integers(2, 10))
    adjacency = np.zeros((tensor_count, tensor_count))
    nodes = []
    for output in range(1, tensor_count):
        inputs = data.draw(st.lists(st.integers(0, output - 1), max_size=3))
        adjacency[inputs, output] = 1
        nodes.append(helper.make_node("Sum", map(str, inputs), [str(output)]))
    is_reachable = np.isfinite(shortest_path(adjacency))
    for index in range(tensor_count):
        ancestors = find_ancestors(map_producers(nodes), [str(index)])
        assert ancestors == set(map(str, np.flatnonzero(is_reachable[:, index])))
        descendants = find_descendants(nodes, [str(index)])
        assert descendants == set(map(str, np.flatnonzero(is_reachable[index])))


def test_fp16_covers_nodes_that_reach_a_layer_through_an_if():
    model = parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        net (float[1, 2] x, bool flag) => (float[1, 2] y) <float[2, 2] weights = {1, 2, 3, 4}> {
            hidden = MatMul(x, weights)
            activated = Sigmoid(hidden)
            selected = If(flag) <
                then_branch = yes () => (float[1, 2] a) { a = Neg(activated) },
                else_branch = no () => (float[1, 2] b) { b = Identity(activated) }>
            y = MatMul(selected, weights)
        }""")
    assert [node.output[0] for node in select_half_nodes(model)] == ["hidden", "activated", "y"]
