import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskrt
from maskrt.core import tracing
from maskrt.core.tracing import STAGES, Tracer, trace
from maskrt.runtime.model import Model
from support.fake_gpu import provide_engine
from support.networks import make_colour_mdnn, make_red_box_image

IMAGE = make_red_box_image(90, 130, (5, 9, 60, 60))


@pytest.fixture
def advance_clock(monkeypatch):
    """Advances the tracer's clock by a number of milliseconds."""
    delays = []
    monkeypatch.setattr(tracing, "perf_counter", lambda: sum(delays) / 1000)
    return delays.append


def test_e_index_matches_known_durations(advance_clock):
    tracer = maskrt.Tracer()
    for _ in range(3):
        for stage, ms in zip(STAGES, (10, 60, 15, 5, 10), strict=True):
            with tracer(stage):
                advance_clock(ms)
            advance_clock(100)  # between spans
    assert tracer.totals_ms() == pytest.approx(
        {"pre": 30, "backbone": 180, "neck": 45, "head": 15, "post": 30}
    )
    assert (tracer.e_index, tracer.e_index_legacy) == pytest.approx((0.6, 60 / 90))


SPANS = st.recursive(
    st.integers(0, 50),
    lambda inner: st.tuples(st.sampled_from([*STAGES, "crf", "a/b"]), st.lists(inner, max_size=3)),
)


@given(st.lists(SPANS, max_size=5))
def test_time_counts_once_for_the_innermost_stage(advance_clock, spans):
    expected = dict.fromkeys((*STAGES, None), 0)

    def replay_span(span, stage):
        if isinstance(span, int):
            advance_clock(span)
            expected[stage] += span
        else:
            with trace(span[0]):
                for inner in span[1]:
                    replay_span(inner, span[0] if span[0] in STAGES else stage)

    with Tracer() as tracer:
        for span in spans:
            replay_span(span, None)
    del expected[None]
    assert tracer.stages_ms() == pytest.approx(expected, abs=1e-6)


def test_tracer_records_only_its_own_block_and_thread(advance_clock):
    def run_span(name):
        with trace(name):
            advance_clock(1)

    with Tracer() as outer:
        thread = threading.Thread(target=run_span, args=["elsewhere"])
        thread.start()
        thread.join()
        with Tracer() as inner:
            run_span("inner")
        with pytest.raises(KeyError), trace("failed"):
            raise KeyError
        run_span("outer")
    run_span("after")
    assert [*outer.totals_ms()] == ["failed", "outer"] and [*inner.totals_ms()] == ["inner"]


def test_loaded_models_report_their_stages(red_box_bundle):
    for model, spans in (
        (maskrt.load(red_box_bundle, "cpu"), "head head/masks post/nms post/decoding"),
        (
            Model(make_colour_mdnn(), "cpu"),
            "post/crf post/slic post/means post/affinity post/eigenvectors post/kmeans "
            "post/decoding",
        ),
    ):
        with Tracer() as tracer:
            model(IMAGE)
        totals = tracer.totals_ms()
        assert totals.keys() == {"pre", "network", "post", *spans.split()}
        assert totals["post"] > totals["post/decoding"] > 0
        with pytest.raises(maskrt.MaskrtError, match=r"maskrt\.bench"):
            _ = tracer.e_index


def test_gpu_spans_are_timed_on_the_device(gpu, red_box_bundle, monkeypatch):
    provide_engine("onnxruntime", gpu, monkeypatch)
    model = maskrt.load(red_box_bundle, "cuda")
    with Tracer() as tracer:
        model(IMAGE)
    totals = tracer.totals_ms()
    assert totals["pre"] > totals["pre/upload"] > 0 < totals["post/download"] < totals["post"]

    monkeypatch.setattr(tracing, "perf_counter", lambda: 0)
    with Tracer() as tracer, tracer("outer"):
        model(IMAGE)
    totals = tracer.totals_ms()
    assert min(totals[f"outer/{name}"] for name in ("pre", "network", "head", "post/nms")) > 0

    with (cuda_tracer := Tracer("cuda"))("backbone"):
        gpu.xp.ones(1000).sum()
    assert cuda_tracer.e_index == 1
