"""Muon, in a precision of our choice.

``torch.optim.Muon`` always multiplies in bfloat16. A T4 and most laptops can only emulate that,
which makes the update several times dearer than all the rest of a step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Move every singular value close to 1, by five Newton-Schulz steps in ``dtype``."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T, dtype).T
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, and scaled to suit AdamW's learning rates."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = torch.float32 if dtype == torch.float16 else dtype  # its squares underflow

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each matrix that has a gradient."""
        [group] = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.05)
            update = orthogonalise(weight.grad.lerp(momentum, 0.95), self.dtype)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)
