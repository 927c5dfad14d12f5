"""Triton repositories. Set MASKRT_TRITON_SERVER to a `tritonserver` program to run a real one."""

import io
import json
import os
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
import tritonclient.http
from google.protobuf import json_format, text_format
from PIL import Image
from tritonclient.utils import InferenceServerException

import maskrt
from maskrt.export.deployment.triton import format_graph_config
from maskrt.runtime.bundle import Bundle
from support.deployment import open_session
from support.networks import (
    make_grid_detector,
    make_grid_image,
    make_voting_image,
    make_voting_mdnn,
)

model_config_pb2 = pytest.importorskip("tritonclient.grpc.model_config_pb2")

LABELS = ('a" } }\nbackend: "python', "猫 \\x41 'b' #")
MODELS = {
    "usd": (make_grid_detector, [make_grid_image(count) for count in (3, 0, 9)]),
    "mdnn": (make_voting_mdnn, [make_voting_image(count) for count in (2, 0, 3)]),
}


def parse_config(text):
    return text_format.Parse(text, model_config_pb2.ModelConfig())


@pytest.fixture
def export_repository(run_cli, tmp_path):
    def export_model(kind, *options, status=0):
        bundle = MODELS[kind][0]()
        if kind == "usd":
            bundle = Bundle(msgspec.structs.replace(bundle.manifest, labels=LABELS), bundle.files)
        bundle.write(tmp_path / kind, overwrite=True)
        arguments = tmp_path / kind, "--triton", tmp_path / "repository", "--max-instances", 5
        return run_cli("export", *arguments, *options, status=status)

    return export_model


@pytest.mark.parametrize(
    ("backend", "platform"), [("onnxruntime", "onnxruntime_onnx"), ("tensorrt", "tensorrt_plan")]
)
def test_the_graph_config_describes_the_graph(backend, platform, export_repository, tmp_path):
    output = export_repository("usd", "--triton-backend", backend)
    assert ("--maxShapes=image:8x3x40x40" in output) == (backend == "tensorrt")
    directory = tmp_path / "repository/single_graph"
    config = parse_config((directory / "config.pbtxt").read_text())
    assert (config.platform, config.backend, config.max_batch_size) == (platform, "", 8)
    assert tuple(json.loads(config.parameters["labels"].string_value)) == LABELS
    session = open_session(directory / "1/model.onnx")
    type_names = {"tensor(uint8)": "UINT8", "tensor(int32)": "INT32", "tensor(float)": "FP32"}
    for declared, actual in zip(
        [*config.input, *config.output], session.get_inputs() + session.get_outputs(), strict=True
    ):
        dims = declared.reshape.shape if declared.HasField("reshape") else declared.dims
        assert declared.dims and (declared.name, list(dims)) == (actual.name, actual.shape[1:])
        assert model_config_pb2.DataType.Name(declared.data_type)[5:] == type_names[actual.type]


