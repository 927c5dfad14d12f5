"""Real TensorRT-RTX builds, and checks of the fake's signatures against the real packages."""

import enum
import inspect
import os
import re
from pathlib import Path

import numpy as np
import pytest

from maskrt import MaskrtError
from maskrt.api import open_bundle
from maskrt.core.manifest import Graph
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.darknet import import_darknet
from maskrt.runtime.engines.building import ShapeProfile, build_engine
from support import fake_tensorrt
from support.darknet import write_darknet
from support.engines import assert_builds_in_every_precision
from support.shared import get_shared_path

trt = pytest.importorskip("tensorrt_rtx")

RTX_ONLY = {
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "IRuntimeConfig",
    "create_runtime_config",
    "set_compute_capability",
    "num_compute_capabilities",
    "runtime_config",
}
CLASSES = {
    name: fake_class
    for name, fake_class in vars(fake_tensorrt).items()
    if inspect.isclass(fake_class) and fake_class.__module__ == fake_tensorrt.__name__
}


@pytest.fixture
def packages_directory():
    """TensorRT's stubs and bindings, unpacked by .ci/run; they cannot be imported."""
    if "MASKRT_TENSORRT_PACKAGES" not in os.environ:
        pytest.skip("MASKRT_TENSORRT_PACKAGES is not set")
    return Path(os.environ["MASKRT_TENSORRT_PACKAGES"])


def get_members(fake_class):
    """Each public name, with its parameters if it is a method."""
    names = (
        fake_class.__members__
        if issubclass(fake_class, enum.Enum)
        else [name for name in vars(fake_class) if name[0] != "_"]
    )
    return {
        member_name: list(inspect.signature(method).parameters)[1:]
        if inspect.isfunction(method := getattr(fake_class, member_name))
        else []
        for member_name in names
    }


def has_signature(text, member, parameters):
    """Whether one of the member's signatures in `text` starts with those parameters."""
    overloads = [
        re.findall(r"(\w+): ", rest) for rest in re.findall(rf"\b{member}\(self[^,)]*(.*)", text)
    ]
    return any(names[: len(parameters)] == parameters for names in overloads)


@pytest.mark.parametrize("name", CLASSES)
def test_fake_matches_tensorrt_rtx_signatures(name):
    for member, parameters in get_members(CLASSES[name]).items():
        real_member = getattr(getattr(trt, name), member)
        assert not parameters or has_signature(real_member.__doc__, member, parameters), member


@pytest.mark.parametrize("name", sorted(set(CLASSES) - RTX_ONLY))
def test_fake_matches_tensorrt_10_signatures(name, packages_directory):
    (stubs,) = packages_directory.rglob("tensorrt.pyi")
    body = re.search(
        rf"^class {name}\b.*?(?=^class )", stubs.read_text(), re.DOTALL | re.MULTILINE
    )[0]
    for member, parameters in get_members(CLASSES[name]).items():
        required = [parameter for parameter in parameters if parameter not in RTX_ONLY]
        is_declared = (
            has_signature(body, member, required) if required else re.search(rf"\b{member}\b", body)
        )
        assert is_declared or member in RTX_ONLY, member


def test_the_oldest_and_newest_bindings_have_every_name(packages_directory):
    names = {
        word
        for name, fake_class in CLASSES.items()
        if name not in RTX_ONLY
        for word in (name, *get_members(fake_class))
    }
    libraries = [path.read_bytes() for path in packages_directory.rglob("tensorrt.so")]
    assert len(libraries) == 2
    for library in libraries:
        required = names - RTX_ONLY | {
            "node_name",
            "node_operator",
            "step_complete",
            "init_libnvinfer_plugins",
        }
        assert [name for name in required if name.encode() + b"\0" not in library] == []


def test_build_writes_plain_engines_and_names_the_gpus(run_cli, published_weights, tmp_path):
    run_cli("export", "usd-yolov4-tiny", "--precision", "fp16", "-o", tmp_path / "b")
    assert "SM 86 (RTX 30" in run_cli("build", tmp_path / "b", "--rtx", "--batch-size", "1,2,8")
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "b/engines").glob("*.engine")}
    assert (
        sizes.keys() == {"detector.engine", "head.engine"}
        and 12e6 < sizes["detector.engine"] < 18e6
    )  # half of FP32
    assert "Building" not in run_cli("build", tmp_path / "b", "--rtx", "--batch-size", "2")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["usd-yolov4-tiny", "mdnn"])
def test_presets_build(preset, published_weights):
    assert_builds_in_every_precision(open_bundle(preset))


@pytest.mark.slow
def test_yolov4_builds(tmp_path):
    files = write_darknet(tmp_path, get_shared_path("darknet/yolov4.cfg").read_text())
    assert_builds_in_every_precision(
        import_darknet(files["cfg"], files["weights"], size=(160, 160))
    )


def test_a_parser_error_names_the_node(tmp_path):
    op = Builder("odd")
    op("Det", "x", out="y")
    model = op.make_model(
        "odd", [make_value_info("x", np.float32, [2, 2])], [make_value_info("y", np.float32, [])]
    )
    with pytest.raises(MaskrtError, match=r"odd\.onnx: node odd/Det_0 \(Det\)"):
        build_engine(
            trt,
            model.SerializeToString(),
            Graph("odd.onnx", (), ()),
            ShapeProfile((1, 1, 1), 1),
            tmp_path,
        )
