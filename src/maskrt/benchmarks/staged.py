"""Builds a copy of a model that runs each network stage as its own engine, in its own span."""

import copy
import functools
from collections.abc import Mapping
from typing import NamedTuple

import onnx

from maskrt.benchmarks.graph_partition import LAST_STAGE, assign_stages, partition_graph
from maskrt.core.manifest import Graph
from maskrt.core.tracing import STAGES, trace
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.traversal import map_producers
from maskrt.kernels.device import Array
from maskrt.runtime.backends import Backend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines import Engine
from maskrt.runtime.model import Model
from maskrt.runtime.pipelines import make_pipeline
from maskrt.runtime.static_shapes import fix_input_size

_PARTITIONED_STAGES = STAGES[: STAGES.index(LAST_STAGE)]


class StagedModel(NamedTuple):
    model: Model
    known_boundaries: tuple[str, ...]  # the stages whose output tensors are known

    def group_stage_times(self, traced_times: Mapping[str, float]) -> dict[str, float | None]:
        """Merge stages with no known boundary under a key such as `neck+head`; each gets None."""
        times: dict[str, float | None] = {}
        group: list[str] = []
        for stage in STAGES:
            group.append(stage)
            times[stage] = None
            if stage in self.known_boundaries or stage not in _PARTITIONED_STAGES:
                times["+".join(group)] = sum(traced_times[name] for name in group)
                group = []
        return times


def make_staged_model(model: Model, bundle: Bundle) -> StagedModel:
    """Return a copy that shares `model`'s device and settings, and accepts only full batches."""
    backend = model.backend
    if backend.graph_form == "gpu":
        bundle = fix_input_size(bundle)
    manifest = bundle.manifest
    # A detector's mask head runs after NMS, and the pipeline counts it as `head` itself.
    roles = ["detector"] if manifest.pipeline == "usd" else list(manifest.graphs)
    fp32_models = {role: onnx.load_from_string(bundle.graph(role)) for role in roles}
    tensor_names = {
        name for fp32 in fp32_models.values() for name in map_producers(fp32.graph.node)
    }
    stage_ends = {
        stage: names
        for stage in _PARTITIONED_STAGES
        if (names := manifest.stage_ends.get(stage)) and tensor_names.issuperset(names)
    }

    def open_stages(static_bundle: Bundle, role: str, batch_size: int) -> Engine:
        graphs = partition_graph(
            onnx.load_from_string(static_bundle.graph(role, backend.graph_form)),
            assign_stages(fp32_models[role], stage_ends),
            batch_size,
            on_gpu=backend.graph_form == "gpu",
        )
        spec = static_bundle.manifest.preprocessing
        stage_bundle = assemble(graphs, pipeline="usd", labels=manifest.labels, preprocessing=spec)
        return _StagedEngine(backend, stage_bundle, manifest.graphs[role])

    @functools.cache  # filled during the warm-up
    def open_stages_for_shape(shape: tuple[int, int, int, int]) -> Engine:
        return open_stages(fix_input_size(bundle, shape[2:]), "detector", shape[0])

    def open_engine(role: str) -> Engine:
        if role not in roles:
            return backend.open_engine(bundle, role)
        if manifest.preprocessing.stride:  # the input's shape follows the image's aspect ratio
            return lambda arrays: open_stages_for_shape(arrays["image"].shape)(arrays)
        return open_stages(bundle, role, model.settings.batch_size)

    staged_model = copy.copy(model)
    staged_model.pipeline = make_pipeline(bundle, backend, model.settings, open_engine)
    return StagedModel(staged_model, tuple(stage_ends))


class _StagedEngine:
    """Runs the stages in order. Each reads the previous outputs in place, without a copy."""

    def __init__(self, backend: Backend, stage_bundle: Bundle, original_graph: Graph) -> None:
        self.engines = {
            name: backend.open_engine(stage_bundle, name) for name in stage_bundle.manifest.graphs
        }
        self.outputs = [tensor.name for tensor in original_graph.outputs]

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        tensors = dict(arrays)
        for stage, engine in self.engines.items():
            with trace(stage):
                tensors |= engine(tensors)
        return {name: tensors[name] for name in self.outputs}
