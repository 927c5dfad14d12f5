import contextlib
import json
import shutil
from pathlib import Path

import msgspec
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maskrt
from maskrt import MaskrtError
from maskrt.core.files import compute_sha256
from maskrt.core.manifest import Manifest
from maskrt.export.bundling.assembly import assemble
from maskrt.runtime.bundle import Bundle
from support.networks import make_red_box_image


@pytest.fixture
def bundle_copy(red_box_bundle, tmp_path):
    return shutil.copytree(red_box_bundle, tmp_path / "bundle")


@pytest.mark.parametrize("name", ["manifest.json", "detector.onnx", "head.onnx", "dictionary.npy"])
@pytest.mark.parametrize(
    "corrupt", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
def test_corruption_error_names_the_file(bundle_copy, name, corrupt):
    corrupt(bundle_copy / name)
    with pytest.raises(MaskrtError, match=name):
        maskrt.load(bundle_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99, "new": 1}, "format version 99.*upgrade"),
        ({"labels": []}, "labels"),
        ({"labels": ["one"]}, "1 labels"),
        ({"preprocessing": {"height": 96, "width": 128, "bgr": True}}, "bgr"),
        ({"preprocessing": {"height": 96, "width": 128, "stride": 64}}, "multiples of stride 64"),
        ({"conf": 25}, "conf"),
        ({"files": {}}, "no hash"),
        ({"files": {"../secret": "0"}}, "files"),
        ({"files": {"/secret": "0"}}, "files"),
        ({"graphs": {}}, "no detector graph"),
    ],
)
def test_invalid_manifest_error_names_the_cause(bundle_copy, change, message):
    path = bundle_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(MaskrtError, match=message):
        maskrt.load(bundle_copy)


@pytest.mark.parametrize(
    ("name", "released_hash"),
    [("usd", "01435fa6"), ("mdnn-boxes", "9a0c4fd4"), ("mdnn-spectral", "03c0172b")],
)
def test_format_1_manifest_is_encoded_as_in_the_release(name, released_hash):
    manifest = Bundle.read(Path(__file__).parents[1] / "compatibility/data/0.1.0" / name).manifest
    assert (manifest.format_version, compute_sha256(manifest.to_json())[:8]) == (1, released_hash)


@pytest.mark.parametrize(
    "fields", [{"pad_value": 114}, {"anchor": "top_left"}, {"rounding": "nearest"}, {"stride": 32}]
)
def test_new_preprocessing_field_needs_format_2(red_box_bundle, fields):
    manifest = Bundle.read(red_box_bundle).manifest
    spec = msgspec.structs.replace(manifest.preprocessing, **fields)
    text = msgspec.structs.replace(manifest, preprocessing=spec).to_json().decode()
    assert (manifest.format_version, json.loads(text)["format_version"]) == (1, 2)
    assert Manifest.from_json(text, "manifest").preprocessing == spec


def test_conf_defaults_to_the_bundles(bundle_copy):
    assert maskrt.load(bundle_copy).settings.conf == 0.25
    path = bundle_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"conf": 0.05}))
    model = maskrt.load(bundle_copy)
    assert (model.settings.conf, model.manifest.format_version) == (0.05, 2)
    assert model(make_red_box_image(96, 128, (20, 20, 60, 62))).labels == ["wedge", "decoy"]
    assert maskrt.load(bundle_copy, conf=0.5).settings.conf == 0.5


def test_manifest_with_bom_and_crlf_is_read(bundle_copy, red_box_bundle):
    path = bundle_copy / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle.read(bundle_copy) == Bundle.read(red_box_bundle)


def test_write_never_destroys_existing_files(bundle_copy, tmp_path):
    bundle = Bundle.read(bundle_copy)
    with pytest.raises(MaskrtError, match="--overwrite"):
        bundle.write(bundle_copy)
    with pytest.raises(MaskrtError, match="not a bundle"):
        bundle.write(tmp_path, overwrite=True)
    with pytest.raises(MaskrtError, match="not a writable directory"):
        bundle.write(bundle_copy / "head.onnx" / "below")
    bundle.write(bundle_copy, overwrite=True)
    (bundle_copy / "notes.txt").write_text("mine")
    with pytest.raises(MaskrtError, match=r"notes\.txt"):
        bundle.write(bundle_copy, overwrite=True)
    assert Bundle.read(bundle_copy) == bundle and list(tmp_path.iterdir()) == [bundle_copy]


@pytest.mark.parametrize("step", ["write_bytes", "rename"])
def test_interrupted_write_preserves_the_old_bundle(bundle_copy, tmp_path, monkeypatch, step):
    bundle = Bundle.read(bundle_copy)
    original_method = getattr(Path, step)
    calls = []

    def fail_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return original_method(*arguments)

    monkeypatch.setattr(Path, step, fail_second_call)
    with pytest.raises(KeyboardInterrupt):
        bundle.write(bundle_copy, overwrite=True)
    assert Bundle.read(bundle_copy) == bundle and list(tmp_path.iterdir()) == [bundle_copy]


def iterate_entries(value):
    """Every (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_entries(value[key])


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    10**30,
    0.5,
    "",
    "x",
    "../x",
    "head.onnx",
    "mdnn",
    [],
    {},
    [1],
    ["x"],
]


@settings(max_examples=300)
@given(rng=st.randoms(), value=st.sampled_from([*INVALID_VALUES, "removed", "renamed"]))
def test_mutated_manifest_loads_correctly_or_raises_maskrt_error(
    bundle_copy, red_box_bundle, rng, value
):
    manifest = json.loads((red_box_bundle / "manifest.json").read_text())
    container, key = rng.choice(list(iterate_entries(manifest)))
    if value == "renamed" and isinstance(container, dict):
        container["other"] = container.pop(key)
    elif value == "removed":
        del container[key]
    else:
        container[key] = value
    (bundle_copy / "manifest.json").write_text(json.dumps(manifest))
    with contextlib.suppress(MaskrtError):
        instances = maskrt.load(bundle_copy, "cpu", threads=1)(
            make_red_box_image(96, 128, (10, 20, 50, 60))
        )
        assert instances.boxes.tolist() == [[10, 20, 50, 60]]


def test_graph_with_external_data_is_rejected(red_box_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = Bundle.read(red_box_bundle)
    graph = onnx.load_from_string(bundle.graph("detector"))
    onnx.save(graph, "net.onnx", save_as_external_data=True, location="outside", size_threshold=0)
    fields = msgspec.structs.asdict(bundle.manifest)
    assemble({"detector": onnx.load("net.onnx", load_external_data=False)}, **fields).write("b")
    with pytest.raises(MaskrtError, match=r"detector\.onnx stores weights as ONNX external data"):
        maskrt.load("b")
