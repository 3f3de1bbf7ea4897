"""Making confidence mean what it says: sequential temperature scaling (STS) and its scores."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.sampling import Sampler

#: The temperatures that STS tries: log-spaced from 0.25 to 4, with 1 in the middle.
GRID = 2 ** (torch.arange(-32, 33, dtype=torch.float32) / 16)


def sharpness(peaks: Tensor) -> Tensor:
    """The logit of ``peaks``, q's largest probabilities, kept finite.

    It says how sure the drafter is of a slot before that slot's guess is drawn. The probability of
    the guess itself would say more, and would bias the output.
    """
    return peaks.float().logit(eps=0.01)


@dataclass(frozen=True)
class Fit:
    """At one sampling temperature, slot k's logit is head[k] z + peak[k] sharpness + bias[k]."""

    temperature: float
    head: list[float]
    peak: list[float]
    bias: list[float]

    def first(self, slots: int) -> "Fit":
        """The same for a shorter block."""
        return Fit(self.temperature, self.head[:slots], self.peak[:slots], self.bias[:slots])


@dataclass(frozen=True)
class Calibration:
    """What held-out rounds say about a drafter, slot by slot.

    Attributes:
        temperatures: STS: each slot's confidence logit is divided by its temperature.
        rates: How often each slot passed, given that the earlier ones did. They stand in for the
            confidence of a request without a history.
        typical: A few rows of prefix survivals that show how much they vary.
        fits: One for each of a few rising sampling temperatures. If there are any, they take the
            place of STS. They are ours, not the paper's.
    """

    temperatures: list[float]
    rates: list[float]
    typical: list[list[float]]
    fits: list[Fit] = field(default_factory=list)

    def __post_init__(self) -> None:
        weights = [row for fit in self.fits for row in (fit.head, fit.peak, fit.bias)]
        lengths = set(map(len, [self.temperatures, self.rates, *self.typical, *weights]))
        chances = [*self.rates, *(a for row in self.typical for a in row)]
        valid = all(0 < t < math.inf for t in self.temperatures) and all(
            0 <= a <= 1 for a in chances
        )
        if not valid or len(lengths) != 1 or not self.typical:
            raise DSparkError("A calibration needs a temperature and probabilities for each slot.")
        known = [fit.temperature for fit in self.fits]
        if known != sorted(set(known)) or not math.isfinite(sum(map(sum, [known, *weights]))):
            raise DSparkError("A calibration's fits need finite weights and rising temperatures.")

    @staticmethod
    def guessed(block_size: int) -> "Calibration":
        """A starting point for a drafter that has not been calibrated."""
        typical = [[rate**k for k in range(1, block_size + 1)] for rate in (0.3, 0.9, 0.5, 0.7)]
        return Calibration([1.0] * block_size, [0.6] * block_size, typical)

    def first(self, slots: int) -> "Calibration":
        """The same for a shorter block."""
        if slots not in self._memo:
            typical, fits = [a[:slots] for a in self.typical], [f.first(slots) for f in self.fits]
            shorter = Calibration(self.temperatures[:slots], self.rates[:slots], typical, fits)
            self._memo[slots] = shorter
        return self._memo[slots]

    def apply(self, logits: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        """Confidence logits of ``shape [B, K]`` after STS. With none, each slot has its rate."""
        if logits is None:
            return torch.tensor(self.rates[: shape[1]], dtype=torch.float32).logit().expand(shape)
        return logits / logits.new_tensor(self.temperatures[: shape[1]])

    def logits(self, head: Tensor | None, probs: Tensor, sampler: Sampler) -> Tensor:
        """The confidence logits ``[B, K]`` that the engine schedules by.

        Args:
            head: ``[B, K]`` the confidence head's logits z, if there is one.
            probs: ``[B, K, S]`` each slot's q. Only its largest value counts.
            sampler: What q was made with. Between two fits, their weights are interpolated.
        """
        # A tight filter pushes q's peak to 1, whatever the drafter thinks. So does a temperature
        # well below those that were fitted.
        top_k, top_p = (0, 1) if sampler.greedy else (sampler.top_k or 0, sampler.top_p or 1)
        covered = self.fits and sampler.temperature > self.fits[0].temperature - 0.15
        if not covered or 0 < top_k < 5 or top_p < 0.6:
            return self.apply(head, probs.shape[:2])
        key = sampler.temperature, probs.shape[1], probs.device
        if key not in self._memo:
            self._memo[key] = self._weights(key[0])[:, : key[1]].to(probs.device).unbind()
        by_head, by_peak, bias = self._memo[key]
        peaks = probs.amax(-1) * math.sqrt(top_p)  # the filter kept from top_p to all of the mass
        logits = bias.addcmul(by_peak, sharpness(peaks))
        return logits if head is None else logits.addcmul_(by_head, head.to(probs.device))

    def _weights(self, temperature: float) -> Tensor:
        """``[3, K]`` the weights of z, of the sharpness and of 1."""
        known = [fit.temperature for fit in self.fits]
        shares = [np.interp(temperature, known, one_hot) for one_hot in np.eye(len(known))]
        weights = np.tensordot(shares, [[f.head, f.peak, f.bias] for f in self.fits], 1)
        return torch.tensor(weights, dtype=torch.float32)

    @cached_property
    def _memo(self) -> dict[Any, Any]:
        """What every round would otherwise work out again."""
        return {}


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
