"""Testing that sampled sequences follow the target's own distribution."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from scipy.stats import chisquare

from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler

Outcome = TypeVar("Outcome", bound=Hashable)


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


def goodness_of_fit(samples: Iterable[Outcome], exact: Mapping[Outcome, float]) -> float:
    """The p-value of a chi-squared test that ``samples`` were drawn from ``exact``.

    An outcome that ``exact`` rules out gives 0. The rarest outcomes share a cell, so that every
    cell expects at least 5 samples.
    """
    counts = Counter(samples)
    if any(not exact.get(outcome) for outcome in counts):
        return 0.0
    scale = counts.total() / math.fsum(exact.values())
    observed, expected = [0], [0.0]
    for outcome in sorted(exact, key=exact.__getitem__):
        if expected[-1] >= 5:
            observed.append(0)
            expected.append(0.0)
        observed[-1] += counts[outcome]
        expected[-1] += exact[outcome] * scale
    return float(chisquare(observed, expected).pvalue) if len(expected) > 1 else 1.0
