"""Builds ONNX graphs node by node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from maskrt.export.graph.traversal import find_required_nodes

# The newest versions that every TensorRT 10 and ONNX Runtime for Python 3.10 support.
OPSET = 18
IR_VERSION = 8


def make_value_info(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


class Builder:
    """Collects nodes. `scope` prefixes their names, so that errors name the layer."""

    def __init__(self, scope: str = "") -> None:
        self.scope = scope
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(
        self, op_type: str, *inputs: Any, out: str | None = None, **attributes: Any
    ) -> str:
        """Add a node and return its output's name. Inputs that are not names become constants."""
        name = f"{self.scope}/{op_type}_{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        self.nodes.append(
            helper.make_node(op_type, input_names, [out or name], name=name, **attributes)
        )
        return out or name

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"{self.scope}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def remove_unused(self, output_names: set[str]) -> None:
        """Remove the nodes and constants that `output_names` do not depend on."""
        self.nodes, required = find_required_nodes(self.nodes, output_names)
        self.constants = [constant for constant in self.constants if constant.name in required]

    def make_model(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="maskrt"
        )
