"""Fine-tunes a pretrained portable head, directly in its ONNX graph."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Manifest, Preprocessing
from maskrt.export.presets.pretrained_heads import load_adapted_head
from maskrt.training.onnx_module import OnnxModule
from maskrt.training.options import UsdOptions
from maskrt.training.portable.sampling import get_sides
from maskrt.training.training_loop import run_training_loop
from maskrt.training.usd.heads import compute_mask_loss
from maskrt.training.usd.sources import Chunk, ChunkSource
from maskrt.training.usd.views import make_views

log = logging.getLogger(__name__)

_BATCH_SIZE = 16
_LEARNING_RATE = 3e-3  # relative to each filter's magnitude
_MIN_STEP_COUNT_PER_EPOCH = 16
_LOGIT_SCALE = 4  # u·D is about -1 outside the mask and 1 inside
_MAX_EMPTY_CHUNKS = 100
_MIN_OBJECT_SIZE = 4  # input pixels

Batch = tuple[Tensor, ...]  # images, boxes, class IDs and targets, with one row for each object


class _RelativeUpdate(nn.Module):
    """Makes updates proportional to each filter's RMS, which folded batch norms make uneven."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        axes = (1, 2, 3) if weights.ndim == 4 else tuple(range(weights.ndim))
        self.scale = nn.Buffer(weights.detach().square().mean(axes, keepdim=True).sqrt() + 1e-6)

    def forward(self, normalized: Tensor) -> Tensor:
        return normalized * self.scale

    def right_inverse(self, weights: Tensor) -> Tensor:
        return weights / self.scale


def tune_portable_head(
    manifest: Manifest,
    source: ChunkSource,
    options: UsdOptions,
    device: str,
    rng: np.random.Generator,
) -> tuple[onnx.ModelProto, np.ndarray]:
    """Return the tuned head `options.head`, and its unchanged dictionary."""
    deadline = time.monotonic() + (options.time_limit or math.inf)
    graph, dictionary = load_adapted_head(options.head, manifest)
    assert dictionary is not None
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    operands = {name for node in convolutions for name in node.input[1:]}
    trainable_names = [
        constant.name
        for constant in graph.graph.initializer
        if constant.name in operands or constant.name.endswith("class_embedding.weight")
    ]
    head = OnnxModule(graph, device, trainable_names)
    for index, weights in enumerate(head.weights):
        parametrize.register_parametrization(head.weights, str(index), _RelativeUpdate(weights))
    atoms = torch.from_numpy(dictionary).to(device)
    batches = _generate_batches(
        source.iterate_chunks(rng), manifest.preprocessing, atoms.shape[-1], device
    )

    def compute_batch_loss() -> Tensor:
        with torch.autocast(device, enabled=False):  # bfloat16 would shift the crops
            images, boxes, class_ids, targets = next(batches)
            inputs = {"kept_boxes": boxes[:, None], "kept_classes": class_ids[:, None].int()}
            coefficients = head({"image": images, **inputs})["kept_coefficients"][:, 0]
            return compute_mask_loss(
                _LOGIT_SCALE * torch.tensordot(coefficients, atoms, 1), targets
            )

    step_count = options.epochs * max(source.object_count // _BATCH_SIZE, _MIN_STEP_COUNT_PER_EPOCH)
    log.info("Tuning the %s head on %d objects, with %s", options.head, source.object_count, device)
    run_training_loop(head, compute_batch_loss, step_count, _LEARNING_RATE, 0, deadline)
    return head.export_graph(), dictionary


def _generate_batches(
    chunks: Iterator[Chunk], preprocessing: Preprocessing, shape_size: int, device: str
) -> Iterator[Batch]:
    pending: list[Batch] = []
    empty_count = 0
    while empty_count < _MAX_EMPTY_CHUNKS:
        chunk = next(chunks).to_device(device)
        views = make_views(chunk, preprocessing)
        boxes = views.jitter_boxes()
        areas = get_sides(boxes).prod(1) * preprocessing.height * preprocessing.width
        rows = (views.is_visible & (areas >= _MIN_OBJECT_SIZE**2)).nonzero()[:, 0]
        empty_count = 0 if len(rows) else empty_count + 1
        rows = rows[torch.randperm(len(rows))[: 4 * len(chunk.images)]]
        targets = views.crop_targets(rows, boxes[rows], shape_size) if len(rows) else ()
        for row, target in zip(rows.tolist(), targets, strict=True):
            image = views.images[chunk.image_indices[row]]
            pending.append((image, boxes[row], chunk.class_ids[row], target))
            if len(pending) == _BATCH_SIZE:
                yield tuple(map(torch.stack, zip(*pending, strict=True)))
                pending = []
    raise MaskrtError("every object is too small at the network's input size; export it larger")
