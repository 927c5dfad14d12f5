"""Both pipelines on a GPU against the CPU: with real libraries, or else with fakes."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from maskrt import MaskrtError, Tracer
from maskrt.runtime.accuracy_check import compare_results
from maskrt.runtime.backends.staging import StagingSlot
from maskrt.runtime.engines.fixed import FixedEngine
from maskrt.runtime.model import Model
from maskrt.runtime.settings import ENGINES, Settings
from support import fake_cupy
from support.fake_gpu import provide_engine
from support.networks import (
    make_colour_mdnn,
    make_grid_detector,
    make_grid_image,
    make_voting_image,
    make_voting_mdnn,
)

OBJECT_COUNTS = 0, 1, 16, 17, 100
# The frame size changes with every image.
GRID_IMAGES = [
    make_grid_image(count, 120 + 40 * index, 280 - 40 * index, seed=index)
    for index, count in enumerate(OBJECT_COUNTS)
]
VOTING_IMAGES = [make_voting_image(count, 96 + 48 * count, 144) for count in (3, 0, 2)]
GRID_DETECTOR = make_grid_detector()


@pytest.fixture(params=ENGINES)
def engine(request, gpu, monkeypatch):
    return provide_engine(request.param, gpu, monkeypatch)


@pytest.fixture
def load(gpu, monkeypatch):
    """Loads a bundle on the GPU, for tests that do not depend on the engine's library."""
    engine = provide_engine("onnxruntime", gpu, monkeypatch)
    return lambda bundle, **options: Model(bundle, "cuda", Settings(engine=engine, **options))


@pytest.fixture
def count_calls(gpu):
    if gpu.xp is not fake_cupy:
        pytest.skip("only the fakes count CUDA calls")

    def count_calls(function, *arguments):
        before = fake_cupy.counters.copy()
        function(*arguments)
        return dict(fake_cupy.counters - before)

    return count_calls


def assert_equal_results(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual.size, actual.labels) == (expected.size, expected.labels)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        # A pixel at which the shape is within rounding of zero may fall on either side.
        differences = np.count_nonzero(actual.masks.dense() != expected.masks.dense(), axis=(1, 2))
        assert (differences <= 1 + expected.masks.areas() // 1000).all()
        if expected.small_saliency is not None:
            np.testing.assert_allclose(actual.small_saliency, expected.small_saliency, atol=0.02)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_usd_equals_the_cpu_for_any_object_count_frame_size_and_batch(engine, batch_size):
    model = Model(GRID_DETECTOR, "cuda", Settings(batch_size=batch_size, engine=engine))
    assert model.engine.startswith(engine) and model.pipeline.runner.is_captured
    actual = model(GRID_IMAGES)
    assert tuple(map(len, actual)) == OBJECT_COUNTS
    assert_equal_results(actual, Model(GRID_DETECTOR, "cpu")(GRID_IMAGES))


def test_boxes_in_the_letterbox_padding_are_dropped(load):
    bundle = make_grid_detector(letterbox=True)
    image = make_grid_image(100, 80, 200)  # the padding's grey scores above the threshold too
    actual = load(bundle)([image])
    assert len(actual[0]) == 40
    assert_equal_results(actual, Model(bundle, "cpu")([image]))


def test_thresholds_change_without_a_new_capture(load):
    model = load(GRID_DETECTOR, max_instances=40)
    reference = Model(GRID_DETECTOR, "cpu", model.settings)
    for conf, count in ((0.9, 20), (0.1, 40), (1, 0)):
        actual = model(GRID_IMAGES[-1:], conf=conf)
        assert len(actual[0]) == count
        assert_equal_results(actual, reference(GRID_IMAGES[-1:], conf=conf))


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [3, 0, 2]),
        ({"batch_size": 2, "max_instances": 2}, [2, 0, 2]),
        ({"batch_size": 2, "count": 2}, [2, 0, 2]),
    ],
)
def test_mdnn_equals_the_cpu(load, options, counts):
    bundle = make_voting_mdnn()
    model = load(bundle, **options)
    actual = model(VOTING_IMAGES)
    assert list(map(len, actual)) == counts and model.pipeline.runner.is_captured
    assert_equal_results(actual, Model(bundle, "cpu", model.settings)(VOTING_IMAGES))


