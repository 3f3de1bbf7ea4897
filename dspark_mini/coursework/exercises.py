"""The chapters' coding exercises, each as a solution and the inputs that it is tried on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark_mini.coursework.compare import Mismatch, call, tenths
from dspark_mini.coursework.drafting import randomised
from dspark_mini.coursework.forms import numbers
from dspark_mini.coursework.scheduling import try_rounds
from dspark_mini.coursework.task import exercise
from dspark_mini.drafters.heads import MarkovHead
from dspark_mini.model.config import ModelConfig
from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.lossy import LossyNewcomers
from dspark_mini.scheduling.prefix import rank


def chances(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Probabilities from 0.1 to 0.9, in tenths."""
    return rng.integers(1, 10, shape) / 10


def distributions(rng: np.random.Generator, *shape: int) -> Tensor:
    """Distributions along the last axis, as a tensor."""
    return torch.tensor(tenths(rng, *shape)).float()


@exercise(1, lambda rng, size: (chances(rng, size + 1).tolist(),))
def expected_gain(rates: list[float]) -> float:
    """The accepted length, for a list of rates of any length."""
    return 1 + float(np.cumprod(rates).sum())


@exercise(2, lambda rng, size: tuple(distributions(rng, 2, size + 1)))
def redraw_output(p: Tensor, q: Tensor) -> Tensor:
    """The distribution [V] of the token that comes out, for tensors p [V] and q [V]."""
    delivered = torch.minimum(p, q)
    return delivered + (1 - delivered.sum()) * p


def _try_better_q(answer: Any, rng: np.random.Generator, size: int) -> None:
    q = numbers(call(answer, shown={}))
    if q.shape != (2,) or not (q.min() >= 0 and abs(q.sum() - 1) < 1e-4):
        raise Mismatch("It needs two probabilities that sum to 1.", {"got": q})
    if (rate := q @ [0.7, 0.3]) < 0.58 + 1e-6:
        shown = {"q": q, "expected": "over 0.58", "got": rate}
        raise Mismatch("The second guess does not pass often enough.", shown)


@exercise(3, trial=_try_better_q)
def better_q() -> list[float]:
    """Two probabilities, for "course" and "problem". Any pair that beats 0.58 will do."""
    return [1.0, 0.0]


def _sizes(rng: np.random.Generator, size: int) -> tuple[ModelConfig, int, int]:
    width, inner, kv_heads, group, head_dim, layers, outputs = rng.integers(1, 4 * size, 7).tolist()
    config = ModelConfig("qwen3", 99, width, inner, 9, group * kv_heads, kv_heads, 2 * head_dim, 64)
    return config, layers, outputs


@exercise(4, _sizes)
def weights_read(c: ModelConfig, layers: int, outputs: int) -> int:
    """The weights in the matrices of `layers` layers, and of an output matrix of `outputs` rows.

    `c` has hidden_size, intermediate_size, head_dim, num_attention_heads and num_key_value_heads.
    """
    attention_rows = 2 * (c.num_attention_heads + c.num_key_value_heads) * c.head_dim
    return c.hidden_size * (layers * (attention_rows + 3 * c.intermediate_size) + outputs)


def _vocabulary(rng: np.random.Generator, size: int) -> tuple[Tensor, Tensor]:
    return distributions(rng, size + 3), torch.tensor(rng.permutation(size + 3)[: size + 1])


@exercise(5, _vocabulary)
def ceiling(p: Tensor, allowed: Tensor) -> Tensor:
    """The highest acceptance rate, for a tensor p [V] and a tensor of allowed token ids."""
    return p[allowed].sum()


@exercise(6, lambda rng, size: (randomised(MarkovHead(size + 2, size + 1, 2, 1), rng),))
def full_table(head: MarkovHead) -> Tensor:
    """The biases [inputs, outputs] of a MarkovHead, with a row for each previous token."""
    return head.markov_w1.weight @ head.markov_w2.weight.T


@exercise(7, lambda rng, size: (chances(rng, size + 1).cumprod().tolist(),))
def conditional(survival: list[float]) -> list[float]:
    """The rate of each position given the earlier ones, from a list of prefix survivals."""
    return [now / before for before, now in zip([1, *survival], survival, strict=False)]


@exercise(8, lambda rng, size: (chances(rng, size + 2).tolist(), int(rng.integers(size + 3))))
def expected_tokens(confidence: list[float], length: int) -> float:
    """The tokens that a round expects, for a list of confidences and a length that may be 0."""
    return 1 + float(np.cumprod(confidence[:length]).sum())


def _try_top_lengths(answer: Any, rng: np.random.Generator, size: int) -> None:
    confidence, budget = chances(rng, size + 1, 3), int(rng.integers(3 * size + 3))
    shown = {"confidence": confidence, "budget": budget}
    best = np.array(top_lengths(confidence, budget))
    got = numbers(call(answer, confidence.copy(), budget, shown=shown))

    def kept(lengths: np.ndarray) -> float:
        return confidence.cumprod(1)[np.arange(3) < lengths[:, None]].sum()

    spent = got.shape == best.shape and np.isin(got, range(4)).all() and got.sum() == budget
    if not spent or kept(got) < kept(best) - 1e-9:
        why = "These lengths do not spend the budget on the highest survivals."
        raise Mismatch(why, shown | {"expected": best, "got": got})


@exercise(9, trial=_try_top_lengths, needs=["rank"])
def top_lengths(confidence: np.ndarray, budget: int) -> list[int]:
    """A length for each row of the array confidence [B, K]. Break ties as you like."""
    _, rows = rank(range(len(confidence)), confidence)
    return np.bincount(rows[:budget], minlength=len(confidence)).tolist()


@exercise(10, lambda rng, size: (rng.integers(3, 10, (size + 1, size + 2)) / 10 + 0.001,))
def running_mean_lengths(confidence: np.ndarray) -> list[int]:
    """A length for each row of the array confidence [B, K]. A mean must be over 0.6."""
    means = confidence.cumsum(1) / np.arange(1, confidence.shape[1] + 1)
    return (means > 0.6).cumprod(1).sum(1).tolist()


def _try_eager_scheduler(answer: Any, rng: np.random.Generator, size: int) -> None:
    try_rounds(answer, eager_scheduler, rng, size)


@exercise(11, trial=_try_eager_scheduler, needs=["AsyncScheduler"])
def eager_scheduler(costs: Costs, prior: list[float]) -> LossyNewcomers:
    """An AsyncScheduler of lag 2, but a request with no old confidences gets today's."""
    return LossyNewcomers(costs, prior)


def _two_rounds(rng: np.random.Generator, size: int) -> tuple[tuple[float, ...], ...]:
    plain, added = sorted(rng.integers(10, 20, 2), reverse=True), sorted(rng.choice(13, 2, False))
    times = np.transpose([plain, added]) @ (rng.integers(1, 9, 2) / 2)
    return tuple(map(tuple, np.transpose([plain, added, times]).tolist()))


@exercise(12, _two_rounds)
def factors(first: tuple[float, ...], second: tuple[float, ...]) -> list[float]:
    """The factors of the plain part and of the added part, from two (plain, added, time)."""
    both = np.array([first, second], dtype=float)
    return np.linalg.solve(both[:, :2], both[:, 2]).tolist()


@exercise(13, lambda rng, size: (rng.integers(3, size=3 * size + 1).tolist(),))
def follower_counts(sequence: list[int]) -> list[int]:
    """For the tokens 0, 1 and 2: how often each has followed the sequence's last token so far."""
    pairs = list(zip(sequence, sequence[1:], strict=False))
    return [pairs.count((sequence[-1], token)) for token in range(3)]
