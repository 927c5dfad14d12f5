"""Describes and projects the taps that a head reads, in training and in the exported graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.core.manifest import Tap


class Probe(NamedTuple):
    """The sampling parameters of one tap."""

    tap: Tap
    grid: int  # samples along a side; 1 is the cell that holds the box's centre
    rank: int  # channels kept in the cache
    width: int  # channels after the head's own projection


class Reducer(NamedTuple):
    """A fixed projection of a tap's channels to the cached channels: x @ matrix + offset."""

    matrix: Tensor
    offset: Tensor


def fold_projections(
    reducers: Sequence[Reducer], projections: nn.ModuleList
) -> tuple[nn.ParameterList, nn.ParameterList]:
    """Compose each tap's reducer and learned projection into one matrix and one offset."""
    pairs = list(zip(reducers, projections.parameters(), strict=True))
    matrices = nn.ParameterList(reducer.matrix @ learned.T for reducer, learned in pairs)
    return matrices, nn.ParameterList(reducer.offset @ learned.T for reducer, learned in pairs)


def drop_channels(x: Tensor, probability: float) -> Tensor:
    """Dropout of whole channels of (N, H, W, C) maps."""
    return x * functional.dropout(torch.ones_like(x[:, :1, :1]), probability)
