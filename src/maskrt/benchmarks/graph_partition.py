"""Partitions an ONNX graph into one subgraph per stage, at the manifest's `stage_ends`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from maskrt.export.bundling.assembly import describe_tensors
from maskrt.export.graph.builder import make_value_info
from maskrt.export.graph.editor import make_model_like
from maskrt.export.graph.traversal import (
    SHAPE_OPERATORS,
    Producers,
    find_ancestors,
    find_descendants,
    iterate_inputs,
    map_producers,
    trace_first_inputs,
)
from maskrt.runtime.engines.fixed import resolve_shape
from maskrt.runtime.engines.onnx_runtime import CpuEngine

LAST_STAGE = "head"  # the stage of the nodes that no stage end depends on
_PRECISION_SUFFIXES = "", "/half", "/q"  # of a tensor's name in FP32, FP16 and INT8
_LAYOUT_OPERATORS = {"Transpose", "DequantizeLinear", "Cast", "Identity"}


def assign_stages(
    model: onnx.ModelProto, stage_ends: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Map each tensor that a stage end depends on to the first stage that requires it."""
    producers = map_producers(model.graph.node)
    stages: dict[str, str] = {}
    for stage, names in stage_ends.items():
        stages |= dict.fromkeys(_find_computed_tensors(producers, names, stages), stage)
    return stages


def partition_graph(
    model: onnx.ModelProto, fp32_stages: Mapping[str, str], batch_size: int, on_gpu: bool
) -> dict[str, onnx.ModelProto]:
    """Return each stage's subgraph for `batch_size`. Run in order, they compute `model`'s outputs.

    `fp32_stages` maps the FP32 graph's tensors to stages; `model` may be its FP16 or INT8 variant.
    """
    graph = model.graph
    producers = map_producers(graph.node)
    stage_ends: dict[str, list[str]] = {}
    for name, stage in fp32_stages.items():
        stage_ends.setdefault(stage, []).extend(name + suffix for suffix in _PRECISION_SUFFIXES)
    stages = dict.fromkeys(producers, LAST_STAGE) | assign_stages(model, stage_ends)
    for output in graph.output:
        # A tap is an output of the stage that computes it, where its transpose is fused.
        chain = trace_first_inputs(producers, output.name, _LAYOUT_OPERATORS)
        stages |= dict.fromkeys(chain, stages[chain[-1]])

    # Each stage that reads these tensors recomputes them: an engine fuses Q/DQ only in one graph.
    input_names = {value.name for value in graph.input}
    fused_operators = {"Identity", "DequantizeLinear", *["QuantizeLinear"] * on_gpu}
    recomputed = producers.keys() - find_descendants(graph.node, input_names)
    recomputed |= {name for name, node in producers.items() if node.op_type in fused_operators}

    output_names = {output.name for output in graph.output}
    required = set(output_names)
    partitions = {}
    for stage in reversed([*dict.fromkeys([*stage_ends, LAST_STAGE])]):
        if stage_outputs := sorted(name for name in required if stages.get(name) == stage):
            external = {name for name in producers if stages[name] != stage} - recomputed
            computed = _find_computed_tensors(producers, stage_outputs, external)
            nodes = [node for node in graph.node if not computed.isdisjoint(node.output)]
            stage_inputs = {name for node in nodes for name in iterate_inputs(node)} - computed
            required |= stage_inputs & external
            partitions[stage] = nodes, stage_inputs, stage_outputs

    samples = _sample_tensors(model, required - output_names, batch_size)
    # Tensors that depend only on shapes become constants: TensorRT requires shapes on the host.
    shape_tensors = samples.keys() - find_descendants(graph.node, input_names, SHAPE_OPERATORS)
    constants = [
        *graph.initializer,
        *(numpy_helper.from_array(samples[name], name) for name in sorted(shape_tensors)),
    ]
    has_dynamic_batch = any(spec.shape[:1] == ("batch",) for spec in describe_tensors(graph.input))
    value_infos = {value.name: value for value in (*graph.input, *graph.output)}
    for name in samples.keys() - shape_tensors:
        shape = samples[name].shape
        is_batched = has_dynamic_batch and shape[:1] == (batch_size,)
        declared_shape = ("batch", *shape[1:]) if is_batched else shape
        value_infos[name] = make_value_info(name, samples[name].dtype, declared_shape)

    subgraphs = {}
    for stage, (nodes, stage_inputs, stage_outputs) in reversed(partitions.items()):
        subgraph = helper.make_graph(
            nodes,
            f"{graph.name} {stage}",
            [value_infos[name] for name in sorted(stage_inputs & value_infos.keys())],
            [value_infos[name] for name in stage_outputs if name in value_infos],
            [constant for constant in constants if constant.name in stage_inputs],
        )
        if subgraph.output:
            subgraphs[stage] = make_model_like(model, subgraph)
    return subgraphs


def _find_computed_tensors(
    producers: Producers, names: Iterable[str], stop_at: Collection[str]
) -> set[str]:
    """Return all outputs of the nodes that compute `names` from the tensors in `stop_at`."""
    ancestors = find_ancestors(producers, names, stop_at) & producers.keys()
    return {output for name in ancestors for output in producers[name].output if output}


def _sample_tensors(
    model: onnx.ModelProto, names: set[str], batch_size: int
) -> dict[str, np.ndarray]:
    """Compute `names` from zero inputs, because ONNX cannot infer the shapes of every graph."""
    if not names:
        return {}
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    inputs = describe_tensors(model.graph.input)
    zeros = {
        spec.name: np.zeros(resolve_shape(spec, {"batch": batch_size}), spec.dtype)
        for spec in inputs
    }
    return CpuEngine(probe.SerializeToString(), optimise=False)(zeros)
