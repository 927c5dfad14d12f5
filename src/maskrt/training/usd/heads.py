"""Trains a head on cached examples."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.export.networks.heads import BoxHead, Head
from maskrt.training.cache import STEPS_PER_UNIT
from maskrt.training.training_loop import run_training_loop
from maskrt.training.usd.example_buffer import ExampleBuffer

BATCH_SIZES = {"cpu": 64, "cuda": 512}
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.05


def compute_cosine_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """The paper's loss. A mask is the sign of u·D, so only the direction of u matters."""
    return (1 - functional.cosine_similarity(predicted, target, dim=1, eps=1e-8)).mean()


def compute_mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU, of (N, h, w) maps. `targets` is in 0..1."""
    probabilities = logits.sigmoid()
    overlaps = (probabilities * targets).sum((1, 2))
    ious = overlaps / ((probabilities + targets).sum((1, 2)) - overlaps).clamp(min=1)
    return functional.binary_cross_entropy_with_logits(logits, targets) + 1.5 * (1 - ious.mean())


def train_head(
    head: Head,
    buffer: ExampleBuffer,
    refill_buffer: Callable[[float], None],
    dictionary: np.ndarray,
    sample_count: int,
    deadline: float,
) -> None:
    """Train on about `sample_count` examples. `refill_buffer` gets the fraction of steps done."""
    device = buffer.columns["target"].device
    encoder = torch.linalg.pinv(torch.from_numpy(dictionary).flatten(1)).to(device)
    batch_size = min(BATCH_SIZES[device.type], max(len(buffer) // 10, 8))
    step_count = max(sample_count // batch_size, 10)
    steps = iter(range(step_count))

    def compute_batch_loss() -> Tensor:
        with torch.autocast(device.type, enabled=False):
            refill_buffer(next(steps) / step_count)
        rows = buffer.sample_rows(batch_size)
        batch = {name: column[rows] for name, column in buffer.columns.items()}
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
        samples = [batch[probe.tap.name].to(dtype).div_(STEPS_PER_UNIT) for probe in head.probes]
        predictions = head(samples, batch["box_sides"], batch["class_id"]).float()
        targets = batch["target"] / 255
        if isinstance(head, BoxHead):
            return compute_mask_loss(predictions, targets)
        return compute_cosine_loss(predictions, ((2 * targets - 1).flatten(1) @ encoder).float())

    layers = [m for m in head.to(device).modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    matrices = [layer.weight for layer in layers if min(layer.weight.shape[:2]) >= 8]
    run_training_loop(
        head, compute_batch_loss, step_count, LEARNING_RATE, WEIGHT_DECAY, deadline, matrices
    )
    head.cpu()
