"""The Muon optimizer (Jordan and others, 2024) for convolution kernels.

torch.optim.Muon accepts only matrices, and computes in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_MIN_ROW_COUNT = 16  # output layers have fewer, and use AdamW


def select_matrices(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the kernels and matrices that are large enough for Muon."""
    return [values for values in parameters if values.ndim > 1 and len(values) >= _MIN_ROW_COUNT]


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the RMS of AdamW's, so both take the same learning rate."""

    def __init__(
        self, kernels: Iterable[Tensor], learning_rate: float, weight_decay: float
    ) -> None:
        defaults = {"lr": learning_rate, "weight_decay": weight_decay, "momentum": 0.9}
        super().__init__(kernels, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                gradient = kernel.grad.flatten(1)
                average = self.state[kernel].setdefault("average", torch.zeros_like(gradient))
                average.lerp_(gradient, 1 - group["momentum"])
                update = orthogonalize(gradient.lerp(average, group["momentum"]))
                step_size = group["lr"] * 0.2 * max(update.shape) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=step_size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with all of its singular values moved near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
