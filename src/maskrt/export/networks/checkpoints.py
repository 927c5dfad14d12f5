"""Loads DSN and DFCN checkpoints, and exports them as a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, compute_sha256, read_bytes
from maskrt.core.manifest import Origin, Preprocessing, SalientSettings
from maskrt.export.bundling.assembly import assemble
from maskrt.export.networks.paper import DFCN, DSN, normalize_image
from maskrt.export.networks.to_onnx import to_onnx
from maskrt.export.presets.dinov2 import LABELS
from maskrt.runtime.bundle import Bundle

WORKING_SIDE = 340  # the paper's input size
MOMENTUM_PREFIX = "momentum."  # the key prefix of optimizer state in a resumable checkpoint

NetworkT = TypeVar("NetworkT", bound=nn.Module)


def read_state_dict(path: StrPath) -> dict[str, Tensor]:
    """Read a safetensors file or a pickled state dict. No code in the file is executed."""
    state: Any
    try:
        if Path(path).suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[key] for key in ("state_dict", "model") if key in state), state)
        return {key.removeprefix("module."): value.detach() for key, value in state.items()}
    except Exception as error:  # pickle's, zip's and safetensors' errors share no base class
        raise MaskrtError(
            f"cannot read {path} ({getattr(error, 'strerror', '') or type(error).__name__}); "
            "expected a .safetensors file, or a state dict of tensors saved with torch.save"
        ) from error


def load_dsn(path: StrPath) -> DSN:
    state = read_state_dict(path)
    return _load_state(DSN(5 if len(state.get("count.weight", ())) == 5 else 4), state, path)


def load_dfcn(path: StrPath) -> DFCN:
    return _load_state(DFCN(), read_state_dict(path), path)


def _load_state(network: NetworkT, state: Mapping[str, Tensor], path: StrPath) -> NetworkT:
    expected = network.state_dict()
    state = {key: value for key, value in state.items() if not key.startswith(MOMENTUM_PREFIX)}
    mismatches = {
        "missing": [key for key in expected if key not in state and "num_batches" not in key],
        "unexpected": [key for key in state if key not in expected],
        "of the wrong shape": [
            f"{key} {tuple(state[key].shape)} for {tuple(expected[key].shape)}"
            for key in expected
            if key in state and state[key].shape != expected[key].shape
        ],
        "not finite": [key for key, value in state.items() if not value.isfinite().all()],
    }
    if any(mismatches.values()):
        descriptions = (
            f"{len(keys)} {kind} ({', '.join(keys[:3])})"
            for kind, keys in mismatches.items()
            if keys
        )
        raise MaskrtError(
            f"{path} does not match {type(network).__name__}: {'; '.join(descriptions)}"
        )
    network.load_state_dict(state, strict=False)
    return network


def get_dsn_input_size(side: int) -> int:
    """Return DSN's input size for the working size `side`: 224 at the paper's 340."""
    return round(side * 224 / WORKING_SIDE)


def check_side(size: tuple[int, int] | None) -> int:
    height, width = size or (WORKING_SIDE, WORKING_SIDE)
    if height != width or not 64 <= width <= 1024:
        raise MaskrtError(
            f"MDNN requires a square input with a side from 64 to 1024, got {width}x{height}"
        )
    return width


class _CountModel(nn.Module):
    def __init__(self, dsn: DSN) -> None:
        super().__init__()
        self.dsn = dsn

    def forward(self, image: Tensor) -> Tensor:
        resized = nn.functional.interpolate(
            normalize_image(image), get_dsn_input_size(image.shape[2]), mode="bilinear"
        )
        return self.dsn(resized).softmax(dim=1)


class _SaliencyModel(nn.Module):
    def __init__(self, dfcn: DFCN) -> None:
        super().__init__()
        self.dfcn = dfcn

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self.dfcn(normalize_image(image))
        return logits.softmax(dim=1)[:, 1:], features


def _rename_input(model: onnx.ModelProto, op_type: str, index: int, name: str) -> str:
    """Rename the first input of the `op_type` node at `index`, and return `name`."""
    nodes = model.graph.node
    old_name = [node for node in nodes if node.op_type == op_type][index].input[0]
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [name if tensor_name == old_name else tensor_name for tensor_name in names]
    return name


def _mark_stage_ends(dsn: onnx.ModelProto, dfcn: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """The backbones are DSN up to its pooling and DFCN's encoder. The neck is DFCN's decoder."""
    return {
        "pre": (
            _rename_input(dsn, "Conv", 0, "dsn/pre"),
            _rename_input(dfcn, "Conv", 0, "dfcn/pre"),
        ),
        "backbone": (
            _rename_input(dsn, "ReduceMean", -1, "dsn/backbone"),
            _rename_input(dfcn, "ConvTranspose", 0, "dfcn/backbone"),
        ),
        "neck": ("features",),
    }


def import_checkpoints(dsn: StrPath, dfcn: StrPath, size: tuple[int, int] | None = None) -> Bundle:
    side = check_side(size)
    count_network = load_dsn(dsn)
    saliency_network = load_dfcn(dfcn)
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "image": torch.randint(256, (2, 3, side, side), generator=generator, dtype=torch.uint8)
    }
    dynamic_axes = {"image": {0: "batch"}}
    graphs = {
        "dsn": to_onnx(_CountModel(count_network), inputs, dynamic_axes, ["counts"]),
        "dfcn": to_onnx(
            _SaliencyModel(saliency_network), inputs, dynamic_axes, ["saliency", "features"]
        ),
    }
    return assemble(
        graphs,
        stage_ends=_mark_stage_ends(graphs["dsn"], graphs["dfcn"]),
        pipeline="mdnn",
        labels=LABELS,
        preprocessing=Preprocessing(height=side, width=side),
        origins=tuple(
            Origin(name=Path(path).name, sha256=compute_sha256(read_bytes(path)))
            for path in (dsn, dfcn)
        ),
        salient=SalientSettings(
            first_count=0 if count_network.count.out_features == 5 else 1, clustering="spectral"
        ),
    )