def test_spectral_clustering_finds_the_cpus_region_and_count(engine):
    bundle = make_colour_mdnn(48)
    model = Model(bundle, "cuda", Settings(engine=engine))
    images = VOTING_IMAGES[1:]
    check = compare_results("", Model(bundle, "cpu")(images), model(images))
    assert model.pipeline.runner.is_captured and (check.status, check.instances) == ("passed", 2)
    assert check.figures["mask_iou"] > 0.99 and check.figures["score_error"] < 0.005


@pytest.mark.parametrize(
    ("make_bundle", "images"),
    [(make_grid_detector, GRID_IMAGES), (make_voting_mdnn, VOTING_IMAGES)],
)
def test_masks_larger_than_the_result_buffer_are_whole(load, monkeypatch, make_bundle, images):
    monkeypatch.setattr("maskrt.kernels.cuda.batch.INITIAL_WORD_COUNT", 8)
    bundle = make_bundle()
    assert_equal_results(load(bundle)(images), Model(bundle, "cpu")(images))


def test_eight_calling_threads_change_nothing(engine):
    model = Model(GRID_DETECTOR, "cuda", Settings(engine=engine))
    expected = [instances.records() for instances in model(GRID_IMAGES)]
    with ThreadPoolExecutor(8) as pool:
        actual = [instances.records() for instances in pool.map(model, GRID_IMAGES * 3)]
    assert actual == expected * 3


def test_a_warm_usd_frame_is_one_graph_launch_and_one_synchronisation(engine, count_calls):
    model = Model(GRID_DETECTOR, "cuda", Settings(engine=engine))
    model(make_grid_image(1, 300, 300))
    one_block = {"graph_launches": 1, "synchronizations": 1}
    one_block |= {"runs of grid": 1, "runs of grid head": 1}
    for image in GRID_IMAGES[:3]:
        assert count_calls(model, image) == one_block
    with Tracer():
        assert count_calls(model, GRID_IMAGES[2]) == one_block
    for image, block_count in ((GRID_IMAGES[3], 2), (GRID_IMAGES[4], 7)):
        extra = {"graph_launches": block_count, "runs of grid head": block_count}
        assert count_calls(model, image) == one_block | extra | {"synchronizations": 2}


@pytest.mark.parametrize(("count", "step_count"), [(None, 1), (2, 2), (3, 2)])
def test_a_warm_mdnn_frame_synchronises_at_most_twice(load, count_calls, count, step_count):
    model = load(make_voting_mdnn(), count=count, conf=0)
    image = VOTING_IMAGES[2]
    assert len(model(image)) == (count or 2)  # a third needs the spectral fallback
    expected = dict.fromkeys(("graph_launches", "synchronizations"), step_count)
    assert count_calls(model, image) == expected | {"runs of dsn": 1, "runs of votes": 1}


def test_the_head_reads_the_detectors_output_buffer(load):
    pipeline = load(GRID_DETECTOR).pipeline
    assert pipeline.head.inputs["greens"] is pipeline.detector.outputs["greens"]
    assert pipeline.head.inputs["kept_boxes"].shape == (1, 16, 4)


def test_a_failed_capture_is_logged_once_and_changes_no_result(load, gpu, monkeypatch, caplog):
    call_engine = FixedEngine.__call__

    def call_and_synchronize(engine, arrays):
        gpu.xp.cuda.get_current_stream().synchronize()
        return call_engine(engine, arrays)

    monkeypatch.setattr(FixedEngine, "__call__", call_and_synchronize)
    model = load(GRID_DETECTOR)
    with Tracer() as tracer:
        assert_equal_results(model(GRID_IMAGES), Model(GRID_DETECTOR, "cpu")(GRID_IMAGES))
    assert caplog.text.count("capture failed") == 1 and not model.pipeline.runner.is_captured
    assert tracer.totals_ms()["post/nms"] > 0


def test_an_upload_does_not_wait_for_the_running_frame(load, monkeypatch):
    model = load(GRID_DETECTOR)
    staged = threading.Semaphore(0)
    stage_frames = StagingSlot.stage_frames
    run_step = model.pipeline.runner.run_step

    def stage_and_signal(slot, images):
        result = stage_frames(slot, images)
        staged.release()
        return result

    def run_once_both_are_staged(*arguments):
        monkeypatch.setattr(model.pipeline.runner, "run_step", run_step)
        assert staged.acquire(timeout=20) and staged.acquire(timeout=20)
        run_step(*arguments)

    monkeypatch.setattr(StagingSlot, "stage_frames", stage_and_signal)
    monkeypatch.setattr(model.pipeline.runner, "run_step", run_once_both_are_staged)
    with ThreadPoolExecutor(2) as pool:
        assert list(map(len, pool.map(model, GRID_IMAGES[1:3]))) == [1, 16]


