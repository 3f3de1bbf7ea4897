"""The trials of chapters 8 to 11: STS, Algorithm 1 and the asynchronous budget."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dspark_mini.calibration import GRID, calibration_error, fit_temperatures
from dspark_mini.coursework import forms
from dspark_mini.coursework.compare import Mismatch, agree, call
from dspark_mini.coursework.task import assignment
from dspark_mini.scheduling.asynchronous import AsyncScheduler, best_budget
from dspark_mini.scheduling.prefix import PrefixScheduler, rank, throughput


@dataclass(frozen=True)
class Stairs:
    """Costs in which a round, a drafted slot and a started group of tokens each have a price."""

    round_ms: float
    ms_per_slot: float
    ms_per_group: float
    tokens_per_group: int

    def seconds(self, requests: int, slots: int, guesses: ArrayLike) -> np.ndarray:
        """The time of a round."""
        groups = np.ceil((requests + np.asarray(guesses)) / self.tokens_per_group)
        return (self.round_ms + self.ms_per_slot * slots + self.ms_per_group * groups) / 1000


def stairs(rng: np.random.Generator) -> Stairs:
    """Costs whose throughputs tie only where a guess is both free and hopeless."""
    prices = rng.uniform([1, 0, 1], [9, 1, 9]).round(4).tolist()
    return Stairs(prices[0], prices[1], prices[2], int(rng.integers(1, 5)))


def quarters(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Confidences whose products are exact, so that ties are ties in any arithmetic."""
    return rng.choice([0, 0.25, 0.5, 0.75, 1], shape, p=[0.1, 0.1, 0.2, 0.3, 0.3])


def _within(limit: int, values: ArrayLike) -> bool:
    array = np.asarray(values)
    return bool(array.min() >= 0 and array.max() <= limit)


@assignment(fit_temperatures, forms.plain_floats, cases=8)
def try_fit_temperatures(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Any temperature that does as well as the best will do, given the answer's earlier ones."""
    rounds, slots = [5, 20, 100, 200][size - 1], 2 + size // 3
    true = 1 + rng.normal(size=(rounds, slots))
    labels = torch.tensor((rng.logistic(size=true.shape) < true).cumprod(1)).float()
    logits = torch.tensor((true * rng.choice([0.4, 2.5], slots)).round(2)).float()
    shown = {"logits": logits, "labels": labels}
    got = call(answer, logits.clone(), labels.clone(), shown=shown)
    if np.shape(got) != (slots,) or not all(0 < t < np.inf for t in got):
        raise Mismatch(f"It needs {slots} temperatures above 0.", shown | {"got": got}, False)
    earlier = torch.ones(rounds)
    for slot, (z, label, chosen) in enumerate(zip(logits.T, labels.T, got, strict=True), 1):
        errors = np.array([calibration_error(earlier * (z / t).sigmoid(), label) for t in GRID])
        on_grid = np.isclose(GRID, chosen, rtol=1e-4)
        if not (errors[on_grid] < errors.min() + 1e-5).any():
            why = f"Slot {slot}'s temperature is not the one in GRID with the lowest ECE."
            both = {"expected": fit_temperatures(logits, labels), "got": got}
            raise Mismatch(why, shown | both)
        earlier = earlier * (z / chosen).sigmoid()


@assignment(rank, forms.pair(forms.array, forms.integer_array))
def try_rank(answer: Any, rng: np.random.Generator, size: int) -> None:
    """With many ties, and with request ids that are not the rows' numbers."""
    ids, confidence = (
        rng.permutation(9)[: size + 1].tolist(),
        quarters(rng, size + 1, 2 + size // 2),
    )

    def sane(result: Any) -> bool:
        return sorted(result[1]) == sorted([*range(len(ids))] * confidence.shape[1])

    agree(answer, rank, ids, confidence, sane=sane)


@assignment(throughput, forms.array)
def try_throughput(answer: Any, rng: np.random.Generator, size: int) -> None:
    """The costs depend on the requests, the slots and the guesses."""
    survival, _ = rank(range(size), quarters(rng, size, int(rng.integers(2, 4))))
    agree(answer, throughput, survival, size, stairs(rng))


@assignment(PrefixScheduler, {"choose": forms.plain_integers}, cases=240)
def try_prefix_scheduler(answer: Any, rng: np.random.Generator, size: int) -> None:
    """On stairs, where the first peak is often not the highest."""
    costs, ids = stairs(rng), rng.permutation(9)[:size].tolist()
    both = answer(costs).choose, PrefixScheduler(costs).choose
    confidence = quarters(rng, size, 3)
    agree(*both, ids, confidence, sane=partial(_within, 3), context={"costs": costs})


@assignment(best_budget, forms.plain_integers, cases=160)
def try_best_budget(answer: Any, rng: np.random.Generator, size: int) -> None:
    """On stairs, where hopeless guesses can be free."""
    confidence = quarters(rng, size, 3)

    def sane(budget: Any) -> bool:
        return isinstance(budget, int) and _within(confidence.size, budget)

    agree(answer, best_budget, confidence, stairs(rng), sane=sane)


@assignment(AsyncScheduler, {"choose": forms.plain_integers})
def try_async_scheduler(answer: Any, rng: np.random.Generator, size: int) -> None:
    """With lags of one to three rounds."""
    lag = int(rng.integers(1, 4))
    try_rounds(partial(answer, lag=lag), partial(AsyncScheduler, lag=lag), rng, size)


def try_rounds(make: Any, make_reference: Any, rng: np.random.Generator, size: int) -> None:
    """Two schedulers must agree while requests come and go, and drafts change in length."""
    costs, prior = stairs(rng), quarters(rng, 3).tolist()
    reference = make_reference(costs, prior)
    earlier: list[dict[int, np.ndarray]] = []
    context: dict[str, Any] = {"costs": costs, "prior": prior, "lag": reference.lag}
    theirs = call(make, costs, prior, shown=context)
    context["earlier rounds"] = earlier
    for _ in range(reference.lag + 1 + size):
        ids = rng.permutation(size + size // 2)[: rng.integers(max(1, size - 1), size + 1)].tolist()
        slots = 3 if size < 3 else int(rng.integers(1, 4))
        confidence = quarters(rng, len(ids), slots)
        both = theirs.choose, reference.choose
        agree(*both, ids, confidence, sane=partial(_within, slots), context=context)
        earlier.append(dict(zip(ids, confidence, strict=True)))
