"""MDNN: a count and a saliency map, refined by a CRF and split into instances."""

from collections.abc import Sequence

import msgspec
import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.masks import Masks
from maskrt.core.tracing import trace
from maskrt.instances import Instances
from maskrt.kernels import cluster_region, dense_crf
from maskrt.kernels.batch import Batch, allocate_tables
from maskrt.kernels.cpu.batch import CpuBatch
from maskrt.kernels.device import CPU, Array
from maskrt.kernels.outlines import outline_labels
from maskrt.kernels.resize import ResizePlan, plan_shrink
from maskrt.kernels.votes import MAX_LABELS, group_by_votes, score_labels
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

_MAX_BLANK_RANGE = 4  # an image whose channels vary by no more levels than this is blank


class MdnnPipeline:
    gives_masks = True

    def __init__(
        self, bundle: Bundle, backend: Backend, settings: Settings, open_engine: OpenEngine
    ) -> None:
        self.manifest = bundle.manifest
        self.backend = backend
        self._options = settings.resolve(self.manifest).to_call_options()
        assert self.manifest.salient is not None
        self.spec = self.manifest.salient
        self.clustering = settings.clustering or self.spec.clustering
        if self.clustering == "boxes" != self.spec.clustering:
            raise MaskrtError("this bundle's features are not boxes; leave clustering at spectral")
        roles = ("trunk", "head") if self.manifest.taps else ("dsn", "dfcn")
        self.engines = [open_engine(role) for role in roles]
        self._count = int(settings.count) if settings.count else None
        # Votes may name fewer objects than `count`. Only the host can then choose another method.
        self._may_fall_back = self.clustering == "boxes" and self._count is not None
        self.runner = backend.prepare_steps(
            [self._enqueue_labels, self._enqueue_outlines, self._enqueue_fallback]
            if self._may_fall_back
            else [self._enqueue_frame]
        )

    def __call__(
        self, images: Sequence[Array], options: Sequence[CallOptions] | None = None
    ) -> list[Instances]:
        plans = self._plan_resizes(images)
        options = [
            # There is one class, so a filter keeps every instance or none.
            item if item.class_ids is None or 0 in item.class_ids else item._replace(conf=np.inf)
            for item in options or [self._options] * len(images)
        ]
        results, saliency = self.backend.process_batch(self._process_batch, images, plans, options)
        with trace("post"):
            return list(map(self._make_instances, images, results, saliency))

    def prepare(self, images: Sequence[np.ndarray]) -> np.ndarray:
        return enqueue_resize(self._make_cpu_batch(images), CPU, self.manifest.preprocessing)

    def infer(self, images: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        batch = self._make_cpu_batch(images)
        self._enqueue_networks(batch)
        return batch.arrays

    def _process_batch(self, batch: Batch) -> tuple[list[ImageResult], list[np.ndarray]]:
        step = self._enqueue_frame
        if self._may_fall_back:
            self.runner.run_step(self._enqueue_labels, batch)
            is_complete = not batch.downloads["needs_fallback"].any()
            step = self._enqueue_outlines if is_complete else self._enqueue_fallback
        tables = run_until_masks_fit(self.runner, step, batch)
        saliency = [batch.downloads[f"refined{index}"].copy() for index in range(batch.size)]
        return copy_results(tables, batch.words), saliency

    def _enqueue_frame(self, batch: Batch) -> None:
        self._enqueue_labels(batch)
        self._enqueue_outlines(batch)

    def _enqueue_networks(self, batch: Batch) -> None:
        enqueue_resize(batch, self.backend.device, self.manifest.preprocessing)
        with trace("network"):
            for engine in self.engines:
                batch.arrays |= engine(batch.arrays)

    def _enqueue_labels(self, batch: Batch) -> None:
        """Up to each image's label map, which is −1 outside every instance."""
        self._enqueue_networks(batch)
        arrays = batch.arrays
        with trace("post"):
            for index in range(batch.size):
                self._enqueue_crf(batch, index)
                if self.clustering == "spectral":
                    arrays[f"labels{index}"] = self._cluster_spectrally(batch, index)
                    continue
                with trace("votes"):
                    votes = arrays["features"][index], arrays["counts"][index]
                    region = arrays[f"refined{index}"] > 0.5
                    arrays[f"labels{index}"] = group_by_votes(region, *votes, self._count)
            if self._may_fall_back:
                self._enqueue_fallback_flags(batch)

    def _enqueue_fallback_flags(self, batch: Batch) -> None:
        flags = batch.arrays["needs_fallback"] = self.backend.device.xp.empty(batch.size, np.int32)
        for index in range(batch.size):
            label_count = batch.arrays[f"labels{index}"].max() + 1
            # With no region there is nothing to split, as in the padding of a short batch.
            flags[index : index + 1] = (label_count > 0) & (label_count != self._count)
        batch.enqueue_download("needs_fallback", flags)

    def _enqueue_crf(self, batch: Batch, index: int) -> None:
        arrays = batch.arrays
        planes = arrays["image"][index]
        pixels = arrays[f"pixels{index}"] = self.backend.device.xp.stack(list(planes), axis=-1)
        # Row by row first, since a GPU gives each output of a reduction a single block.
        ranges = planes.max(axis=1).max(axis=1) - planes.min(axis=1).min(axis=1)
        raw = arrays[f"raw{index}"] = arrays["saliency"][index, 0] * (
            ranges.max() > _MAX_BLANK_RANGE
        )
        with trace("crf"):
            refined = dense_crf(pixels, raw, **msgspec.structs.asdict(self.spec.crf))
        arrays[f"refined{index}"] = refined
        batch.enqueue_download(f"refined{index}", refined)

    def _cluster_spectrally(self, batch: Batch, index: int) -> Array:
        arrays = batch.arrays
        counts = arrays["counts"][index]
        count = self._count or counts.argmax() + self.spec.first_count
        max_count = len(counts) - 1 + self.spec.first_count
        region = arrays[f"refined{index}"] > 0.5
        features = arrays["features"][index]
        return cluster_region(arrays[f"pixels{index}"], region, features, count, max_count)

    def _enqueue_fallback(self, batch: Batch) -> None:
        """Spectral clustering where the votes named too few objects, and then the outlines."""
        device = self.backend.device
        with trace("post"):
            for index in range(batch.size):
                is_needed = batch.arrays["needs_fallback"][index : index + 1]
                if device.count_rows_to_run(is_needed, 1):
                    labels = batch.arrays[f"labels{index}"]
                    clusters = self._cluster_spectrally(batch, index)
                    labels[...] = device.xp.where(is_needed > 0, clusters, labels)
        self._enqueue_outlines(batch)

    def _enqueue_outlines(self, batch: Batch) -> None:
        arrays = batch.arrays
        row_capacity = min(batch.row_capacity, MAX_LABELS)
        with trace("post"), trace("decoding"):
            tables = allocate_tables(self.backend.device, batch.size, row_capacity)
            for index in range(batch.size):
                labels = arrays[f"labels{index}"]
                votes = arrays["features"][index] if self.spec.clustering == "boxes" else None
                # Scored by the network's own saliency: the CRF's is nearly always 0 or 1.
                scores = score_labels(labels, arrays[f"raw{index}"], votes)
                outline_labels(batch, index, labels, scores, tables, row_capacity)
            batch.enqueue_table_download(tables)

    def _make_instances(self, image: Array, result: ImageResult, saliency: np.ndarray) -> Instances:
        size = image.shape[:2]
        rows = result.rows
        masks = Masks(size, rows["window"].copy(), result.words)
        boxes = masks.boxes()
        labels = self.manifest.labels
        instances = Instances(size, boxes, rows["score"], rows["class_id"], labels, masks, saliency)
        has_pixels = boxes[:, 2] > boxes[:, 0]
        return instances if has_pixels.all() else instances[has_pixels]

    def _plan_resizes(self, images: Sequence[Array]) -> list[ResizePlan]:
        canvas = self.manifest.preprocessing.height, self.manifest.preprocessing.width
        return [plan_shrink(image.shape[:2], canvas) for image in images]

    def _make_cpu_batch(self, images: Sequence[np.ndarray]) -> CpuBatch:
        return CpuBatch(images, self._plan_resizes(images), [self._options] * len(images))