def test_a_graph_without_batches_declares_full_shapes():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        graph (uint8[1, 3, 8, 8] image) => (int32[1] counts) { counts = Size(image) }""")
    config = parse_config(format_graph_config(model, "onnxruntime", "cpu"))
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert (config.input[0].dims, config.output[0].dims) == ([1, 3, 8, 8], [1])
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_CPU


def test_overwrite_replaces_only_its_own_models(export_repository, tmp_path):
    repository = tmp_path / "repository"
    (repository / "other").mkdir(parents=True)
    (repository / "other/config.pbtxt").write_text("name: 'other'")
    export_repository("usd")
    (repository / "single_graph/1/model.plan").write_bytes(b"stale")
    assert "pass --overwrite" in export_repository("mdnn", status=1)
    assert Bundle.read(repository / "maskrt/1/bundle").manifest.pipeline == "usd"
    export_repository("mdnn", "--overwrite")
    assert Bundle.read(repository / "maskrt/1/bundle").manifest.pipeline == "mdnn"
    assert sorted(path.name for path in repository.iterdir()) == ["maskrt", "other"]


def encode_png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def assert_matches_load(infer, kind, bundle_directory):
    """`infer` takes encoded images, and returns the outputs by name or raises."""
    model = maskrt.load(bundle_directory, "cpu", max_instances=5)
    encoded = [encode_png(image) for image in MODELS[kind][1]]
    for elements in encoded, encoded[1:2]:
        outputs, expected = infer(elements), model(elements)
        assert outputs["counts"].tolist() == [len(instances) for instances in expected]
        assert outputs["sizes"].tolist() == [list(instances.size) for instances in expected]
        for name in "boxes", "scores", "class_ids":
            values = np.concatenate([getattr(instances, name) for instances in expected])
            assert (outputs[name].dtype, outputs[name].shape) == (values.dtype, values.shape)
            np.testing.assert_allclose(outputs[name], values, atol=1e-5)
        labels = [label for instances in expected for label in instances.labels]
        assert [label.decode() for label in outputs["labels"]] == labels
        masks = [mask for instances in expected for mask in instances.masks.rle()]
        assert [json.loads(mask) for mask in outputs["masks"]] == masks
        assert bool(masks) == (len(elements) > 1)
    path = bundle_directory.with_name("image.png")
    path.write_bytes(encoded[0])
    for element in encoded[0][:60], bytes(path):
        with pytest.raises(InferenceServerException, match="cannot"):
            infer([element])
    assert infer(encoded[:1])["counts"][0] > 0
    expected = model(encoded[2], classes=0, conf=0.3, max_instances=2)
    outputs = infer(encoded[2:], classes="0", conf="0.3", max_instances=2, mask_format="polygon")
    assert outputs["class_ids"].tolist() == expected.class_ids.tolist() != []
    masks = [record["mask"] for record in expected.records("polygon")]
    assert [json.loads(mask) for mask in outputs["masks"]] == masks
    for parameters in {"conf": 7}, {"confidence": 1}:
        with pytest.raises(InferenceServerException, match="conf"):
            infer(encoded[:1], **parameters)


class FakeTritonError(InferenceServerException):
    INVALID_ARG = "INVALID_ARG"


@pytest.mark.parametrize("kind", MODELS)
def test_the_python_model_matches_load(kind, export_repository, tmp_path, monkeypatch):
    fake_utils = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(
            as_numpy=lambda: getattr(request, name)
        ),
        Tensor=lambda name, array: (name, array),
        InferenceResponse=lambda tensors=(), error=None: (dict(tensors), error),
        TritonError=FakeTritonError,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", fake_utils)
    export_repository(kind, "--device", "cpu")
    directory = tmp_path / "repository/maskrt"
    config = parse_config((directory / "config.pbtxt").read_text())
    model = runpy.run_path(str(directory / "1/model.py"))["TritonPythonModel"]()

    def initialize_model():
        text = json_format.MessageToJson(config, preserving_proto_field_name=True)
        model.initialize(
            {"model_config": text, "model_repository": str(directory), "model_version": "1"}
        )

    initialize_model()

    def infer(elements, **parameters):
        request = SimpleNamespace(
            image=np.array(elements, object), parameters=lambda: json.dumps(parameters)
        )
        ((outputs, error),) = model.execute([request])
        if error:
            raise error
        assert list(outputs) == [output.name for output in config.output]
        return outputs

    assert_matches_load(infer, kind, tmp_path / kind)
    if kind == "usd":
        config.parameters["classes"].string_value = "1"
        initialize_model()
        assert set(infer([encode_png(MODELS[kind][1][2])])["class_ids"]) == {1}


@contextmanager
def run_triton_server(repository):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"""--http-address=127.0.0.1 --http-port={port} --allow-grpc=false
        --allow-metrics=false --model-control-mode=explicit --load-model=maskrt""".split()
    command = [os.environ["MASKRT_TRITON_SERVER"], f"--model-repository={repository}", *options]
    with (
        subprocess.Popen(command) as process,
        tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        try:
            deadline = time.monotonic() + 600
            while True:
                with suppress(ConnectionError):
                    if client.is_model_ready("maskrt"):
                        break
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("MASKRT_TRITON_SERVER"),
    reason="a real Triton server will not run here: MASKRT_TRITON_SERVER is not set",
)
@pytest.mark.parametrize("kind", MODELS)
def test_a_real_server_matches_load(kind, export_repository, tmp_path):
    export_repository(kind, "--device", "cpu")
    with run_triton_server(tmp_path / "repository") as client:

        def infer(elements, **parameters):
            tensor = tritonclient.http.InferInput("image", [len(elements)], "BYTES")
            tensor.set_data_from_numpy(np.array(elements, object))
            result = client.infer("maskrt", [tensor], parameters=parameters or None)
            names = (output["name"] for output in result.get_response()["outputs"])
            return {name: result.as_numpy(name) for name in names}

        assert_matches_load(infer, kind, tmp_path / kind)
