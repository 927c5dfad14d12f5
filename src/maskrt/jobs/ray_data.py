"""A job's images on a Ray cluster, through Ray Data.

The driver reads the files and writes the results, and the model is sent through Ray's object store,
so the cluster needs no shared disk. Workers write nothing, so a task that Ray retries after a
worker crash has no side effects.
"""

from __future__ import annotations

import logging
import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.ray_cluster import connect_to_cluster
from maskrt.core.threads import iterate_batches
from maskrt.jobs.images import Task, group_by_pixels, read_task, run_tasks
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.loading import load_model
from maskrt.runtime.settings import Settings

with require_extra("ray"):
    import ray
    import ray.data

log = logging.getLogger(__name__)

DATASET_SIZE = 100_000  # images in one dataset, whose list is in memory
BLOCK_SIZE = 16  # images in one call to a worker, at most

Row = dict[str, bytes]


def execute_on_ray(
    bundle: Bundle, device: str, settings: Settings, address: str | None, tasks: Iterable[Task]
) -> Generator[Task, None, None]:
    """Yield the finished tasks in order. With no tasks, no cluster is started."""
    chunks = iterate_batches(tasks, DATASET_SIZE)
    if not (first_chunk := next(chunks, None)):
        return
    connect_to_cluster(address)
    try:
        _configure_ray_data()
        for chunk in chain([first_chunk], chunks):
            for row in _build_dataset(bundle, device, settings, chunk).iter_rows():
                yield from pickle.loads(row["tasks"])
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise MaskrtError(f"the job failed on Ray: {cause}; run it again to resume") from error
    finally:
        ray.shutdown()


def _configure_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _build_dataset(bundle: Bundle, device: str, settings: Settings, tasks: list[Task]) -> Any:
    resources = ray.cluster_resources()
    gpu_count = 0 if device == "cpu" else int(resources.get("GPU", 0))
    core_count = max(int(resources.get("CPU", 0)), 1)
    threads = settings.threads or 1  # single-threaded workers have no synchronization overhead
    if device == "cuda" and not gpu_count:
        raise MaskrtError("the Ray cluster has no GPU; add one, or leave out --device cuda")
    if (
        not gpu_count
        and threads > (max_cores := max(n["Resources"].get("CPU", 0) for n in ray.nodes())) > 0
    ):
        raise MaskrtError(f"--threads is for each worker, and no node has over {max_cores:g} cores")
    worker_count = min(gpu_count or max(core_count // threads, 1), len(tasks))
    block_size = min(max(BLOCK_SIZE, settings.batch_size), math.ceil(len(tasks) / worker_count))
    rows = [{"tasks": pickle.dumps(chunk)} for chunk in iterate_batches(tasks, block_size)]
    log.info("Running on Ray with %d %s workers", worker_count, "GPU" if gpu_count else "CPU")
    return (
        ray.data.from_items(rows, override_num_blocks=len(rows))
        .flat_map(
            _read_block,
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=math.ceil(worker_count / 8)),
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        .map(
            _Worker,
            fn_constructor_args=(
                ray.put(replace(bundle, directory=None)),
                device if gpu_count else "cpu",
                replace(settings, threads=threads),
            ),
            compute=ray.data.ActorPoolStrategy(size=worker_count),
            num_cpus=0 if gpu_count else threads,
            num_gpus=1 if gpu_count else 0,
        )
    )


def _read_block(row: Row) -> Iterator[Row]:
    for group in group_by_pixels(pickle.loads(row["tasks"])):
        yield {"tasks": pickle.dumps([*map(read_task, group)])}


class _Worker:
    def __init__(self, bundle: Any, device: str, settings: Settings) -> None:
        self._model = load_model(ray.get(bundle), device, settings)

    def __call__(self, row: Row) -> Row:
        return {"tasks": pickle.dumps([*self._run_block(pickle.loads(row["tasks"]))])}

    def _run_block(self, tasks: list[Task]) -> Iterator[Task]:
        for batch in iterate_batches(tasks, self._model.settings.batch_size):
            yield from run_tasks(self._model, batch)
