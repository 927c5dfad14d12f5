"""USD: detector, NMS, and masks from a head and its dictionary or from the detector itself."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import Placement
from maskrt.core.manifest import Graph, Preprocessing
from maskrt.core.masks import Masks
from maskrt.core.tracing import trace
from maskrt.instances import Instances
from maskrt.kernels.batch import Batch, view_tables
from maskrt.kernels.cpu.batch import CpuBatch
from maskrt.kernels.device import CPU, Array, require_shape
from maskrt.kernels.layout import (
    MaskGrid,
    decode_rows,
    decode_segmenter_rows,
    lay_out_boxes,
    select_rows,
)
from maskrt.kernels.nms import Kept, suppress_candidates
from maskrt.kernels.resize import plan_resize
from maskrt.runtime.backends import Backend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines import OpenEngine
from maskrt.runtime.pipelines.common import (
    ImageResult,
    copy_results,
    enqueue_resize,
    run_until_masks_fit,
)
from maskrt.runtime.settings import Settings


class Detections(NamedTuple):
    maps: dict[str, np.ndarray]  # the detector's input and outputs, by name
    kept: Kept
    placements: list[Placement]


class UsdPipeline:
    def __init__(
        self, bundle: Bundle, backend: Backend, settings: Settings, open_engine: OpenEngine
    ) -> None:
        if settings.count or settings.clustering:
            raise MaskrtError("count and clustering are for MDNN models, and this is a detector")
        self.manifest = bundle.manifest
        self.backend = backend
        self.settings = settings
        self.detector = open_engine("detector")
        self._options = settings.resolve(self.manifest).to_call_options()
        self._has_head = "head" in self.manifest.graphs
        self.gives_masks = self.manifest.gives_masks
        self._spec = self.manifest.preprocessing
        self._full_size_spec = msgspec.structs.replace(self._spec, stride=None)
        if self._has_head and not _accepts_any_map_size(self.manifest.graphs["head"]):
            self._spec = self._full_size_spec
        steps = [self._enqueue_frame]
        if self._has_head:
            self.head = open_engine("head")
            atoms = np.ascontiguousarray(bundle.dictionary().transpose(0, 2, 1))
            self.dictionary = backend.device.upload_shared(atoms).transpose(0, 2, 1)
            steps.append(self._enqueue_masks)
        self.runner = backend.prepare_steps(steps)

    def __call__(
        self, images: Sequence[Array], options: Sequence[CallOptions] | None = None
    ) -> list[Instances]:
        plans = [plan_resize(image.shape[:2], self._spec) for image in images]
        options = self._complete_options(options, len(images))
        # Padding changes a network's output, so each input size has its own run.
        groups: dict[tuple[int, int], list[int]] = {}
        for index, plan in enumerate(plans):
            groups.setdefault(plan.canvas, []).append(index)
        results: dict[int, ImageResult] = {}
        for indices in groups.values():
            group = (
                [images[i] for i in indices],
                [plans[i] for i in indices],
                [options[i] for i in indices],
            )
            group_results = self.backend.process_batch(self._process_batch, *group)
            results.update(zip(indices, group_results, strict=False))  # a GPU pads its batch
        with trace("post"):
            return [self._make_instances(image, results[i]) for i, image in enumerate(images)]

    def prepare(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return enqueue_resize(self._make_cpu_batch(images), CPU, self.manifest.preprocessing)

    def infer(self, images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        batch = self._make_cpu_batch(images, self._full_size_spec)
        self._enqueue_detector(batch)
        return batch.arrays

    def detect(self, images: Sequence[np.ndarray]) -> Detections:
        """The detector and NMS alone. It needs the CPU backend."""
        batch = self._make_cpu_batch(images)
        kept = self._enqueue_detector(batch)
        return Detections(batch.arrays, kept, [plan.placement for _, plan in batch.frames])

    def segment_boxes(self, image: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray) -> Masks:
        """The masks had the detector found these boxes, in source pixels. It needs the CPU backend.

        Every box must cover some of the image.
        """
        batch = self._make_cpu_batch([image])
        self._enqueue_detector(batch)
        left, top, width, height = batch.frames[0][1].placement
        placed = boxes * ([width / image.shape[1], height / image.shape[0]] * 2) + [left, top] * 2
        shape = 1, len(boxes)
        kept = Kept(
            placed[None].astype(np.float32),
            np.full(shape, np.inf, np.float32),  # above any `conf`
            class_ids[None].astype(np.int32),
            np.zeros(shape, np.int32),
            np.array([len(boxes)], np.int32),
        )
        self._enqueue_layout(batch, kept, MaskGrid(*self.dictionary.shape[1:]))
        self.runner.run_step(self._enqueue_masks, batch, -(-len(boxes) // self.backend.head_rows))
        windows = view_tables(batch.arrays["tables"])["rows"]["window"][0]
        return Masks((image.shape[0], image.shape[1]), windows.copy(), batch.words)

    def _process_batch(self, batch: Batch) -> list[ImageResult]:
        tables = run_until_masks_fit(self.runner, self._enqueue_frame, batch)
        extra_blocks = (max(tables["mask_count"].tolist()) - 1) // self.backend.head_rows
        if self._has_head and extra_blocks > 0:
            self.runner.run_step(self._enqueue_masks, batch, extra_blocks)
        return copy_results(tables, batch.words)

    def _enqueue_frame(self, batch: Batch) -> None:
        """Everything, but a head runs only on each image's first `head_rows` boxes."""
        kept = self._enqueue_detector(batch)
        arrays = batch.arrays
        if self._has_head:
            self._enqueue_layout(batch, kept, MaskGrid(*self.dictionary.shape[1:]))
            self._enqueue_masks(batch)
        elif self.gives_masks:
            coefficients = arrays["coefficients"] if "prototypes" in arrays else None
            maps = arrays["mask_logits" if coefficients is None else "prototypes"]
            _validate_mask_outputs(arrays["scores"], coefficients, maps)
            self._enqueue_layout(
                batch, kept, MaskGrid(maps.shape[2], maps.shape[3], spans_input=True)
            )
            with trace("post"), trace("decoding"):
                decode_segmenter_rows(batch, arrays["tables"], coefficients, maps)
        else:
            self._enqueue_layout(batch, kept, MaskGrid())

    def _enqueue_detector(self, batch: Batch) -> Kept:
        enqueue_resize(batch, self.backend.device, self.manifest.preprocessing)
        with trace("network"):
            batch.arrays |= self.detector(batch.arrays)
        with trace("post"), trace("nms"):
            boxes, scores = batch.arrays["boxes"], batch.arrays["scores"]
            require_shape("scores", scores, batch.size, len(self.manifest.labels), "A")
            require_shape("boxes", boxes, batch.size, scores.shape[2], 4)
            return suppress_candidates(
                boxes, scores, batch.options, batch.frames, batch.row_capacity
            )

    def _enqueue_layout(self, batch: Batch, kept: Kept, grid: MaskGrid) -> None:
        with trace("post"):
            canvas = batch.arrays["image"].shape[2:]
            batch.arrays["tables"] = lay_out_boxes(batch, kept, canvas, grid)
            batch.enqueue_table_download(batch.arrays["tables"])

    def _enqueue_masks(self, batch: Batch) -> None:
        """The masks of each image's next `head_rows` boxes."""
        tables = batch.arrays["tables"]
        with trace("head"), trace("masks"):
            if (inputs := select_rows(batch, tables, self.backend.head_rows)) is None:
                return
            coefficients = self.head(batch.arrays | inputs)["kept_coefficients"]
        with trace("post"), trace("decoding"):
            decode_rows(batch, tables, coefficients, self.dictionary)

    def _make_instances(self, image: Array, result: ImageResult) -> Instances:
        size = image.shape[:2]
        rows = result.rows
        masks = _make_masks(size, result) if self.gives_masks else None
        labels = self.manifest.labels
        return Instances(size, rows["box"], rows["score"], rows["class_id"], labels, masks)

    def _complete_options(
        self, options: Sequence[CallOptions] | None, image_count: int
    ) -> Sequence[CallOptions]:
        options = options or [self._options] * image_count
        if self.manifest.nms:
            return options
        return [image_options._replace(iou=1) for image_options in options]  # no IoU exceeds 1

    def _make_cpu_batch(
        self, images: Sequence[np.ndarray], spec: Preprocessing | None = None
    ) -> CpuBatch:
        """Images that need different input sizes all get the full one."""
        plans = [plan_resize(image.shape[:2], spec or self._spec) for image in images]
        if any(plan.canvas != plans[0].canvas for plan in plans):
            return self._make_cpu_batch(images, self._full_size_spec)
        return CpuBatch(images, plans, self._complete_options(None, len(images)))


def _accepts_any_map_size(head: Graph) -> bool:
    maps = [tensor for tensor in head.inputs if len(tensor.shape) == 4]
    return all(isinstance(tensor.shape[2], str) for tensor in maps)  # NCHW's height, NHWC's width


def _validate_mask_outputs(scores: Array, coefficients: Array | None, maps: Array) -> None:
    batch_size, _, candidate_count = scores.shape
    if coefficients is None:
        require_shape("mask_logits", maps, batch_size, candidate_count, "h", "w")
    else:
        require_shape("prototypes", maps, batch_size, "M", "h", "w")
        require_shape("coefficients", coefficients, batch_size, maps.shape[1], candidate_count)


def _make_masks(size: tuple[int, int], result: ImageResult) -> Masks:
    windows, words = result.rows["window"].copy(), result.words
    if empty_count := len(windows) - result.mask_count:  # each gets one pixel, which is unset
        windows[result.mask_count :] = 0, 0, 1, 1
        words = np.concatenate([words, np.zeros(empty_count, np.uint32)])
    return Masks(size, windows, words)
