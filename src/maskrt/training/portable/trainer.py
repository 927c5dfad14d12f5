"""The training loop. It keeps the whole training set on the device, and runs for a set time."""

import logging
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from maskrt.training.portable.augmentation import augment_objects
from maskrt.training.portable.dataset import Objects, Shard, Source
from maskrt.training.portable.network import CLASS_COUNT, CONTEXT, PortableNetwork
from maskrt.training.portable.sampling import compute_coordinates, get_sides, sample_maps

log = logging.getLogger(__name__)

SOURCE_FRACTIONS = {
    Source.COCO: 0.18,
    Source.SALIENT: 0.07,
    Source.BOX_PROMPT: 0.65,
    Source.POINT_PROMPT: 0.05,
    Source.POLYGON: 0.05,
}
_CLASS_DROPOUT = 0.4
_ENCODER_RATE, _DECODER_RATE = 1.5e-3, 3e-3
_WARMUP_STEPS = 200
_LOG_INTERVAL = 500  # steps


class Trainer:
    def __init__(
        self, network: PortableNetwork, device: str, batch_size: int, use_compiler: bool
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device, self._batch_size = device, batch_size
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in network.named_parameters():
            peak_rate = _ENCODER_RATE if name.startswith("encoder") else _DECODER_RATE
            groups.setdefault((peak_rate, 0.05 * (parameter.ndim > 1)), []).append(parameter)
        self._optimizer = torch.optim.AdamW(
            [
                {"params": parameters, "peak_rate": peak_rate, "weight_decay": weight_decay}
                for (peak_rate, weight_decay), parameters in groups.items()
            ],
            betas=(0.9, 0.98),
            fused=True,
        )
        self._augment, self._compute_loss = augment_objects, self._compute_loss_eagerly
        if use_compiler:  # the layers are small, so a GPU needs fusion and CUDA graphs
            self._augment = torch.compile(self._augment, dynamic=False)
            self._compute_loss = torch.compile(
                self._compute_loss, dynamic=False, mode="reduce-overhead"
            )

    def train(self, dataset: Shard, duration: float) -> Iterator[float]:
        """Trains for `duration` seconds, and yields the elapsed fraction after each step."""
        cumulative_weights = compute_sampling_weights(dataset.objects).cumsum(0)

        def draw_rows() -> Tensor:
            draws = torch.rand(self._batch_size, dtype=torch.float64, device=self._device)
            return torch.searchsorted(cumulative_weights, draws * cumulative_weights[-1])

        self.run_step(dataset, draw_rows(), rate_scale=0)  # compilation precedes the schedule
        start_time, step, elapsed_fraction = time.monotonic(), 0, 0.0
        while elapsed_fraction < 1:
            step += 1
            rate_scale = min(step / _WARMUP_STEPS, 1, (1 - elapsed_fraction) / 0.75)
            loss = self.run_step(dataset, draw_rows(), rate_scale)
            if step % _LOG_INTERVAL == 0:
                log.info("Step %d, %.0f%%: loss %.4f", step, 100 * elapsed_fraction, loss.item())
            elapsed_fraction = (time.monotonic() - start_time) / duration
            yield elapsed_fraction
        log.info("Trained on %d crops", step * self._batch_size)

    def run_step(self, dataset: Shard, rows: Tensor, rate_scale: float) -> Tensor:
        """One update on the objects at `rows`, at `rate_scale` times the peak learning rates."""
        self._optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_rate"] * rate_scale
        image_indices, boxes, masks, class_indices, _ = (values[rows] for values in dataset.objects)
        crop_size = self.network.crop_size
        crops, targets = self._augment(dataset.images[image_indices], masks, boxes, crop_size)
        class_indices = class_indices * (torch.rand_like(boxes[:, 0]) > _CLASS_DROPOUT)
        crops = crops.contiguous(memory_format=torch.channels_last)
        loss = self._compute_loss(crops, class_indices, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        self._optimizer.step()
        return loss.detach()

    def _compute_loss_eagerly(
        self, crops: Tensor, class_indices: Tensor, targets: Tensor
    ) -> Tensor:
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            logits = self.network(crops, class_indices)
        return compute_crop_loss(logits, targets)


def compute_crop_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # Masks are decoded inside their boxes, so the crop's margin is not scored.
    margin = int(targets.shape[-1] * (1 - 1 / CONTEXT) / 2) - 1
    inside = (..., slice(margin, -margin), slice(margin, -margin))
    logits, targets = logits[inside].float(), targets[inside]
    # Cross-entropy alone covers too little of an uncertain object for the best IoU.
    iou_loss = 1 - compute_iou(logits.sigmoid(), targets).mean()
    return functional.binary_cross_entropy_with_logits(logits, targets) + 1.5 * iou_loss


def compute_sampling_weights(objects: Objects) -> Tensor:
    """Each source gets its fraction. Within one, rare classes and large objects weigh more."""
    group_keys = objects.sources * CLASS_COUNT + objects.class_indices
    box_sizes = get_sides(objects.boxes).prod(1).sqrt()
    weights = group_keys.bincount()[group_keys].double() ** -0.3 * (box_sizes / 0.12).clamp(0.3, 1)
    for source in Source:
        is_member = objects.sources == source
        weights[is_member] *= SOURCE_FRACTIONS.get(source, 0) / weights[is_member].sum()
    return weights


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """The (N,) soft IoU of two (N, 1, H, W) maps in 0..1."""
    overlap = (first * second).sum((1, 2, 3))
    return overlap / ((first + second).sum((1, 2, 3)) - overlap).clamp(min=1)


@torch.no_grad()
def measure_iou(network: PortableNetwork, dataset: Shard, rows: Tensor, use_classes: bool) -> float:
    """The mean IoU, in their tight boxes, of the objects at `rows`."""
    network.eval()
    ious = []
    for batch_rows in rows.split(64):
        image_indices, boxes, masks, class_indices, _ = (v[batch_rows] for v in dataset.objects)
        images, size = dataset.images[image_indices], network.crop_size
        crops = sample_maps(images, *compute_coordinates(boxes, size, CONTEXT), "zeros")
        logits = network(crops, class_indices * use_classes)
        unit_boxes = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
        coordinates = compute_coordinates(unit_boxes, masks.shape[-1], 1 / CONTEXT)
        predicted = sample_maps(logits, *coordinates, "border") > 0
        ious.append(compute_iou(predicted.float(), (masks[:, None] > 127).float()))
    network.train()
    return torch.cat(ious).mean().item()
