"""Subgraphs must compute the whole graph's outputs, with each layer once and in its own stage."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.parser import parse_model

from maskrt.benchmarks.graph_partition import assign_stages, partition_graph
from maskrt.benchmarks.staged import make_staged_model
from maskrt.core.tracing import Tracer
from maskrt.export.bundling.assembly import assemble, replace_variants
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.graph.traversal import map_producers
from maskrt.export.precision import int8
from maskrt.export.precision.half import to_half
from maskrt.export.precision.ranges import measure_ranges
from maskrt.export.presets.dinov2 import DECODER_END
from maskrt.export.presets.head_paths import PRETRAINED_HEADS_DIRECTORY
from maskrt.runtime.engines.building import ShapeProfile, build_engine
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from maskrt.runtime.settings import ENGINES, Settings
from support.fake_gpu import provide_engine
from support.stages import CONVOLUTION_COUNTS, build_staged_detector

BATCH = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build_staged_detector(tmp_path_factory.mktemp("staged"))


def convert_detector(bundle, variant):
    model = onnx.load_from_string(bundle.graph("detector"))
    if variant in ("fp32", "fp16"):
        return to_half(model) if variant == "fp16" else model
    ranges = measure_ranges(model, int8.find_calibration_tensors(model), [BATCH])
    quantize = int8.quantize_for_cpu if variant == "int8" else int8.quantize_for_tensorrt
    return quantize(model, set(int8.find_quantizable_layers(model)), ranges)


def partition_detector(bundle, variant):
    fp32_stages = assign_stages(convert_detector(bundle, "fp32"), bundle.manifest.stage_ends)
    return partition_graph(
        convert_detector(bundle, variant),
        fp32_stages,
        len(BATCH),
        on_gpu=variant in ("fp16", "int8 for a GPU"),
    )


def assert_same_outputs(model, subgraphs, inputs, tolerance=1e-5):
    tensors = dict(inputs)
    for subgraph in subgraphs.values():
        tensors |= CpuEngine(subgraph.SerializeToString(), 1, optimise=False)(tensors)
    for name, expected in CpuEngine(model.SerializeToString(), 1, optimise=False)(inputs).items():
        np.testing.assert_allclose(tensors[name], expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("variant", ["fp32", "fp16", "int8", "int8 for a GPU"])
def test_each_layer_runs_once_in_its_stage_and_precision(bundle, variant):
    model = convert_detector(bundle, variant)
    subgraphs = partition_detector(bundle, variant)
    assert_same_outputs(model, subgraphs, {"image": BATCH}, 5e-3 if variant == "fp16" else 1e-5)
    model_producers = map_producers(model.graph.node)
    counts = {}
    for stage, subgraph in subgraphs.items():
        producers = map_producers(subgraph.graph.node)
        for node in (node for node in subgraph.graph.node if node.op_type == "Conv"):
            counts[stage] = counts.get(stage, 0) + 1
            # An engine runs a layer in INT8 only if its DQ nodes are in the same graph.
            quantised = [
                name
                for name in node.input
                if name in model_producers and "Deq" in model_producers[name].op_type
            ]
            assert producers.keys() >= set(quantised)
    assert counts == CONVOLUTION_COUNTS
    assert "map1" in [output.name for output in subgraphs["backbone"].graph.output]
    boundary_types = {value.type.tensor_type.elem_type for value in subgraphs["neck"].graph.input}
    type_name = {"fp16": "FLOAT16", "int8": "UINT8"}.get(variant, "FLOAT")
    assert boundary_types == {getattr(onnx.TensorProto, type_name)}


@pytest.mark.parametrize("variant", ["fp16", "int8 for a GPU"])
def test_tensorrt_builds_every_stage(bundle, variant):
    trt = pytest.importorskip("tensorrt_rtx")
    manifest = bundle.manifest
    subgraphs = assemble(
        partition_detector(bundle, variant),
        pipeline="usd",
        labels=manifest.labels,
        preprocessing=manifest.preprocessing,
    )
    assert list(subgraphs.manifest.graphs) == ["pre", "backbone", "neck", "head"]
    for stage, graph in subgraphs.manifest.graphs.items():
        assert build_engine(trt, subgraphs.graph(stage), graph, ShapeProfile((2, 2, 2), 1), None)


@given(st.data())
def test_random_partitions_of_random_graphs_preserve_outputs(data):
    op = Builder("net")
    names = ["x"]
    for _ in range(data.draw(st.integers(1, 10))):
        a, b = (data.draw(st.sampled_from(names)) for _ in range(2))
        op_type = data.draw(st.sampled_from(["Add", "Max", "Transpose", "Mul", "Identity"]))
        if op_type in ("Transpose", "Identity"):
            names.append(op(op_type, a, **{"perm": [0, 2, 1]} if op_type == "Transpose" else {}))
        else:
            names.append(op(op_type, a, b if op_type != "Mul" else op("Neg", 0.5)))
    name_lists = st.lists(st.sampled_from(names[1:]), min_size=1, max_size=3, unique=True)
    outputs = [make_value_info(name, np.float32, ["batch", 3, 3]) for name in data.draw(name_lists)]
    model = op.make_model("net", [make_value_info("x", np.float32, ["batch", 3, 3])], outputs)
    stage_ends = {
        stage: data.draw(name_lists)
        for stage in ("pre", "backbone", "neck")
        if data.draw(st.booleans())
    }
    subgraphs = partition_graph(model, assign_stages(model, stage_ends), 2, on_gpu=False)
    assert_same_outputs(model, subgraphs, {"x": BATCH[:, 0, :3, :3].astype(np.float32)})
    compute_nodes = [
        node.name
        for subgraph in subgraphs.values()
        for node in subgraph.graph.node
        if node.op_type in ("Add", "Max")
    ]
    assert len(compute_nodes) == len(set(compute_nodes))


def test_shapes_and_branch_inputs_cross_stage_boundaries():
    model = parse_model("""
        <ir_version: 8, opset_import: ["": 18]> net (float[batch, 4] x) => (float[batch, 4] y) {
            shape = Shape(x)
            early = Neg(x)
            end = Reshape(early, shape)
            total = ReduceSum<keepdims = 0>(end)
            any = Cast<to = 9>(total)
            picked = If(any) <
                then_branch = yes () => (float[?, 4] a) { a = Add(early, end) },
                else_branch = no () => (float[?, 4] b) { b = Identity(end) }>
            y = Reshape(picked, shape)
        }""")
    subgraphs = partition_graph(model, assign_stages(model, {"backbone": ["end"]}), 2, on_gpu=True)
    assert [value.name for value in subgraphs["head"].graph.input] == ["early", "end"]
    assert_same_outputs(model, subgraphs, {"x": np.ones((2, 4), np.float32)})


def test_mdnn_preset_neck_is_its_decoder():
    model = onnx.load(PRETRAINED_HEADS_DIRECTORY / "mdnn/head.onnx")
    producers = map_producers(model.graph.node)
    stages = assign_stages(model, {"neck": [DECODER_END]})
    layers = {name: node.input[1] for name, node in producers.items() if node.op_type == "Conv"}
    for name, weights in layers.items():
        is_predictor = any(part in weights for part in ("reach", "count", "saliency"))
        assert (name in stages) != is_predictor, weights


@pytest.mark.parametrize("engine", ENGINES)
def test_gpu_stages_use_the_same_boundary_buffers(bundle, engine, gpu, monkeypatch):
    provide_engine(engine, gpu, monkeypatch)
    bundle = replace_variants(
        bundle, "fp32", {"gpu": {"detector": convert_detector(bundle, "fp32")}}
    )
    model = Model(bundle, "cuda", Settings(0.01, batch_size=2, max_instances=5, engine=engine))
    staged_model = make_staged_model(model, bundle).model
    images = list(BATCH.transpose(0, 2, 3, 1))
    with Tracer() as tracer:
        results = staged_model(images)
    for actual, expected in zip(results, model(images), strict=True):
        assert len(actual) == 5
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert min(tracer.stages_ms().values()) > 0
    engines = staged_model.pipeline.detector.engines
    assert engines["pre"].outputs["normalised"] is engines["backbone"].inputs["normalised"]
