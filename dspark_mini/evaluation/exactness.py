"""Testing that sampled sequences follow the target's own distribution."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import brentq
from scipy.stats import chi2, chisquare, ncx2

from dspark_mini.engine.engine import Engine
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler

LEVEL = 0.001  #: An audit fails below this p-value.


@torch.inference_mode()
def sequence_probabilities(
    target: Target, prompt_ids: Sequence[int], length: int, sampler: Sampler
) -> dict[tuple[int, ...], float]:
    """The exact probability of every response of up to ``length`` tokens.

    This takes one target pass per prefix, so use a small ``top_k``.
    """
    finished = {}
    growing: list[tuple[tuple[int, ...], float]] = [((), 1.0)]
    while growing:
        prefix, chance = growing.pop()
        if len(prefix) == length or (prefix and prefix[-1] in target.stop_token_ids):
            finished[prefix] = chance
            continue
        probs = sampler.probs(target.logits(target.read([*prompt_ids, *prefix]).hidden[-1]))
        growing += [
            ((*prefix, t), chance * probs[t].item()) for t in probs.nonzero()[:, 0].tolist()
        ]
    return finished


def goodness_of_fit[Outcome: Hashable](
    samples: Iterable[Outcome], exact: Mapping[Outcome, float]
) -> float:
    """The p-value of a chi-squared test that ``samples`` were drawn from ``exact``.

    An outcome that ``exact`` rules out gives 0.
    """
    counts = Counter(samples)
    if any(not exact.get(outcome) for outcome in counts):
        return 0.0
    cells = pooled_cells(exact, counts.total())
    observed = [sum(counts[outcome] for outcome in cell) for cell in cells]
    scale = counts.total() / math.fsum(exact.values())
    expected = [scale * math.fsum(exact[outcome] for outcome in cell) for cell in cells]
    return float(chisquare(observed, expected).pvalue) if len(cells) > 1 else 1.0


def pooled_cells[Outcome: Hashable](
    exact: Mapping[Outcome, float], samples: int
) -> list[list[Outcome]]:
    """Group the rarest outcomes, so that every group expects at least 5 of the samples."""
    cells: list[list[Outcome]] = [[]]
    for outcome in sorted(exact, key=exact.__getitem__):
        if samples * sum(exact[member] for member in cells[-1]) >= 5:
            cells.append([])
        cells[-1].append(outcome)
    return cells


def detectable_bias(cells: int, samples: int, power: float = 0.9) -> float:
    """The total variation, between cells, above which the test fails with at least this power.

    A bias d has a chi-squared divergence of at least 4 d^2, whatever its shape.
    """
    if cells < 2:
        return 1.0
    critical = chi2.isf(LEVEL, cells - 1)
    needed = brentq(lambda shift: ncx2.sf(critical, cells - 1, shift) - power, 1e-6, 1e4)
    return min(1.0, math.sqrt(needed / samples) / 2)


@dataclass(frozen=True)
class Audit:
    """The result of :func:`audit`.

    Attributes:
        p_value: How often an exact decoder would fit this badly.
        detectable: The bias, in total variation, that 9 such audits in 10 would catch.
        guesses_verified: The mean per round. Near 0, the audit says little about speculation.
    """

    p_value: float
    detectable: float
    guesses_verified: float

    @property
    def passed(self) -> bool:
        """An exact decoder fails once in a thousand audits."""
        return self.p_value >= LEVEL


def audit(
    engine: Engine,
    prompt_ids: Sequence[int],
    samples: int,
    length: int = 4,
    top_k: int = 2,
    seed: int = 0,
) -> Audit:
    """Sample short responses from a real engine at temperature 1, and test their distribution.

    Load the target in float32: in 16 bits, rounding alone can change which tokens are the top k.
    """
    exact = sequence_probabilities(engine.target, prompt_ids, length, Sampler(1, top_k))
    completions = engine.generate([prompt_ids] * samples, length, 1, top_k, seed=seed)
    verified = [n for completion in completions for n in completion.verified_lengths]
    return Audit(
        goodness_of_fit((tuple(c.token_ids) for c in completions), exact),
        detectable_bias(len(pooled_cells(exact, samples)), samples),
        sum(verified) / max(1, len(verified)),
    )
