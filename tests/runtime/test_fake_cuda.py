"""Each of the vendors' rules that the fakes enforce, with a violation that they reject."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from maskrt.kernels.cuda.batch import allocate_pinned, get_pinned_address
from maskrt.kernels.cuda.launch import launch_kernel
from maskrt.runtime.model import Model
from maskrt.runtime.settings import ENGINES, Settings
from support import fake_cupy
from support.fake_cupy import CudaError
from support.fake_gpu import provide_engine
from support.networks import make_grid_detector


@pytest.fixture
def stream(cuda_on_host):
    with fake_cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream


def copy_words(source, word_count, target):
    launch_kernel("batch", "copy_words", (1,), source, word_count, target)


def test_results_are_visible_on_the_host_only_after_a_synchronisation(stream):
    pinned = allocate_pinned(4, np.uint32)
    pinned[:] = 0
    copy_words(fake_cupy.ones(4, np.uint32), 4, get_pinned_address(pinned))
    fake_cupy.cuda.Stream(non_blocking=True).synchronize()
    assert pinned.tolist() == [0] * 4
    stream.synchronize()
    assert pinned.tolist() == [1] * 4


def test_a_pinned_source_must_not_change_before_a_synchronisation(stream):
    pinned = allocate_pinned(4, np.uint32)
    fake_cupy.empty(4, np.uint32).set(pinned, stream)
    pinned[:] = 7
    with pytest.raises(CudaError, match="before the device had read it"):
        stream.synchronize()


def test_access_across_streams_needs_an_event(stream):
    values = fake_cupy.ones(4)
    with fake_cupy.cuda.Stream(non_blocking=True) as other_stream:
        with pytest.raises(CudaError, match="another stream's write"):
            values + 1
        other_stream.wait_event(stream.record())
        sums = values + 1
    with pytest.raises(CudaError, match="another stream's read"):
        values.fill(0)
    other_stream.synchronize()
    assert sums.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("violate", "message"),
    [
        (lambda values: fake_cupy.empty(4), "allocation"),
        (lambda values: values + 1, "allocation"),
        (lambda values: allocate_pinned(4, np.uint8), "allocation"),
        (lambda values: fake_cupy.cuda.get_current_stream().synchronize(), "synchronisation"),
        (lambda values: values.set(np.ones(4)), "from pageable memory"),
        (lambda values: float(values[0]), "to pageable memory"),
    ],
)
def test_allocation_synchronisation_and_pageable_copies_fail_in_a_capture(stream, violate, message):
    values = fake_cupy.zeros(4)
    stream.begin_capture()
    with pytest.raises(CudaError, match=message):
        violate(values)
    with pytest.raises(CudaError, match="invalidated"):
        stream.end_capture()


def test_a_replay_uses_the_captured_arguments_and_current_memory(stream):
    source = fake_cupy.ones(4, np.uint32)
    target = fake_cupy.zeros(4, np.uint32)
    arguments = [source, 2, target]
    stream.begin_capture()
    copy_words(*arguments)
    graph = stream.end_capture()
    assert target.tolist() == [0] * 4  # a capture runs nothing
    arguments[:2] = fake_cupy.full(4, 9, np.uint32), 4
    source.fill(5)
    graph.launch(stream)
    assert target.tolist() == [5, 5, 0, 0]
    del source
    with pytest.raises(CudaError, match="freed"):
        graph.launch(stream)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_captured_engine_belongs_to_one_thread(cuda_on_host, monkeypatch, engine):
    provide_engine(engine, cuda_on_host, monkeypatch)
    pipeline = Model(make_grid_detector(), "cuda", Settings(engine=engine)).pipeline
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(pipeline.detector.enqueue).exception()
    assert "belongs to the thread" in str(error)
    with pytest.raises(CudaError, match="belongs to the thread"):
        pipeline.runner.run_step(pipeline._enqueue_frame, None)
