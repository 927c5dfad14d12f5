"""Options for each request, from the query and from the protocol's `parameters`."""

import base64
import json
from contextlib import ExitStack
from urllib.parse import urlencode

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import example, given
from hypothesis import strategies as st

import maskrt
from maskrt.serving import schemas
from support.networks import make_grid_detector, make_grid_image
from support.serving import BlockingPipeline, encode_image, read_response, run_server, wait_until

IMAGE = encode_image(make_grid_image(30))
INFER_PATH = "/v2/models/red-box/infer"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid") / "bundle"
    make_grid_detector().write(directory)
    return directory


@pytest.fixture(scope="module")
def client(bundle):
    with run_server(bundle) as client:
        yield client


def get_expected_records(bundle, mask_format="rle", **settings):
    return maskrt.load(bundle, device="cpu", **settings)(IMAGE).records(mask_format)


def post_inference(client, parameters, query=""):
    data = [base64.b64encode(IMAGE).decode()]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
    body = {"inputs": [tensor], "parameters": parameters}
    return client(INFER_PATH + query, json.dumps(body).encode())


def assert_outputs_match(response, records):
    assert response.status == 200, response.body
    outputs = {output["name"]: output["data"] for output in response.parse_json()["outputs"]}
    assert outputs["labels"] == [record["label"] for record in records]
    assert list(map(json.loads, outputs["masks"])) == [record["mask"] for record in records]


def test_requests_in_one_batch_each_get_their_own_options(client, bundle):
    cases = [
        {},
        {"conf": 0.8, "mask_format": "polygon"},
        {"classes": "odd", "max_instances": 3},
        {},
        {"classes": 0, "conf": 0.6},
    ]
    with BlockingPipeline(client) as pipeline, ExitStack() as stack:
        connections = []
        for index, options in enumerate(cases):
            request = client.start_request(IMAGE, query=f"?{urlencode(options)}")
            connections.append(stack.enter_context(request))
            jobs = client.service.get_batcher()._pending_jobs
            wait_until(lambda: pipeline.batch_sizes and len(jobs) == index)  # noqa: B023
        pipeline.release_event.set()
        lines = [read_response(connection).parse_json() for connection in connections]
    assert pipeline.batch_sizes == [1, 4]
    expected = [get_expected_records(bundle, **options) for options in cases]
    assert [line["instances"] for line in lines] == expected
    assert len({len(records) for records in expected}) == 4
    assert all(schemas.Line(**line).model_dump(exclude_unset=True) == line for line in lines)


def test_large_jpeg_gives_the_same_result_as_in_process(client, bundle):
    """Both decode it at a reduced scale."""
    jpeg = encode_image(make_grid_image(30, 1999, 2203), "JPEG")
    line = client("/segment?max_instances=3", jpeg).parse_json()
    assert line["instances"] == maskrt.load(bundle, device="cpu")(jpeg, max_instances=3).records()


def test_iou_reaches_the_model(client, monkeypatch):
    model = client.service.get_batcher().model
    calls = []
    predict = model.predict_batch
    monkeypatch.setattr(model, "predict_batch", lambda *a: calls.append(a[1]) or predict(*a))
    client("/segment?iou=0.125", IMAGE)
    post_inference(client, {"iou": 1})
    assert calls == [[model.make_options(iou=0.125)], [model.make_options(iou=1)]]


@pytest.mark.parametrize("query", ["classes=odd,even", "classes=1&classes=Even", "classes=0,+1,"])
def test_query_lists_classes_with_commas_or_by_repeating(client, query):
    line = client(f"/segment?{query}", IMAGE).parse_json()
    assert len(line["instances"]) == 30


@pytest.mark.parametrize(
    ("parameters", "query", "settings"),
    [
        (None, "", {}),
        ({"conf": 0.8, "mask_format": "polygon"}, "", {"conf": 0.8, "mask_format": "polygon"}),
        ({"conf": "0.8", "max_instances": "2"}, "", {"conf": 0.8, "max_instances": 2}),
        ({"classes": "odd", "conf": None}, "", {"classes": ["odd"]}),
        ({"classes": 0}, "", {"classes": ["even"]}),
        ({"classes": ["odd", 0]}, "", {}),
        ({"conf": 0.7}, "?conf=0.9&classes=odd", {"conf": 0.7, "classes": ["odd"]}),
    ],
    ids=str,
)
def test_protocol_parameters_match_a_model_loaded_with_them(
    client, bundle, parameters, query, settings
):
    response = post_inference(client, parameters, query)
    assert_outputs_match(response, get_expected_records(bundle, **settings))


def test_tritonclient_sends_options_beside_its_own_parameters(client):
    tensor = triton.InferInput("image", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([IMAGE], object))
    parameters = {"classes": "odd", "max_instances": 2}
    with triton.InferenceServerClient(client.address) as triton_client:
        response = triton_client.infer(
            "red-box", [tensor], sequence_id=1, priority=1, timeout=10**6, parameters=parameters
        )
    assert response.as_numpy("labels").tolist() == [b"odd", b"odd"]


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("conf", 1.5, "conf must be"),
        ("conf", "nan", "conf must be"),
        ("conf", "0,5", "'conf'"),
        ("conf", True, "'conf'"),
        ("iou", -0.1, "iou must be"),
        ("max_instances", 0, "from 1 to"),
        ("max_instances", 101, "limit of 100"),
        ("max_instances", 2.5, "'max_instances'"),
        ("classes", "evn", "did you mean 'even'"),
        ("classes", 2, "out of range"),
        ("classes", "", "classes is empty"),
        ("mask_format", "png", "'mask_format'"),
        ("confidence", 0.5, "'confidence'"),
    ],
)
def test_invalid_option_is_a_400_that_names_it(client, name, value, expected_message):
    query = f"?{urlencode({name: value})}"
    for response in (
        client(f"/segment{query}", IMAGE),
        post_inference(client, {name: value}),
        post_inference(client, None, query),
    ):
        assert response.status == 400 and expected_message in response.parse_json()["error"]


@pytest.mark.parametrize(
    "parameters", [[], "conf", {"classes": [[0]]}, {"classes": True}, {"classes": [0] * 10_000}]
)
def test_malformed_parameters_are_a_400(client, parameters):
    response = post_inference(client, parameters)
    assert response.status == 400 and "parameter" in response.parse_json()["error"]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(st.sampled_from(list(schemas.Options.model_fields)), SCALARS | st.lists(SCALARS))
@example("conf", 10**400)
@example("max_instances", 1e308)
@example("classes", 'a\0"')
def test_no_option_value_causes_a_server_error(client, name, value):
    assert post_inference(client, {name: value}).status in (200, 400)
    assert client(f"/segment?{urlencode({name: value})}", IMAGE).status in (200, 400)


def test_openapi_lists_the_options_of_both_routes(client):
    paths = client("/openapi.json").parse_json()["paths"]
    for path in ("/segment", "/v2/models/{name}/infer"):
        names = {parameter["name"] for parameter in paths[path]["post"]["parameters"]}
        assert names >= {"conf", "iou", "classes", "max_instances", "mask_format"}
