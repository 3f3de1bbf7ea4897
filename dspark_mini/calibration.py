"""Making confidence mean what it says: sequential temperature scaling (STS) and its scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError

#: The temperatures that STS tries: log-spaced from 0.25 to 4, with 1 in the middle.
GRID = 2 ** (torch.arange(-32, 33, dtype=torch.float32) / 16)


@dataclass(frozen=True)
class Calibration:
    """What held-out rounds say about a drafter, slot by slot.

    Attributes:
        temperatures: Each slot's confidence logit is divided by its temperature.
        rates: How often each slot passed, given that the earlier ones did. They stand in for the
            confidence of a drafter without a confidence head, and of a request without a history.
        typical: A few rows of prefix survivals that show how much they vary.
    """

    temperatures: list[float]
    rates: list[float]
    typical: list[list[float]]

    def __post_init__(self) -> None:
        lengths = {len(self.temperatures), len(self.rates), *map(len, self.typical)}
        chances = [*self.rates, *(a for row in self.typical for a in row)]
        valid = all(0 < t < math.inf for t in self.temperatures) and all(
            0 <= a <= 1 for a in chances
        )
        if not valid or len(lengths) != 1 or not self.typical:
            raise DSparkError("A calibration needs a temperature and probabilities for each slot.")

    @staticmethod
    def guessed(block_size: int) -> "Calibration":
        """A starting point for a drafter that has not been calibrated."""
        typical = [[rate**k for k in range(1, block_size + 1)] for rate in (0.3, 0.9, 0.5, 0.7)]
        return Calibration([1.0] * block_size, [0.6] * block_size, typical)

    def first(self, slots: int) -> "Calibration":
        """The same for a shorter block."""
        typical = [row[:slots] for row in self.typical]
        return Calibration(self.temperatures[:slots], self.rates[:slots], typical)

    def apply(self, logits: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        """Calibrated confidence logits of ``shape [B, K]``. With none, each slot has its rate."""
        if logits is None:
            return torch.tensor(self.rates[: shape[1]], dtype=torch.float32).logit().expand(shape)
        return logits / logits.new_tensor(self.temperatures[: shape[1]])


def survived(accepted: Tensor, block_size: int) -> Tensor:
    """Labels ``[rounds, K]``: 1 where at least k guesses were ``accepted [rounds]``."""
    return (accepted[:, None] >= torch.arange(1, block_size + 1)).float()


def reliability(predicted: Tensor, labels: Tensor, bins: int = 20) -> tuple[Tensor, Tensor, Tensor]:
    """For each equal-width bin that is used: its count, mean prediction and mean label."""
    which = (predicted * bins).long().clamp(max=bins - 1)
    counts = which.bincount()
    used = counts > 0
    means = [which.bincount(values)[used] / counts[used] for values in (predicted, labels)]
    return counts[used], means[0], means[1]


def calibration_error(predicted: Tensor, labels: Tensor) -> float:
    """ECE: the mean gap between what was predicted and what happened, over 20 bins."""
    counts, promised, delivered = reliability(predicted, labels)
    return float((counts * (promised - delivered).abs()).sum() / counts.sum())


def fit_temperatures(logits: Tensor, labels: Tensor) -> list[float]:
    """STS: choose each slot's temperature in turn, to minimise the ECE of prefix survival.

    Args:
        logits: ``[rounds, K]`` the confidence logits z.
        labels: ``[rounds, K]`` whether each prefix was accepted.
    """
    temperatures, earlier = [], logits.new_ones(len(logits))
    for z, label in zip(logits.T, labels.T, strict=True):
        candidates = earlier * (z / GRID[:, None]).sigmoid()
        errors = [calibration_error(a, label) for a in candidates]
        best = errors.index(min(errors))
        temperatures.append(float(GRID[best]))
        earlier = candidates[best]  # frozen from here on
    return temperatures


def conditional_rates(labels: Tensor) -> list[float]:
    """How often each slot passed when it was reached. Half a count each way avoids 0 and 1."""
    passed = labels.sum(0)
    reached = torch.cat([passed.new_tensor([len(labels)]), passed[:-1]])
    return ((passed + 0.5) / (reached + 1)).tolist()
