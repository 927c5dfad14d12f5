"""One server's Prometheus metrics."""

from collections.abc import Iterator
from copy import copy

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """`labels` are added to every sample, to distinguish replicas behind one address."""

    def __init__(self, **labels: str) -> None:
        self._labels = labels
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_seconds = Histogram(
            "maskrt_request_seconds",
            "Time from a request's headers to the start of its response.",
            ["route", "status"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "maskrt_stage_seconds",
            "An image's time in a stage. A batch's time is divided among its images.",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "maskrt_batch_size",
            "Images per model call.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self.queued_images = Gauge(
            "maskrt_queued_images", "Images waiting or running.", registry=registry
        )
        self.queued_bytes = Gauge(
            "maskrt_queued_bytes", "Bytes of buffered request bodies.", registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        for metric in map(copy, self._registry.collect()):
            metric.samples = [
                sample._replace(labels=sample.labels | self._labels) for sample in metric.samples
            ]
            yield metric

    def format_text(self) -> bytes:
        return generate_latest(self)
