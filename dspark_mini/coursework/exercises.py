"""The chapters' coding exercises, each as a solution and the inputs that it is tried on."""

import numpy as np
import torch
from torch import Tensor

from dspark_mini.coursework.compare import tenths
from dspark_mini.coursework.task import exercise


def chances(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Probabilities from 0.1 to 0.9, in tenths."""
    return rng.integers(1, 10, shape) / 10


def distributions(rng: np.random.Generator, *shape: int) -> Tensor:
    """Distributions along the last axis, as a tensor."""
    return torch.tensor(tenths(rng, *shape)).float()


@exercise(2, lambda rng, size: tuple(distributions(rng, 2, size + 1)))
def redraw_output(p: Tensor, q: Tensor) -> Tensor:
    """The distribution [V] of the token that comes out, for tensors p [V] and q [V]."""
    delivered = torch.minimum(p, q)
    return delivered + (1 - delivered.sum()) * p


@exercise(7, lambda rng, size: (chances(rng, size + 1).cumprod().tolist(),))
def conditional(survival: list[float]) -> list[float]:
    """The rate of each position given the earlier ones, from a list of prefix survivals."""
    return [now / before for before, now in zip([1, *survival], survival, strict=False)]
