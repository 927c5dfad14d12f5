"""The Open Inference Protocol, tested against NVIDIA's tritonclient."""

import base64
import json
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.utils import InferenceServerException

import maskrt
from maskrt.media.outputs.tensors import flatten_instances
from maskrt.serving import protocol
from support.networks import make_red_box_image
from support.serving import encode_image, make_red_box_png, run_server

OUTPUTS = list(protocol.OUTPUTS)
sides = st.integers(1, 4)
pixel_batches = arrays(np.uint8, st.tuples(sides, sides, sides, st.just(3)))
file_batches = st.lists(st.binary(max_size=20), min_size=1, max_size=4)


def make_input(images, binary=True):
    array = images if isinstance(images, np.ndarray) else np.array(images, object)
    infer_input = triton.InferInput(
        "image", array.shape, "BYTES" if array.dtype == object else "UINT8"
    )
    infer_input.set_data_from_numpy(array, binary)
    return infer_input


def make_request_body(images, binary=True, **options):
    return triton.InferenceServerClient.generate_request_body(
        [make_input(images, binary)], **options
    )


def parse_body(body, length=None):
    return protocol.parse_request(body, None if length is None else str(length), OUTPUTS, 4)


def make_json_body(**fields):
    defaults = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 3], "data": [1, 2, 3]}
    tensor_fields = {
        name: value for name, value in (defaults | fields).items() if value is not None
    }
    return json.dumps({"inputs": [tensor_fields]}).encode()


@given(pixel_batches, st.booleans())
def test_parses_pixel_tensors_from_triton(pixels, binary):
    np.testing.assert_array_equal(parse_body(*make_request_body(pixels, binary)).images, pixels)
    np.testing.assert_array_equal(
        parse_body(*make_request_body(pixels[0], binary)).images, pixels[:1]
    )
    nested = make_json_body(shape=pixels.shape, data=pixels.tolist())
    np.testing.assert_array_equal(parse_body(nested).images, pixels)


@given(file_batches, st.text(min_size=1), st.dictionaries(st.sampled_from(OUTPUTS), st.booleans()))
def test_parses_encoded_images_and_requested_outputs_from_triton(files, name, requested_outputs):
    outputs = [triton.InferRequestedOutput(*item) for item in requested_outputs.items()]
    request = parse_body(*make_request_body(files, request_id=name, outputs=outputs))
    assert request == (files, requested_outputs or dict.fromkeys(OUTPUTS, True), name, {})
    assert (
        parse_body(
            *make_request_body([base64.b64encode(file) for file in files], binary=False)
        ).images
        == files
    )


@given(st.one_of(pixel_batches, file_batches), st.data())
def test_body_of_the_wrong_length_is_rejected(images, data):
    body, length = make_request_body(images)
    truncated_length = data.draw(st.integers(0, len(body) - 1))
    wrong_length = data.draw(
        st.integers(-1, len(body) + 1).filter(lambda wrong_length: wrong_length != length)
    )
    for case in ((body[:truncated_length], length), (body + b"\0", length), (body, wrong_length)):
        with pytest.raises(maskrt.MaskrtError):
            parse_body(*case)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), json_values)
def test_any_value_in_any_field_parses_or_raises_maskrt_error(field, value):
    with suppress(maskrt.MaskrtError):
        assert [image.shape for image in parse_body(make_json_body(**{field: value})).images] == [
            (1, 1, 3)
        ]


@settings(max_examples=200)
@given(file_batches, st.data())
def test_corrupted_byte_parses_consistently_or_raises_maskrt_error(files, data):
    body, length = make_request_body(files)
    offset = data.draw(st.integers(0, len(body) - 1))
    body = body[:offset] + data.draw(st.binary(min_size=1, max_size=1)) + body[offset + 1 :]
    with suppress(maskrt.MaskrtError):
        images = parse_body(body, length).images
        assert (
            b"".join(len(image).to_bytes(4, "little") + image for image in images) == body[length:]
        )


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (make_json_body(datatype="FP32"), "got 'image', as FP32"),
        (make_json_body(shape=[3, 1, 1]), r"UINT8 \[H, W, 3\]"),
        (make_json_body(shape=[0, 1, 3], data=[]), r"\[0, 1, 3\]"),
        (make_json_body(shape=[2**31, 2**31, 3]), "does not match data of 3"),
        (make_json_body(shape=[5, 1, 1, 3]), "max_queue=4"),
        (make_json_body(data=[1, 2, 256]), "<= 255"),
        (make_json_body(data=None), "either data or"),
        (make_json_body(parameters={"binary_data_size": 0}), "either data or"),
        (make_json_body(datatype="BYTES", shape=[1], data=["a.jpg"]), "base64"),
        (make_json_body()[:-1] + b',"outputs":[{"name":"mask"}]}', "no output is named 'mask'"),
        (b'{"deep":' + b"[" * 100_000, "JSON"),
        (make_red_box_png(), "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_error_names_the_cause(body, expected_message):
    with pytest.raises(maskrt.MaskrtError, match=expected_message):
        parse_body(body)


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    st.text(),
    st.lists(st.booleans(), min_size=len(OUTPUTS), max_size=len(OUTPUTS)),
)
def test_triton_parses_the_response(counts, label, binary):
    random = np.random.default_rng(0).random
    results = [
        maskrt.Instances(
            (5, 7), random((n, 4)), random(n), [0] * n, (label,), maskrt.Masks.from_dense(dense)
        )
        for n in counts
        for dense in [random((n, 5, 7)) > 0.5]
    ]
    request = protocol.InferenceRequest([], dict(zip(OUTPUTS, binary, strict=True)), None, {})
    body, length = protocol.encode_response("m", request, list(map(flatten_instances, results)))
    assert_matches_results(
        triton.InferResult.from_response_body(body, header_length=length), results
    )


