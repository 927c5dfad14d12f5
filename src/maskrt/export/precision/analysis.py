"""Finds a graph's layers and its box decoding from its structure, whichever tool exported it."""

from collections.abc import Collection, Iterable

import onnx
from onnx import TensorProto, helper

from maskrt.export.graph.traversal import (
    SHAPE_OPERATORS,
    find_ancestors,
    find_constants,
    find_descendants,
    map_producers,
    trace_first_inputs,
)

CONVOLUTIONS = {"Conv", "ConvTranspose"}
MATRIX_PRODUCTS = {"Einsum", "Gemm", "MatMul"}
_LAYOUT_OPERATORS = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_BOX_COORDINATE_COUNT = 4


class GraphAnalysis:
    """A node is identified by the name of its first output."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = model.graph.node
        self.producers = map_producers(self.nodes)
        self.constants = find_constants(model.graph)
        input_names = {value.name for value in model.graph.input} - self.constants.keys()
        variables = find_descendants(self.nodes, input_names, SHAPE_OPERATORS)
        # The float tensors whose values depend on a graph input. Engines fold all the others.
        self.activations = variables - _find_non_float_tensors(model)
        # The convolutions and matrix products of the network proper, without those that decode.
        self.layers = {
            node.output[0]
            for node in self.nodes
            if node.op_type in CONVOLUTIONS | MATRIX_PRODUCTS
            and node.output[0] in self.activations
            and not self._is_decoding_projection(node)
        }

    def _find_upstream_activations(
        self, names: Iterable[str], stop_at: Collection[str] = ()
    ) -> set[str]:
        """The activations in `names` and those they are computed from, excluding `stop_at`."""
        excluded = (self.producers.keys() - self.activations).union(stop_at)
        return find_ancestors(self.producers, names, excluded) & self.activations

    def find_layer_inputs(self, layers: Iterable[str]) -> set[str]:
        """The activations that any of `layers` reads, directly or through other nodes."""
        return self._find_upstream_activations(
            name for layer in layers for name in self.producers[layer].input
        )

    def find_coordinates(self) -> set[str]:
        """The activations between the layers and the `boxes` output or a sampling grid.

        Some lie inside the network: RT-DETR refines its boxes in every decoder layer.
        """
        grids = [node.input[1] for node in self.nodes if node.op_type == "GridSample"]
        return self._find_upstream_activations(["boxes", *grids], stop_at=self.layers)

    def _is_decoding_projection(self, node: onnx.NodeProto) -> bool:
        """Whether `node` converts box coordinates, or takes the mean of a distribution of them.

        The latter is distribution focal loss (DFL) decoding: a softmax, then a vector of weights.
        """
        weights = self.constants.get(node.input[-1] if len(node.input) < 3 else node.input[1])
        if weights is None:
            return False
        if node.op_type == "MatMul" and weights.dims[0] == _BOX_COORDINATE_COUNT:
            return len(weights.dims) <= 2
        chain = trace_first_inputs(self.producers, node.input[0], _LAYOUT_OPERATORS)
        source = self.producers.get(chain[-1])
        is_vector = sum(size > 1 for size in weights.dims) == 1
        return is_vector and source is not None and source.op_type == "Softmax"


def _find_non_float_tensors(model: onnx.ModelProto) -> set[str]:
    """The tensors whose inferred type is not FP32."""
    # Declaring the weights as inputs avoids serializing them for type inference.
    inputs = {value.name: value for value in model.graph.input} | {
        constant.name: helper.make_tensor_value_info(constant.name, constant.data_type, None)
        for constant in model.graph.initializer
    }
    skeleton = helper.make_model(
        helper.make_graph(model.graph.node, "types", list(inputs.values()), model.graph.output),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    graph = onnx.shape_inference.infer_shapes(skeleton).graph
    return {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.FLOAT)
    }
