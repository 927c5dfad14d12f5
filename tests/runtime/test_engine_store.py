"""Building, caching and checking engines, against the fakes."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.runtime.accuracy_check import AccuracyChecker
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.building import ShapeProfile
from maskrt.runtime.engines.store import EngineStore
from support import fake_cupy
from support.fake_engine import FakeEngine
from support.fake_gpu import install_cuda_provider, install_tensorrt
from support.networks import make_red_box_image

IMAGE = make_red_box_image(96, 128, (10, 20, 50, 61))


@pytest.fixture
def trt(cuda_on_host, monkeypatch, tmp_path):
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path / "cache"))
    return install_tensorrt(monkeypatch)


@pytest.fixture
def built_bundle(trt, run_cli, red_box_bundle, tmp_path):
    directory = shutil.copytree(red_box_bundle, tmp_path / "bundle")
    run_cli("build", directory, "--batch-size", "1,2,4")
    trt.builds.clear()
    return directory


def test_built_engines_are_checked_used_and_replayed(trt, built_bundle, run_cli):
    assert (
        Bundle.read(built_bundle).manifest.checks[-1].subject
        == "FP32 with tensorrt on Fake (SM 86)"
    )
    run_cli("build", built_bundle, "--batch-size", "1,2,4")
    model = maskrt.load(built_bundle, batch_size=3, max_instances=5)
    launch_count = fake_cupy.counters["graph_launches"]
    assert model(IMAGE).boxes.tolist() == [[10, 20, 50, 61]]
    assert model.device == "cuda" and not trt.builds
    assert fake_cupy.counters["graph_launches"] == launch_count + 1


@pytest.fixture
def checked_subjects(monkeypatch):
    subjects = []
    check_pipeline = AccuracyChecker.check_pipeline

    def record_check(checker, subject, pipeline):
        subjects.append(subject)
        return check_pipeline(checker, subject, pipeline)

    monkeypatch.setattr(AccuracyChecker, "check_pipeline", record_check)
    return subjects


def test_build_checks_once_and_the_pass_is_cached(checked_subjects, built_bundle):
    maskrt.load(built_bundle, "cuda")
    assert len(checked_subjects) == 1


def test_an_unverified_check_is_not_cached(
    trt, red_box_bundle, checked_subjects, monkeypatch, caplog
):
    monkeypatch.setattr("maskrt.runtime.loading.read_check_images", lambda _: [IMAGE * 0])
    for _ in range(2):
        maskrt.load(red_box_bundle, "cuda")
    assert len(checked_subjects) == caplog.text.count(": unverified") == 2


def test_unwritable_cache_does_not_fail_a_load(trt, red_box_bundle, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # unlike a permission bit, this also blocks root
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path / "file/cache"))
    assert len(maskrt.load(red_box_bundle, "cuda")(IMAGE)) == 1


def make_metadata_editor(**changes):
    def edit_metadata(path):
        metadata = json.loads(path.with_suffix(".json").read_text())
        path.with_suffix(".json").write_text(
            json.dumps(metadata | {"key": metadata["key"] | changes})
        )

    return edit_metadata


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "it is damaged"),
        (lambda path: path.with_suffix(".json").unlink(), "is missing or damaged"),
        (make_metadata_editor(graph="0"), "from another graph"),
        (make_metadata_editor(gpu="Orin (SM 87)"), "built for Orin (SM 87), not Fake (SM 86)"),
        (make_metadata_editor(tensorrt="tensorrt 10.1"), "built with tensorrt 10.1"),
        (make_metadata_editor(system="Windows AMD64"), "built on Windows"),
    ],
)
def test_incompatible_engine_is_rebuilt_once_and_the_reason_is_logged(
    trt, built_bundle, caplog, corrupt, reason
):
    corrupt(built_bundle / "engines/detector.engine")
    assert [len(maskrt.load(built_bundle, "cuda")(IMAGE)) for _ in range(2)] == [1, 1]
    assert reason in caplog.text and trt.builds == ["detector"]


def test_changed_sizes_rebuild_only_the_graphs_that_use_them(trt, red_box_bundle):
    for max_instances in (5, 16, 101):  # the head's engine never has more than 16 rows
        maskrt.load(red_box_bundle, "cuda", max_instances=max_instances)
    assert trt.builds == ["detector", "head", "head"]


def test_engine_that_fails_to_deserialise_is_rebuilt(trt, red_box_bundle, monkeypatch, caplog):
    maskrt.load(red_box_bundle, "cuda")
    original_method = trt.Runtime.deserialize_cuda_engine
    null_results = [None]
    monkeypatch.setattr(
        trt.Runtime,
        "deserialize_cuda_engine",
        lambda *arguments: null_results.pop() if null_results else original_method(*arguments),
    )
    assert len(maskrt.load(red_box_bundle, "cuda")(IMAGE)) == 1
    assert "TensorRT rejected" in caplog.text and trt.builds == ["detector", "head", "detector"]


def test_concurrent_loads_build_once_and_reuse_the_timing_cache(
    trt, red_box_bundle, monkeypatch, tmp_path
):
    original_method = trt.Builder.build_serialized_network
    monkeypatch.setattr(
        trt.Builder,
        "build_serialized_network",
        lambda *arguments: time.sleep(0.2) or original_method(*arguments),
    )

    def load_engine(role):
        return EngineStore(
            Bundle.read(red_box_bundle), trt, "GPU", ShapeProfile((1, 1, 1), 5)
        ).load_plan(role)

    with ThreadPoolExecutor(4) as pool:  # each takes the file lock as a process would
        assert len(set(pool.map(load_engine, ["detector"] * 4))) == 1
    load_engine("head")
    (timing_cache,) = (tmp_path / "cache/engines").glob("timings-*")
    assert trt.builds == ["detector", "head"] and timing_cache.read_bytes() == b"++"


def test_engine_that_fails_the_accuracy_check_is_rejected(
    trt, red_box_bundle, run_cli, tmp_path, monkeypatch
):
    compute_outputs = FakeEngine.compute_outputs

    def lower_scores(engine, arrays):
        outputs = compute_outputs(engine, arrays)
        return {
            name: array * np.float32(0.2 if name == "scores" else 1)
            for name, array in outputs.items()
        }

    monkeypatch.setattr(FakeEngine, "compute_outputs", lower_scores)
    directory = shutil.copytree(red_box_bundle, tmp_path / "bundle")
    assert "failed" in run_cli("build", directory, status=1) and not list(
        directory.glob("engines/*.engine")
    )
    for _ in range(2):
        with pytest.raises(MaskrtError, match=r"recall 0\.000"):
            maskrt.load(directory, "cuda")


def test_fake_rejects_invalid_shapes_and_bindings(trt, built_bundle):
    engine = trt.Runtime(None).deserialize_cuda_engine(
        (built_bundle / "engines/detector.engine").read_bytes()
    )
    context = engine.create_execution_context()
    stream = fake_cupy.cuda.Stream()
    assert not context.set_input_shape("image", (5, 3, 96, 128))
    assert context.set_input_shape("image", (4, 3, 96, 128))
    assert not context.set_tensor_address("image", 4096 + 128)
    assert not context.execute_async_v3(stream.ptr)


def test_unavailable_gpu_is_an_error_unless_device_is_auto(
    cuda_on_host, red_box_bundle, monkeypatch
):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert maskrt.load(red_box_bundle).device == "cpu"
    with pytest.raises(MaskrtError, match=r"cuda cannot be had.*CPU build.*doctor"):
        maskrt.load(red_box_bundle, "cuda")
    install_cuda_provider(monkeypatch, starts=False)
    assert maskrt.load(red_box_bundle).device == "cpu"
    with pytest.raises(MaskrtError, match="would run on the CPU"):
        maskrt.load(red_box_bundle, "cuda")
    install_tensorrt(monkeypatch).__version__ = "8.6.2"
    with pytest.raises(MaskrtError, match=r"8\.6\.2 is too old"):
        maskrt.load(red_box_bundle, engine="tensorrt")
