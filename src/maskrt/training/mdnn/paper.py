"""Trains the MDNN paper's DSN and DFCN end to end with its optimizer. Training is resumable."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, compute_sha256, write_atomically
from maskrt.core.progress import show_progress
from maskrt.core.threads import map_in_order
from maskrt.export.networks.checkpoints import (
    MOMENTUM_PREFIX,
    check_side,
    get_dsn_input_size,
    load_dfcn,
    load_dsn,
    read_state_dict,
)
from maskrt.export.networks.paper import DFCN, DSN, normalize_image
from maskrt.export.presets.downloads import HubFile
from maskrt.training.mdnn.sources import Sample, Source, read_training_set
from maskrt.training.options import PaperOptions

log = logging.getLogger(__name__)

DENSENET = HubFile(
    "timm/densenet201.tv_in1k",
    "model.safetensors",
    "0f5db56213cd09ba5b4c53ddcdab0ae1c9a11bbd8fc07f0da71b0c099b2fd971",
)
# A small dataset is repeated, or DSN's learning rate would decay before it converges.
_MIN_STEPS_PER_EPOCH = 8


@dataclass(frozen=True)
class TrainingConfig:
    name: str
    batch_size: int
    image_size: int  # images are resized to this side, then cropped
    crop_size: int
    get_learning_rate: Callable[[int], float]  # by epoch
    compute_loss: Callable[[nn.Module, Tensor, Sequence[Sample]], Tensor]


def fit_networks(
    images: StrPath, annotations: StrPath, checkpoints: Path, options: PaperOptions | None = None
) -> tuple[Path, Path]:
    """Train both networks, saving after every epoch, and return their checkpoint paths."""
    options = options or PaperOptions()
    side = check_side(options.size)
    sources = read_training_set(images, annotations, salient=True)[0].sources
    for _ in show_progress(
        map_in_order(lambda source: source(), sources), "Checking", "images", len(sources)
    ):
        pass  # fail on an unreadable file before training starts
    torch.manual_seed(options.seed)
    dfcn = load_dfcn(options.dfcn) if options.dfcn else DFCN()
    dsn = load_dsn(options.dsn) if options.dsn else DSN(output_count=5)
    if not options.dsn:
        dsn.load_state_dict(read_state_dict(DENSENET.fetch()), strict=False)
    dsn_side = get_dsn_input_size(side)
    dsn_config = TrainingConfig(
        "dsn",
        8,
        dsn_side * 8 // 7,
        dsn_side,
        lambda epoch: 1e-3 * 0.1 ** (epoch // 7),
        _compute_count_loss,
    )
    # The paper's learning rate of 1e-7 is taken to apply to a loss summed over a batch of six
    # 300×300 crops.
    dfcn_config = TrainingConfig(
        "dfcn", 6, side, side * 15 // 17, lambda epoch: 1e-7 * 6 * 300 * 300, _compute_region_loss
    )
    paths = [
        str(Path(path).resolve())
        for path in (images, annotations, options.dsn, options.dfcn)
        if path
    ]
    run_id = compute_sha256(ascii((paths, len(sources), side, options.seed)).encode())
    return (
        _train_network(dsn, dsn_config, sources, checkpoints, run_id, options),
        _train_network(dfcn, dfcn_config, sources, checkpoints, run_id, options),
    )


def _compute_count_loss(dsn: nn.Module, images: Tensor, samples: Sequence[Sample]) -> Tensor:
    logits = dsn(images)
    counts = torch.tensor([min(sample.count, 4) for sample in samples], device=images.device)
    # An empty image gets −1, which is ignored, if DSN has no class for zero objects.
    classes = counts - (5 - logits.shape[1])
    loss = functional.cross_entropy(logits, classes, ignore_index=-1, reduction="sum")
    return loss / len(samples)


def _compute_region_loss(dfcn: nn.Module, images: Tensor, samples: Sequence[Sample]) -> Tensor:
    regions = torch.from_numpy(np.stack([sample.labels > 0 for sample in samples]))
    return functional.cross_entropy(dfcn(images)[0], regions.to(images.device).long())


def _train_network(
    network: nn.Module,
    config: TrainingConfig,
    sources: Sequence[Source],
    directory: Path,
    run_id: str,
    options: PaperOptions,
) -> Path:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device).train()
    parameter_groups = [
        {
            "params": [
                parameter for parameter in network.parameters() if (parameter.ndim > 1) == has_decay
            ],
            "weight_decay": 5e-4 * has_decay,
        }
        for has_decay in (True, False)
    ]
    optimizer = torch.optim.SGD(parameter_groups, lr=1, momentum=0.95)
    weights_path, resume_path = (
        directory / f"{config.name}{suffix}.safetensors" for suffix in ("", ".resume")
    )
    if weights_path.exists() and not resume_path.exists():
        raise MaskrtError(
            f"{weights_path} is not from this training run; pass another --checkpoints directory"
        )
    completed_epochs = (
        _restore_checkpoint(resume_path, network, optimizer, run_id) if resume_path.exists() else 0
    )
    log.info(
        "%s on %s: %d of %d epochs completed",
        config.name.upper(),
        device,
        completed_epochs,
        options.epochs,
    )

    def load_crop(task: tuple[int, int]) -> Sample:
        rng = np.random.default_rng(task)
        left, top = rng.integers(config.image_size - config.crop_size + 1, size=2).tolist()
        sample = (
            sources[task[0]]()
            .resize(config.image_size)
            .crop(left, top, left + config.crop_size, top + config.crop_size)
        )
        return sample.flip_horizontally() if rng.random() < 0.5 else sample

    step_count = max(len(sources) // config.batch_size, _MIN_STEPS_PER_EPOCH)
    for epoch in range(completed_epochs, options.epochs):
        # Seed per epoch, so that a resumed run reproduces an uninterrupted one.
        rng = np.random.default_rng([options.seed, epoch])
        order = np.resize(rng.permutation(len(sources)), step_count * config.batch_size).tolist()
        crops = map_in_order(
            load_crop, zip(order, rng.integers(2**32, size=len(order)).tolist(), strict=True)
        )
        for group in optimizer.param_groups:
            group["lr"] = config.get_learning_rate(epoch)
        total_loss = 0.0
        for _ in show_progress(
            range(step_count), f"{config.name.upper()}, epoch {epoch + 1}", "steps"
        ):
            samples = [next(crops) for _ in range(config.batch_size)]
            pixels = torch.from_numpy(np.stack([sample.image for sample in samples])).to(device)
            loss = config.compute_loss(
                network, normalize_image(pixels.permute(0, 3, 1, 2)).contiguous(), samples
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5.0)  # DFCN's first steps can diverge
            optimizer.step()
            total_loss += loss.item()
        log.info("%s, epoch %d: loss %.4f", config.name.upper(), epoch + 1, total_loss / step_count)
        momenta = {
            MOMENTUM_PREFIX + name: optimizer.state[parameter]["momentum_buffer"]
            for name, parameter in network.named_parameters()
        }
        _save_tensors(
            resume_path, network.state_dict() | momenta, {"job": run_id, "epochs": str(epoch + 1)}
        )
    _save_tensors(weights_path, network.state_dict(), {})
    return weights_path


def _save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with write_atomically(path) as temporary_path:
        safetensors.torch.save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            temporary_path,
            metadata or None,
        )


def _restore_checkpoint(
    path: Path, network: nn.Module, optimizer: torch.optim.Optimizer, run_id: str
) -> int:
    """Load the network and optimizer state, and return the number of completed epochs."""
    state = read_state_dict(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if metadata.get("job") != run_id:
        raise MaskrtError(
            f"{path} is from training on other data or settings; pass another --checkpoints "
            "directory, and to start from this file pass it as --dsn or --dfcn"
        )
    for name, parameter in network.named_parameters():
        optimizer.state[parameter]["momentum_buffer"] = state.pop(MOMENTUM_PREFIX + name).to(
            parameter.device, copy=True
        )
    network.load_state_dict(state)
    return int(metadata["epochs"])
