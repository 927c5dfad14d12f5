"""A job's images. Tasks run on threads or on Ray; only the job's own thread writes."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_bytes
from maskrt.core.progress import show_progress
from maskrt.core.threads import WeightedSemaphore, defer_signals, iterate_batches
from maskrt.instances import MaskFormat
from maskrt.jobs.identity import hash_content, make_fingerprint
from maskrt.jobs.job import Job
from maskrt.media.file_discovery import Listing
from maskrt.media.images import MAX_PIXELS, check_size, open_image, read_reduced_image
from maskrt.media.outputs.images import IMAGE_SUFFIXES, encode_outputs
from maskrt.media.outputs.results import Line, make_result_line
from maskrt.runtime.concurrency import map_in_parallel
from maskrt.runtime.model import Model

# Of all images in memory at once, so that a job needs no more than its largest valid input does.
MAX_PIXELS_IN_FLIGHT = MAX_PIXELS
# A file up to this size is read whole with its header. A larger one waits for the limit above.
_MAX_PREFETCH_BYTES = 8 << 20


class Task(NamedTuple):
    """One image. It gains `pixel_count` and `data`, then `line` and `files`, or `error`."""

    source: str
    recipe_hash: str
    output_names: dict[str, str]  # by kind
    mask_format: MaskFormat
    pixel_count: int = 0
    data: bytes = b""
    line: Line | None = None
    files: dict[str, bytes] = {}  # noqa: RUF012
    error: str = ""


Executor = Callable[[Iterable[Task]], Generator[Task, None, None]]


def segment_images(job: Job, inputs: Listing, execute_tasks: Executor) -> None:
    with show_progress(range(inputs.count_files()), "Segmenting", "images") as progress_bar:

        def generate_tasks() -> Iterator[Task]:
            for path, name in inputs.list_files():
                if (kinds := job.select_kinds(path, job.image_recipe_hash)) is None:
                    progress_bar.update()
                    continue
                suffixes = [IMAGE_SUFFIXES[kind] for kind in kinds]
                stem = job.store.reserve_stem(str(path), name.with_name(name.stem), suffixes)
                output_names = {kind: stem + IMAGE_SUFFIXES[kind] for kind in kinds}
                yield Task(str(path), job.image_recipe_hash, output_names, job.mask_format)

        with closing(execute_tasks(generate_tasks())) as finished_tasks:
            for task in finished_tasks:
                _save_task(job, task)
                progress_bar.update()


def _save_task(job: Job, task: Task) -> None:
    if task.line is None:
        job.report_failure(task.source, task.error)
        return
    with defer_signals():
        job.write_result(job.store.open_writer(task.source), task.line, task.files)
        job.image_count += 1


def execute_locally(model: Model, tasks: Iterable[Task]) -> Generator[Task, None, None]:
    pixel_semaphore = WeightedSemaphore(MAX_PIXELS_IN_FLIGHT)

    def process_batch(batch: list[Task]) -> list[Task]:
        finished_tasks = []
        for group in group_by_pixels(batch):
            with pixel_semaphore.acquire(sum(task.pixel_count for task in group)):
                finished_tasks += run_tasks(model, [*map(read_task, group)])
        return finished_tasks

    for batch in map_in_parallel(
        model, process_batch, iterate_batches(tasks, model.settings.batch_size)
    ):
        yield from batch


def group_by_pixels(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    """Read each task's header, and yield groups of at most MAX_PIXELS_IN_FLIGHT pixels."""
    group: list[Task] = []
    pixel_count = 0
    for task in map(_read_header, tasks):
        if group and pixel_count + task.pixel_count > MAX_PIXELS_IN_FLIGHT:
            yield group
            group = []
            pixel_count = 0
        group.append(task)
        pixel_count += task.pixel_count
    yield group


def _read_header(task: Task) -> Task:
    try:
        # A FIFO, which can be read only once, has size 0.
        is_small = Path(task.source).stat().st_size <= _MAX_PREFETCH_BYTES
        data = read_bytes(task.source) if is_small else None
        with open_image(task.source if data is None else data) as header:
            check_size(header.height, header.width)
            return task._replace(pixel_count=header.height * header.width, data=data or b"")
    except MaskrtError as error:
        return _mark_unreadable(task, error)
    except MemoryError:
        return _mark_out_of_memory(task)
    except OSError as error:
        return task._replace(error=f"cannot read {task.source}: {error.strerror}")


def read_task(task: Task) -> Task:
    try:
        return task if task.error or task.data else task._replace(data=read_bytes(task.source))
    except MaskrtError as error:
        return task._replace(error=str(error))
    except MemoryError:
        return _mark_out_of_memory(task)


def run_tasks(model: Model, tasks: Sequence[Task]) -> list[Task]:
    """Segment tasks that have been read. One that fails does not affect the others."""
    try:
        return _run_batch(model, tasks)
    except MemoryError:
        pass  # retried outside the handler, whose traceback keeps the batch's images alive
    except MaskrtError as error:
        if not isinstance(error.__cause__, MemoryError):  # as the image readers raise it
            raise
    if len(tasks) == 1:
        return [_mark_out_of_memory(tasks[0])]
    return [run_tasks(model, [task])[0] for task in tasks]


def _run_batch(model: Model, tasks: Sequence[Task]) -> list[Task]:
    finished_tasks = [task._replace(data=b"") for task in tasks]
    images = {}
    for index, task in enumerate(tasks):
        try:
            if not task.error:
                images[index] = read_reduced_image(task.data, model.manifest.preprocessing)
        except MaskrtError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            finished_tasks[index] = _mark_unreadable(task, error)
    for (index, image), instances in zip(images.items(), model([*images.values()]), strict=True):
        task = tasks[index]
        fingerprint = make_fingerprint(task.recipe_hash, hash_content(task.data))
        finished_tasks[index] = finished_tasks[index]._replace(
            line=make_result_line(
                task.source,
                instances,
                {**task.output_names, "fingerprint": fingerprint},
                task.mask_format,
            ),
            files=encode_outputs(image, instances, task.output_names, task.data),
        )
    return finished_tasks


def _mark_unreadable(task: Task, error: MaskrtError) -> Task:
    """Name the file, since the reader may have had only its bytes."""
    reason = str(error).removeprefix(f"cannot read {task.source}: ")
    reason = reason.removeprefix("cannot read the image's bytes: ")
    return task._replace(data=b"", error=f"cannot read {task.source}: {reason}")


def _mark_out_of_memory(task: Task) -> Task:
    message = f"cannot segment {task.source}: out of memory at {task.pixel_count:,} pixels"
    return task._replace(data=b"", error=message)
