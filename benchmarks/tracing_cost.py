"""Measures the overhead of a model's spans with tracing disabled and enabled.

It is far below the noise of a model call, so it is computed as one span's time × the span count.
"""

import argparse
import timeit
from unittest import mock

from timing import describe_machine, time_interleaved

import maskrt
from maskrt.core.tracing import Tracer, trace
from maskrt.media.images import read_image, sample_photos


def run_empty_span() -> None:
    with trace("pre"):
        pass


def measure_span_ms() -> float:
    return timeit.timeit(run_empty_span, number=100_000) / 100


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    image = read_image(sample_photos()[0])
    disabled_ms = measure_span_ms()
    with Tracer():
        enabled_ms = measure_span_ms()
    print(
        describe_machine(),
        f"; a span takes {1e3 * disabled_ms:.2f} µs off, {1e3 * enabled_ms:.2f} on",
        sep="",
    )
    for name in parser.parse_args().models:
        model = maskrt.load(name, "cpu")
        with mock.patch.object(Tracer, "__call__") as spans, Tracer():
            model(image)
        ms = time_interleaved({name: lambda model=model: model(image)}, 1, 5)[name]
        spans_per_ms = spans.call_count / ms
        print(
            f"{name}: {spans.call_count} spans, {spans_per_ms * disabled_ms:.4%} off, "
            f"{spans_per_ms * enabled_ms:.3%} on"
        )
