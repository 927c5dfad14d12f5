"""Builds training examples: a frozen detector's features in each box, and the target mask."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from maskrt.core.threads import map_in_order
from maskrt.export.graph.attach_head import detach_head
from maskrt.export.networks.box_sampling import sample_boxes
from maskrt.export.networks.probes import Probe, Reducer
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.training.cache import STEPS_PER_UNIT, fit_reducers, make_feature_fields
from maskrt.training.onnx_module import OnnxModule
from maskrt.training.portable.sampling import get_sides
from maskrt.training.usd.sources import Chunk
from maskrt.training.usd.views import Views, make_views

log = logging.getLogger(__name__)

MAX_EXAMPLES_PER_VIEW = 10  # prevents crowds of one class from filling the cache
# In input pixels; smaller objects are used only if the detector finds them.
_MIN_OBJECT_SIZE = 10
_MIN_SCORE = 0.01
_DETECTED_FRACTION = 0.75  # the other detected objects get a jittered ground-truth box

Tensors = dict[str, Tensor]


def make_example_dtype(probes: Sequence[Probe], shape_size: int) -> np.dtype:
    """`box_sides` is in input pixels, and `target` is the mask's coverage of the box in 0..255."""
    fields = [("box_sides", np.float32, (2,)), ("class_id", np.int32, ())]
    target = "target", np.uint8, (shape_size, shape_size)
    return np.dtype([*fields, target, *make_feature_fields(probes)], align=True)


class FeatureExtractor:
    def __init__(
        self, bundle: Bundle, probes: Sequence[Probe], shape_size: int, device: str
    ) -> None:
        self._preprocessing = bundle.manifest.preprocessing
        self._probes = probes
        self._shape_size = shape_size
        self._device = device
        self._detect = open_detector(detach_head(bundle, [p.tap.name for p in probes]), device)
        self.reducers: list[Reducer] = []

    @torch.no_grad()
    def fit_reducers(self, chunks: Iterable[Chunk]) -> None:
        batches = (
            self._detect(make_views(chunk.to_device(self._device), self._preprocessing).images)
            for chunk in chunks
        )
        maps = (
            {probe.tap.name: batch[probe.tap.name][index].cpu().numpy() for probe in self._probes}
            for batch in batches
            for index in range(len(batch["boxes"]))
        )
        self.reducers = fit_reducers(self._probes, maps, ())

    @torch.no_grad()
    def make_examples(self, chunk: Chunk) -> Tensors:
        """Return the examples of one view of each image, by `make_example_dtype`'s field names."""
        chunk = chunk.to_device(self._device)
        views = make_views(chunk, self._preprocessing)
        outputs = self._detect(views.images)
        input_size = views.boxes.new_tensor([self._preprocessing.width, self._preprocessing.height])
        detected_boxes, is_detected = match_detections(
            views, chunk, outputs["boxes"] / input_size.repeat(2), outputs["scores"]
        )
        use_detection = is_detected & (torch.rand_like(views.boxes[:, 0]) < _DETECTED_FRACTION)
        boxes = torch.where(use_detection[:, None], detected_boxes, views.jitter_boxes())
        box_sides = get_sides(boxes) * input_size
        is_usable = views.is_visible & (is_detected | (box_sides.prod(1) >= _MIN_OBJECT_SIZE**2))
        slots, is_filled = _select_objects(chunk, is_usable)
        filled_slots = is_filled.flatten().nonzero()[:, 0]
        rows = slots.flatten()[filled_slots]
        targets = views.crop_targets(rows, boxes[rows], self._shape_size)
        examples = {
            "box_sides": box_sides[rows],
            "class_id": chunk.class_ids[rows].int(),
            "target": (targets * 255).round().byte(),
        }
        for probe, (matrix, offset) in zip(self._probes, self.reducers, strict=True):
            maps = outputs[probe.tap.name] @ matrix.to(self._device) + offset.to(self._device)
            values = sample_boxes(maps, boxes[slots], probe.grid)[filled_slots].permute(0, 2, 3, 1)
            examples[probe.tap.name] = (values * STEPS_PER_UNIT).round().clamp(-127, 127).char()
        return examples


def open_detector(bundle: Bundle, device: str) -> Callable[[Tensor], Tensors]:
    """Return a function from a batch of uint8 images to the detector's outputs, on `device`."""
    engine = CpuEngine(bundle.graph("detector"), threads=1)

    def detect_on_cpu(images: Tensor) -> Tensors:
        # Parallelizing across images is faster than parallelizing within each image.
        inputs = ({"image": image[None]} for image in images.cpu().numpy())
        results = list(map_in_order(engine, inputs, torch.get_num_threads()))
        return {
            name: torch.from_numpy(np.concatenate([result[name] for result in results])).to(device)
            for name in results[0]
        }

    if device == "cpu":
        return detect_on_cpu
    preprocessing = bundle.manifest.preprocessing
    shape = 2, preprocessing.channels, preprocessing.height, preprocessing.width
    images = torch.randint(256, shape, dtype=torch.uint8).to(device)
    try:
        module = OnnxModule(onnx.load_from_string(bundle.graph("detector")), device)
        outputs = module({"image": images})
        for name, expected in detect_on_cpu(images).items():
            if not (outputs[name] - expected).norm() <= 0.05 * expected.norm():  # TF32 rounds
                raise RuntimeError(f"its output {name} differs from ONNX Runtime's")
    except (RuntimeError, TypeError, KeyError, ValueError, IndexError) as error:
        log.info("The detector runs on the CPU, because PyTorch cannot run it: %s", error)
        return detect_on_cpu
    return lambda images: module({"image": images})


def match_detections(
    views: Views, chunk: Chunk, candidate_boxes: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each object's highest-scoring candidate at IoU 0.5 or more, and whether it has one.

    That is the box that NMS keeps. `candidate_boxes` is (M, A, 4) in 0..1; `scores` is (M, C, A).
    """
    candidates, boxes = candidate_boxes.clamp(0, 1)[chunk.image_indices], views.boxes[:, None]
    starts, stops = candidates[..., :2], candidates[..., 2:]
    overlaps = (stops.minimum(boxes[..., 2:]) - starts.maximum(boxes[..., :2])).relu().prod(2)
    unions = (stops - starts).prod(2) + get_sides(views.boxes).prod(1)[:, None] - overlaps
    class_scores = scores[chunk.image_indices, chunk.class_ids]
    best_scores, best_indices = (class_scores * (overlaps > 0.5 * unions)).max(1)
    best_boxes = candidates.take_along_dim(best_indices[:, None, None], 1)[:, 0]
    return views.clip_boxes(best_boxes), best_scores > _MIN_SCORE


def _select_objects(chunk: Chunk, is_usable: Tensor) -> tuple[Tensor, Tensor]:
    """Return (M, K) object indices for each image, rare classes first, and which are valid."""
    weights = chunk.class_ids.bincount()[chunk.class_ids] ** -0.5
    keys = weights / (torch.empty_like(weights).exponential_() + 1e-6) * is_usable
    image_indices = torch.arange(len(chunk.images), device=keys.device)
    keys = keys * (image_indices[:, None] == chunk.image_indices)
    best_keys, slots = keys.topk(min(MAX_EXAMPLES_PER_VIEW, keys.shape[1]))
    return slots, best_keys > 0
