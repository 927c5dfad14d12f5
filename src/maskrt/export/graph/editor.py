"""Derives a new ONNX model from an existing one."""

import copy

import numpy as np
import onnx
from onnx import numpy_helper

from maskrt.export.graph.traversal import find_required_nodes


class GraphEditor:
    """Append new nodes and `original_nodes` to `nodes` in topological order, then `make_model`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.original_model = model
        self.original_nodes = [copy.deepcopy(node) for node in model.graph.node]
        self.constants = {constant.name: constant for constant in model.graph.initializer}
        self.outputs = list(model.graph.output)
        self.nodes: list[onnx.NodeProto] = []

    def add_constant(self, name: str, values: np.ndarray | np.generic) -> str:
        self.constants[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def make_model(self) -> onnx.ModelProto:
        """Return the new model, without the nodes and constants that no output depends on."""
        nodes, names = find_required_nodes(self.nodes, (output.name for output in self.outputs))
        constants = [constant for name, constant in self.constants.items() if name in names]
        original = self.original_model.graph
        graph = onnx.helper.make_graph(
            nodes, original.name, original.input, self.outputs, constants
        )
        return make_model_like(self.original_model, graph, producer_name="maskrt")


def make_model_like(
    template: onnx.ModelProto, graph: onnx.GraphProto, **fields: str
) -> onnx.ModelProto:
    """Return a model of `graph` with the opsets, IR version and functions of `template`."""
    return onnx.helper.make_model(
        graph,
        opset_imports=template.opset_import,
        ir_version=template.ir_version,
        functions=template.functions,
        **fields,
    )