def test_every_layout_of_an_image_gives_the_same_result(load, gpu):
    model = load(GRID_DETECTOR, batch_size=4)
    image = GRID_IMAGES[2]
    array = gpu.upload(image)
    layouts = [
        image[..., ::-1].copy()[..., ::-1],
        np.asfortranarray(image),
        array,
        gpu.upload(image[..., ::-1])[..., ::-1],
        gpu.upload(image.transpose(2, 0, 1)).transpose(1, 2, 0),
        SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__),  # as PyCUDA's
        array / 255,
    ]
    expected = model(image).records()
    assert [instances.records() for instances in model(layouts)] == [expected] * len(layouts)
    assert Model(GRID_DETECTOR, "cpu")(array).labels == model(array).labels


def test_an_image_on_the_gpu_is_not_copied(load, gpu, count_calls):
    model = load(GRID_DETECTOR)
    array = gpu.upload(GRID_IMAGES[1][..., ::-1])[..., ::-1]
    calls = count_calls(model, array)
    assert not any("allocations" in name or "copies" in name for name in calls), calls


def delay_current_stream(xp):
    if xp is not fake_cupy:  # the fake rejects an unordered read at once
        values = xp.ones(1 << 26, np.float32)
        for _ in range(20):
            xp.sin(values, out=values)


class FakeTensor:
    """Like PyTorch's, it names its stream through DLPack but not through the array interface."""

    def __init__(self, array, stream):
        self.__cuda_array_interface__ = array.__cuda_array_interface__
        self._array = array
        self._stream = stream

    def __dlpack__(self, stream):
        fake_cupy.streams.find_stream(stream).wait_event(self._stream.record())
        return self._array


def test_a_cupy_array_is_read_after_its_streams_work(load, gpu):
    model = load(GRID_DETECTOR)
    source = gpu.upload_shared(GRID_IMAGES[2])
    for stream in (gpu.xp.cuda.Stream(non_blocking=True), gpu.xp.cuda.Stream.null):
        with stream:
            target = gpu.xp.zeros(source.shape, np.uint8)
            delay_current_stream(gpu.xp)
            target[...] = source
            assert len(model(target)) == 16


def test_a_pytorch_tensor_is_read_after_its_streams_work(load, gpu):
    model = load(GRID_DETECTOR)
    if gpu.xp is fake_cupy:
        with fake_cupy.cuda.Stream(non_blocking=True) as stream:
            tensor = FakeTensor(gpu.upload(GRID_IMAGES[2]), stream)
        assert len(model(tensor)) == 16
        return
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(GRID_IMAGES[2]).cuda()
    matrix = torch.ones(8192, 8192, device="cuda")
    for stream in (torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()):
        target = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            matrix @ matrix
            assert len(model(target.copy_(source))) == 16


def test_a_failed_batch_leaves_the_model_usable(load, monkeypatch):
    model = load(GRID_DETECTOR)
    with monkeypatch.context() as patch:
        patch.setattr("maskrt.runtime.pipelines.usd.copy_results", lambda *_: 1 / 0)
        for _ in range(5):  # more than there are staging slots
            with pytest.raises(ZeroDivisionError):
                model(GRID_IMAGES[1])
    assert len(model(GRID_IMAGES[1])) == 1


def test_the_worker_thread_ends_with_its_model(load):
    earlier_threads = set(threading.enumerate())
    model = load(GRID_DETECTOR)
    model(GRID_IMAGES[1])
    (worker,) = set(threading.enumerate()) - earlier_threads
    del model
    gc.collect()
    worker.join(20)
    assert not worker.is_alive()


def test_a_forked_child_gets_an_error_and_does_not_hang(load, monkeypatch):
    model = load(GRID_DETECTOR)
    child_id = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child_id)
    with pytest.raises(MaskrtError, match="after fork"):
        model(GRID_IMAGES[1])
