"""Muon, in a precision of our choice.

``torch.optim.Muon`` always multiplies in bfloat16. A T4 and most laptops can only emulate that,
which makes the update several times dearer than all the rest of a step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

#: A step maps each singular value s to a s + b s^3 + c s^5. Each row is the best uniform fit to 1
#: over the range that the row before leaves, so four steps take 0.0025 to 1 into 0.72 to 1.28.
STEPS = (
    (7.5011, -20.9483, 15.0591),
    (4.1208, -3.473, 0.7535),
    (3.7966, -3.0938, 0.6638),
    (2.6499, -1.9365, 0.4349),
)


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Move every singular value close to 1, by Newton-Schulz steps in ``dtype``."""
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    tall = len(matrix) > matrix.shape[1]
    if dtype == torch.float32:
        turn = _whole_turn(matrix.T @ matrix if tall else matrix @ matrix.T)
        return matrix @ turn.T if tall else turn @ matrix
    for a, b, c in STEPS:  # addmm sums in float32 and rounds once, which float16 needs
        gram = matrix.T @ matrix if tall else matrix @ matrix.T
        turn = gram.addmm(gram, gram, beta=b, alpha=c)
        matrix = matrix.addmm(*((matrix, turn) if tall else (turn, matrix)), beta=a)
    return matrix


def _whole_turn(gram: Tensor) -> Tensor:
    """One matrix that does all the steps to X, from ``gram`` = X X^T alone.

    That saves most of the work if X is long. It squares the singular values, so 16 bits won't do.
    """
    turns: list[Tensor] = []
    for a, b, c in STEPS:
        gram = turns[-1] @ gram @ turns[-1] if turns else gram
        turns.append(gram.addmm(gram, gram, beta=b, alpha=c))
        turns[-1].diagonal().add_(a)
    return torch.linalg.multi_dot(turns[::-1])


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, and scaled to suit AdamW's learning rates.

    A matrix is cut lengthwise into ``strips``, each orthogonalised alone, which divides the work.
    """

    def __init__(
        self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype, strips: int = 1
    ) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype, self.strips = dtype, strips

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each matrix that has a gradient."""
        [group] = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum_buffer"].lerp_(weight.grad, 0.05)
            emulated = weight.is_cpu and self.dtype == torch.float16
            dtype = torch.float32 if emulated else self.dtype
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            rate = group["lr"] * 0.2 * max(weight.shape) ** 0.5
            across = int(len(weight) > weight.shape[1])  # the shorter axis
            parts = (x.chunk(self.strips, across) for x in (weight, weight.grad, momentum))
            for strip, gradient, mean in zip(*parts, strict=True):
                strip.sub_(orthogonalise(gradient.lerp(mean, 0.95), dtype), alpha=rate)
