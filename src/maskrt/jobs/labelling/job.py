"""Labels a dataset image by image. Finished records are kept on disk, not in memory."""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from maskrt.core.errors import MaskrtError
from maskrt.core.progress import show_progress
from maskrt.core.scratch import open_scratch_database
from maskrt.core.threads import iterate_batches, map_in_order
from maskrt.instances import MaskFormat
from maskrt.jobs.labelling.annotations import (
    Outcome,
    Plan,
    encode_empty_box,
    encode_mask,
    fill_box,
    plan_annotation,
    update_record,
)
from maskrt.jobs.labelling.contact_sheet import CELL_COUNT, Cell
from maskrt.jobs.labelling.labellers import (
    Labeller,
    get_cache_path,
    read_cached_masks,
    write_cached_masks,
)
from maskrt.media.datasets.coco import Id, ImageInfo
from maskrt.media.datasets.document import Document
from maskrt.runtime.box_masks import BoxPrompts, ScoredMasks

log = logging.getLogger(__name__)


class _Records(msgspec.Struct):
    annotations: list[Raw]


class _Identified(msgspec.Struct):
    id: Any = None


@dataclass
class _ImageTask:
    image_info: ImageInfo
    plans: dict[int, Plan]  # by the annotation's index in the document
    scored_masks: ScoredMasks | None = None  # for the plans whose outcome is LABELLED
    is_cached: bool = False
    error: str | None = None
    records: list[tuple[int, bytes]] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)


