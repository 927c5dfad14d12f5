"""Copies ONNX models into a graph under construction."""

from collections.abc import Mapping

import onnx
from onnx import inliner, version_converter

from maskrt.core.errors import MaskrtError
from maskrt.export.graph.builder import Builder

_STANDARD_DOMAINS = ("", "ai.onnx")


def get_opset(model: onnx.ModelProto) -> int:
    return max(item.version for item in model.opset_import if item.domain in _STANDARD_DOMAINS)


def add_model(
    op: Builder, model: onnx.ModelProto, role: str, inputs: Mapping[str, str], opset: int
) -> dict[str, str]:
    """Add the nodes of `model` at `opset`, and return the new name of each output.

    `inputs` maps its input names to existing tensors. `model` may be modified.
    """
    if model.functions:
        model = inliner.inline_local_functions(model)
    if get_opset(model) != opset:
        try:
            model = version_converter.convert_version(model, opset)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise MaskrtError(
                f"cannot convert the {role} from ONNX opset {get_opset(model)} to {opset}: "
                f"{error}; export the network again with opset {opset}"
            ) from error
    graph = model.graph
    output_names = [value.name for value in graph.output]
    weights = {constant.name for constant in graph.initializer}
    bindings = {item.name: inputs[item.name] for item in graph.input if item.name not in weights}
    _rename_tensors(graph, role, bindings)
    op.nodes += graph.node
    op.constants += graph.initializer
    return dict(zip(output_names, (value.name for value in graph.output), strict=True))


def _rename_tensors(graph: onnx.GraphProto, role: str, bindings: Mapping[str, str]) -> None:
    """Replace the names in `bindings`, and prefix all others with `role`, in subgraphs too."""

    def rename(name: str) -> str:
        return name and bindings.get(name, f"{role}/{name}")

    del graph.value_info[:]
    for values in (graph.input, graph.output, graph.initializer):
        for value in values:
            value.name = rename(value.name)
    for node in graph.node:
        if node.domain not in _STANDARD_DOMAINS:
            raise MaskrtError(
                f"the {role} uses the custom operator {node.domain}.{node.op_type}, and a single "
                "graph has only standard ones; export the network again without it"
            )
        node.name = node.name and f"{role}/{node.name}"
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_tensors(attribute.g, role, bindings)