def assert_matches_results(response, results):
    def get_strings(name):
        return [
            value.decode() if isinstance(value, bytes) else value
            for value in response.as_numpy(name)
        ]

    for name in ("boxes", "scores", "class_ids"):
        expected = np.concatenate([getattr(instances, name) for instances in results])
        np.testing.assert_array_equal(response.as_numpy(name), expected, strict=True)
    assert get_strings("labels") == [label for instances in results for label in instances.labels]
    assert list(map(json.loads, get_strings("masks"))) == [
        mask for instances in results for mask in instances.masks.rle()
    ]
    assert response.as_numpy("counts").tolist() == list(map(len, results))
    assert response.as_numpy("sizes").tolist() == [list(instances.size) for instances in results]


def test_model_without_a_head_has_no_masks_output():
    names = [output["name"] for output in protocol.make_model_metadata("m", False)["outputs"]]
    instances = maskrt.Instances((5, 7), [[0, 0, 1, 1]], [0.5], [0], ("cat",))
    request = protocol.parse_request(make_json_body(), None, names, 1)
    body, _ = protocol.encode_response("m", request, [flatten_instances(instances)])
    data = {output["name"]: output["data"] for output in json.loads(body)["outputs"]}
    assert "masks" not in data and data["boxes"] == [0, 0, 1, 1]


@pytest.fixture(scope="module")
def triton_client(red_box_bundle):
    with (
        run_server(red_box_bundle, max_pixels=20_000, max_queue=4) as client,
        triton.InferenceServerClient(client.address) as triton_client,
    ):
        yield triton_client


def test_metadata_matches_the_inference_outputs(triton_client):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("red-box", "1") and not triton_client.is_model_ready(
        "other"
    )
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = triton_client.get_model_metadata("red-box")
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    outputs = triton_client.infer("red-box", [make_input([make_red_box_png()])]).get_response()[
        "outputs"
    ]
    for declared, actual in zip(metadata["outputs"], outputs, strict=True):
        assert declared == {name: actual[name] for name in declared} | {"shape": declared["shape"]}
        assert declared["shape"][1:] == actual["shape"][1:]


@pytest.mark.parametrize("binary", [True, False])
def test_inference_matches_a_local_model(triton_client, red_box_bundle, binary):
    pixels = np.stack([make_red_box_image(96, 128, (10, 20, right, 61)) for right in (50, 10, 90)])
    files = [
        encode_image(image) if binary else base64.b64encode(encode_image(image)) for image in pixels
    ]
    outputs = [triton.InferRequestedOutput(name, binary) for name in OUTPUTS]
    for images in (pixels, files):
        response = triton_client.infer(
            "red-box", [make_input(images, binary)], "1", outputs, "request-1"
        )
        assert_matches_results(response, maskrt.load(red_box_bundle)(list(pixels)))
        assert response.as_numpy("counts").tolist() == [1, 0, 1]
        assert response.get_response()["id"] == "request-1"


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        ([make_red_box_png(), make_red_box_png()[:-60]], r"400.*image 1: .*truncated"),
        ([make_red_box_png()] * 5, r"413.*5 images"),
        (np.zeros((200, 101, 3), np.uint8), r"413.*101x200"),
    ],
    ids=["damaged", "many", "large"],
)
def test_inference_error_reaches_the_client(triton_client, images, expected_message):
    with pytest.raises(InferenceServerException, match=expected_message):
        triton_client.infer("red-box", [make_input(images)])