class LabellingJob:
    """`run` gives each of the document's annotations a final record."""

    def __init__(
        self,
        document: Document,
        labeller: Labeller,
        mask_format: MaskFormat = "polygon",
        replace_masks: bool = False,
    ) -> None:
        self.document = document
        self.labeller = labeller
        self.outcome_counts = Counter[Outcome]()
        self.cached_image_count = 0
        self.failed_image_ids: set[Id] = set()
        self.predicted_iou_sum = 0.0
        self.least_certain: list[Cell] = []
        self._dataset = document.to_dataset()
        self._annotations = document.file.annotations
        _reject_normalized_boxes(document)
        self._mask_format = mask_format
        self._replace_masks = replace_masks
        self._records = msgspec.json.decode(document.text, type=_Records).annotations
        ids = (msgspec.json.decode(record, type=_Identified).id for record in self._records)
        self._first_new_id = 1 + max((int(i) for i in ids if isinstance(i, int | float)), default=0)
        self._indices_by_image: dict[Id, list[int]] = defaultdict(list)
        for index, annotation in enumerate(self._annotations):
            self._indices_by_image[annotation.image_id].append(index)
        self._database = open_scratch_database(
            "create table records (position integer primary key, text)"
        )

    def close(self) -> None:
        self._database.close()

    def run(self) -> None:
        image_infos = self.document.file.images
        batches = iterate_batches(image_infos, self.labeller.batch_size)
        if self.labeller.worker_count == 1:  # on this thread, so that Ctrl-C interrupts the model
            results: Iterator[list[_ImageTask]] = map(self._label_batch, batches)
        else:
            results = map_in_order(self._label_batch, batches, self.labeller.worker_count)
        tasks = chain.from_iterable(results)
        for task in show_progress(tasks, "Labelling", "images", len(image_infos)):
            if task.error:
                log.warning("Failed: %s", task.error)
                self.failed_image_ids.add(task.image_info.id)
            self._database.executemany("insert into records values (?, ?)", task.records)
            self.outcome_counts.update(plan.outcome for plan in task.plans.values())
            self.cached_image_count += task.is_cached
            self.predicted_iou_sum += sum(cell.predicted_iou for cell in task.cells)
            self.least_certain = heapq.nsmallest(
                CELL_COUNT, self.least_certain + task.cells, key=lambda cell: cell.predicted_iou
            )

    def list_records(self, image_id: Id | None = None) -> Iterator[bytes]:
        """Yield the final JSON records in the document's order; with `image_id`, one image's."""
        indices = (
            range(len(self._records)) if image_id is None else self._indices_by_image[image_id]
        )
        for index in indices:
            query = "select text from records where position = ?"
            yield self._database.execute(query, (index,)).fetchone()[0]

    def _label_batch(self, image_infos: Sequence[ImageInfo]) -> list[_ImageTask]:
        tasks = [self._plan_image(image_info) for image_info in image_infos]
        pending = []
        for task in tasks:
            try:
                if request := self._prepare_prompts(task):
                    pending.append((task, *request))
            except MaskrtError as error:
                task.error = str(error)
        if pending:
            predictions = self.labeller([prompts for _, prompts, _ in pending])
            for (task, _, cache_path), scored_masks in zip(pending, predictions, strict=True):
                write_cached_masks(cache_path, scored_masks)
                task.scored_masks = scored_masks
        for task in tasks:
            self._encode_records(task)
        return tasks

    def _plan_image(self, image_info: ImageInfo) -> _ImageTask:
        plans = {
            index: plan_annotation(
                self._annotations[index], self._records[index], image_info, self._replace_masks
            )
            for index in self._indices_by_image.get(image_info.id, ())
        }
        return _ImageTask(image_info, plans)

    def _prepare_prompts(self, task: _ImageTask) -> tuple[BoxPrompts, Path] | None:
        """Return the prompts and their cache path, or None if the labeller need not run."""
        dataset = self._dataset
        image_path = dataset.get_image_path(task.image_info)
        dataset.check_image(task.image_info)
        indices = [i for i, plan in task.plans.items() if plan.outcome is Outcome.LABELLED]
        if not indices:
            return None
        boxes = np.array([task.plans[index].box for index in indices], np.float32)
        class_ids = [dataset.class_ids[self._annotations[index].category_id] for index in indices]
        class_names = [self.document.file.categories[class_id].name for class_id in class_ids]
        cache_path = get_cache_path(self.labeller, image_path, boxes, class_names)
        task.scored_masks = read_cached_masks(cache_path)
        task.is_cached = task.scored_masks is not None
        if task.is_cached:
            return None
        return BoxPrompts(dataset.read(task.image_info), boxes, np.array(class_ids)), cache_path

    def _encode_records(self, task: _ImageTask) -> None:
        row = 0
        for index, (outcome, box) in task.plans.items():
            annotation = self._annotations[index]
            new_fields: dict[str, Any] = {}
            if box and task.error:
                outcome = Outcome.FAILED
            elif box and outcome is Outcome.EMPTY_BOX:
                new_fields = encode_empty_box(box) | {"mask_source": "box"}
            elif box and outcome is Outcome.CROWD:  # COCO stores crowd regions as RLE
                mask = fill_box(box, task.image_info)
                new_fields = encode_mask(mask, "rle") | {"mask_source": "box"}
            elif box and task.scored_masks:
                mask = task.scored_masks.masks[row]
                predicted_iou = round(float(task.scored_masks.predicted_ious[row]), 3)
                row += 1
                source = self.labeller.name
                if not mask.words.any():
                    outcome, source, predicted_iou = Outcome.NOT_FOUND, "box", 0.0
                    mask = fill_box(box, task.image_info)
                new_fields = encode_mask(mask, self._mask_format) | {
                    "mask_source": source,
                    "model_labelled": True,
                    "predicted_iou": predicted_iou,
                }
            fields = update_record(self._records[index], annotation, task.image_info, new_fields)
            fields.setdefault("id", self._first_new_id + index)
            task.plans[index] = Plan(outcome, box)
            task.records.append((index, msgspec.json.encode(fields)))
            if box and "predicted_iou" in new_fields:
                class_id = self._dataset.class_ids[annotation.category_id]
                annotation_id = msgspec.json.encode(fields["id"]).decode()
                task.cells.append(
                    Cell(predicted_iou, task.image_info, annotation_id, class_id, box, mask)
                )


def _reject_normalized_boxes(document: Document) -> None:
    boxes = [annotation.bbox for annotation in document.file.annotations if annotation.bbox]
    if boxes and 0 < max(map(max, boxes)) <= 1:
        raise MaskrtError(
            f"every bbox in {document.source} is within 0..1; "
            "expected left, top, width and height in pixels"
        )
