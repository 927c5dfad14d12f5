"""Chooses the number of concurrent calls to one model, and the threads for each."""

from collections.abc import Callable, Iterable, Iterator

from maskrt.core.threads import R, T, get_cpu_count, map_in_order
from maskrt.runtime.model import Model

MAX_CONCURRENT_RUNS = 8  # each run allocates its own activations
BULK_RUN_COUNT = 4


def get_bulk_thread_count() -> int:
    """Concurrent runs on a few cores each maximize throughput; one on all minimizes latency."""
    return max(get_cpu_count() // BULK_RUN_COUNT, 1)


def configure_for_throughput(model: Model) -> Model:
    """Return `model` with the thread count for throughput, unless `settings.threads` is set."""
    return model if model.settings.threads else model.with_threads(get_bulk_thread_count())


def map_in_parallel(model: Model, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield results in order. The threads also decode and encode, so there is one extra."""
    return map_in_order(function, items, max(count_concurrent_runs(model) + 1, 3))


def count_concurrent_runs(model: Model) -> int:
    """Return the number of runs that fill the cores. More would spin-wait for each other."""
    if model.device != "cpu":
        return 2  # so that the GPU never waits for its next batch
    return min(
        max(get_cpu_count() // (model.settings.threads or get_cpu_count()), 1), MAX_CONCURRENT_RUNS
    )
