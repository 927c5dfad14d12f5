"""The training loop for heads."""

import logging
import math
import time
from collections.abc import Callable, Sequence

import torch

from maskrt.core.progress import show_progress
from maskrt.training.muon import Muon

log = logging.getLogger(__name__)

_LOSS_INTERVAL = 50  # steps; reading the loss synchronizes with a GPU


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions; emulation is slower than FP32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_training_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_training_loop(
    head: torch.nn.Module,
    compute_batch_loss: Callable[[], torch.Tensor],
    step_count: int,
    learning_rate: float,
    weight_decay: float,
    deadline: float = math.inf,
    muon_parameters: Sequence[torch.Tensor] = (),
) -> None:
    """Train `head` on its device with AdamW and a one-cycle schedule, and leave it in eval mode.

    `muon_parameters` are updated by Muon instead.
    The schedule is compressed if necessary, so that it ends by `deadline` on the monotonic clock.
    """
    head.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    muon_ids = set(map(id, muon_parameters))
    others = [parameter for parameter in head.parameters() if id(parameter) not in muon_ids]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(others, learning_rate, weight_decay=weight_decay, fused=True)
    ]
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, learning_rate, weight_decay))
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, step_count, pct_start=0.15)
        for optimizer in optimizers
    ]
    device = next(head.parameters()).device.type
    use_bfloat16 = torch.cuda.is_bf16_supported(False) if device == "cuda" else has_bfloat16()
    start_time = time.monotonic()
    progress_bar = show_progress(range(step_count), "Training", "steps")
    for step in progress_bar:
        with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
            loss = compute_batch_loss()
        head.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        if step % _LOSS_INTERVAL == 0:
            progress_bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
            log.debug("Step %d: loss %.4f", step, loss.item())
        elapsed_fraction = (time.monotonic() - start_time) / max(deadline - start_time, 1e-3)
        if elapsed_fraction >= 1:
            log.info("Reached the time limit after %d of %d steps", step + 1, step_count)
            break
        for scheduler in schedulers:
            scheduler.last_epoch = max(step, int(elapsed_fraction * step_count))
            scheduler.step()
    head.eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
