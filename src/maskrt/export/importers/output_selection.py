"""Selects the tensors of an imported model that hold its detections."""

from collections.abc import Collection, Sequence

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.export.graph.traversal import (
    find_ancestors,
    find_descendants,
    find_required_nodes,
    map_producers,
    trace_first_inputs,
)
from maskrt.export.importers.decoding_nodes import ModelOutput
from maskrt.export.importers.graph_rewrites import get_attribute
from maskrt.export.importers.input_format import InputFormat
from maskrt.export.importers.layout_matching import LayoutMatch, find_matches, match_layout
from maskrt.export.importers.onnx_model import MODEL_PREFIX, ImportedModel
from maskrt.export.importers.output_layouts import Network

_NMS_OPERATORS = {
    "NonMaxSuppression",
    "EfficientNMS_TRT",
    "BatchedNMS_TRT",
    "BatchedNMSDynamic_TRT",
}


def select_outputs(
    model: ImportedModel, input_format: InputFormat, layout: str | None, tensors: Sequence[str]
) -> LayoutMatch:
    """Match `tensors`, or else the model's outputs, or else the tensors before its NMS."""
    model.check_tensor_names(tensors)
    names = tensors or model.output_names
    network = _describe_network(model, names)
    if _NMS_OPERATORS.isdisjoint(network.operators):
        results, _ = model.run_sample(input_format, names)
        match = match_layout(results, network, layout, ordered=bool(tensors))
        if match.name == "yolo26" and not (layout or tensors):
            return _match_before_top_k(model, input_format, match) or match
        return match
    if not tensors and (before := _match_before(_NMS_OPERATORS, model, input_format, layout)):
        return before
    raise MaskrtError(
        f"{model.path} contains NMS, whose shapes are dynamic and whose thresholds are fixed; "
        "export it without NMS, or name the tensors before the NMS with --tensor"
    )


def _describe_network(model: ImportedModel, output_names: Sequence[str]) -> Network:
    nodes, _ = find_required_nodes(model.graph.node, output_names)
    first_input = next((node.input[0] for node in nodes if node.op_type == "Conv"), "")
    stem = map_producers(nodes).get(first_input)
    has_focus_layer = stem is not None and stem.op_type == "Concat" and len(stem.input) == 4
    return Network(model.size, {node.op_type for node in nodes}, has_focus_layer)


def _match_before_top_k(
    model: ImportedModel, input_format: InputFormat, match: LayoutMatch
) -> LayoutMatch | None:
    """Return the candidates that `match` selects from, if selecting by score gives its rows.

    That saves the sorting, and lifts the graph's limits on the instance count and the input size.
    """
    candidates = _match_before({"TopK"}, model, input_format, "yolo26-candidates")
    if candidates is None or candidates.mask_name != match.mask_name:
        return None
    rows, detections = candidates.outputs[0].values, match.outputs[0].values
    top_scores = np.sort(rows[:, 4:], axis=None)[::-1][: len(detections)]
    has_same_box = np.isclose(rows[:, :4], detections[0, :4], atol=1e-3).all(1).any()
    has_same_scores = len(top_scores) == len(detections) and np.allclose(
        top_scores, detections[:, 4]
    )
    return candidates if has_same_box and has_same_scores else None


def _match_before(
    operators: Collection[str], model: ImportedModel, input_format: InputFormat, layout: str | None
) -> LayoutMatch | None:
    """A YOLO head concatenates its candidates into one tensor, from which `operators` select."""
    nodes = model.graph.node
    selections = [name for n in nodes if n.op_type in operators for name in n.output]
    filtered = [node.output[0] for node in nodes if node.op_type == "NonZero"]
    selected = find_descendants(nodes, [*selections, *filtered])
    upstream = find_ancestors(map_producers(nodes), selections) - selected
    output_names = [name for name in model.output_names if name not in selected]
    candidates = [n.output[0] for n in nodes if n.op_type == "Concat" and n.output[0] in upstream]
    names = list(dict.fromkeys([*output_names, *candidates]))
    results = model.run_sample(input_format, names)[0] if names else {}
    outputs = {name: results[name] for name in output_names}
    network = _describe_network(model, names)
    matches = []
    for tensors in [outputs, *({name: results[name], **outputs} for name in candidates)]:
        new_matches = find_matches(tensors, network, layout, ordered=False)
        matches += new_matches if len(new_matches) == 1 else []
    return max(
        matches,
        key=lambda match: (match.mask_name is not None, len(match.outputs[0].values)),
        default=None,
    )


def trace_output(model: ImportedModel, output: ModelOutput) -> ModelOutput:
    """Return `output` before its last Transpose, with its parts, under the bundle's names."""
    producers = map_producers(model.graph.node)
    name, is_transposed = output.name, output.is_transposed
    parts: tuple[tuple[str, int], ...] = ()
    node = producers[name]
    if (
        node.op_type == "Transpose"
        and get_attribute(node, "perm") == [0, 2, 1]
        and node.input[0] in producers
    ):
        name, is_transposed = node.input[0], not is_transposed
        node = producers[name]
    axis = 1 if is_transposed else 2
    if (
        node.op_type == "Concat"
        and get_attribute(node, "axis") % 3 == axis
        and all(len(model.shapes.get(part, ())) == 3 for part in node.input)
    ):
        parts = tuple((MODEL_PREFIX + part, model.shapes[part][axis]) for part in node.input)
    return ModelOutput(MODEL_PREFIX + name, output.values, is_transposed, parts)


def infer_class_count(model: ImportedModel) -> int | None:
    """Return C if the graph's last TopK selects from flattened (B, Q, C) scores."""
    top_k = next((node for node in reversed(model.graph.node) if node.op_type == "TopK"), None)
    if top_k is None:
        return None
    chain = trace_first_inputs(
        map_producers(model.graph.node), top_k.input[0], ["Flatten", "Reshape"]
    )
    shape = model.shapes.get(chain[-1], ()) if len(chain) > 1 else ()
    return shape[2] if len(shape) == 3 else None
