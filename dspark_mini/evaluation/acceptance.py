"""Accepted length: how many tokens a round gains, with intervals over prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt

RESAMPLES = 2000
Estimate = tuple[float, Any]  #: A value, and its bootstrap samples.


def accepted_length(completions: Sequence[Completion]) -> float:
    """Tokens gained per round, pooling all rounds. The token from prefill does not count."""
    lengths = [length for completion in completions for length in completion.round_lengths]
    return sum(lengths) / len(lengths) if lengths else float("nan")


def resampled_ratio(top: Sequence[float], bottom: Sequence[float], seed: int = 0) -> np.ndarray:
    """Bootstrap sum(top) / sum(bottom), redrawing whole prompts, whose rounds are correlated."""
    rng, pairs = np.random.default_rng(seed), np.array([top, bottom], dtype=float).T
    sums = np.array([rng.choice(pairs, len(pairs)).sum(0) for _ in range(RESAMPLES)])
    return sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], np.nan)


def interval(samples: np.ndarray) -> dict[str, float]:
    """The central 95% of bootstrap samples."""
    low, high = pd.Series(samples).quantile([0.025, 0.975])
    return {"low": float(low), "high": float(high)}


def ratio_of(name: str, top: Estimate, bottom: Estimate) -> dict[str, float]:
    """The ratio of two values and its 95% interval, from samples with the same redrawn prompts."""
    ends = interval(top[1] / bottom[1])
    return {name: top[0] / bottom[0], **{f"{name}_{end}": x for end, x in ends.items()}}


def loops(token_ids: Sequence[int]) -> bool:
    """Whether over 30% of a response's 8-grams are repeats. Such text flatters any drafter."""
    grams = [tuple(token_ids[i : i + 8]) for i in range(len(token_ids) - 7)]
    return len(set(grams)) < 0.7 * len(grams)


def by_domain(prompts: Sequence[Prompt], completions: Sequence[Completion]) -> pd.DataFrame:
    """Accepted length in each domain, then their unweighted ``mean``, with 95% intervals.

    Responses that ended at their first token had no round, and are left out. The mean is the last
    row, and is called ``mean of all`` if a domain has its name.
    """
    groups: dict[str, list[Completion]] = {}
    for prompt, completion in zip(prompts, completions, strict=True):
        if completion.rounds:
            groups.setdefault(prompt.domain, []).append(completion)
    if not groups:
        raise DSparkError("Every response ended at its first token, so there is no round to score.")

    rows, samples = [], []
    for seed, (domain, group) in enumerate(groups.items()):
        rounds = [len(c.rounds) for c in group]
        samples.append(resampled_ratio([sum(c.round_lengths) for c in group], rounds, seed))
        row = {"domain": domain, "prompts": len(group), "rounds": sum(rounds)}
        row |= {"accepted_length": accepted_length(group), **interval(samples[-1])}
        rows.append(row | {"looping": np.mean([loops(c.token_ids) for c in group])})
    table = pd.DataFrame(rows)
    label = "mean"
    while label in groups:
        label += " of all"
    mean = {"domain": label, **table[["prompts", "rounds"]].sum()}
    mean |= {**table[["accepted_length", "looping"]].mean(), **interval(np.mean(samples, 0))}
    return pd.DataFrame([*rows, mean])


def by_position(completions: Sequence[Completion]) -> pd.DataFrame:
    """By draft position k: prefix ``survival``, and acceptance ``conditional`` on reaching k.

    ``low`` and ``high`` are the 95% interval of the latter, over prompts.
    """
    rounds = pd.DataFrame(
        [(i, r.accepted, len(r.guesses)) for i, c in enumerate(completions) for r in c.rounds],
        columns=["prompt", "accepted", "verified"],
    )
    rows = []
    for k in range(1, rounds.verified.max() + 1):
        passed, offered = rounds.accepted >= k, rounds.verified >= k
        reached = offered & (rounds.accepted >= k - 1)
        conditional = passed.sum() / reached.sum() if reached.any() else np.nan
        counts = (flags.groupby(rounds.prompt).sum() for flags in (passed, reached))
        row = {"position": k, "survival": passed.sum() / offered.sum(), "conditional": conditional}
        rows.append(row | interval(resampled_ratio(*counts)))
    return pd.DataFrame(rows)


def full_block_run(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    progress: bool = False,
) -> list[Completion]:
    """Decode every prompt, verifying whole blocks, as the paper's offline evaluation does."""
    engine, finished = Engine(target, drafter, "fixed", max_batch=16, overrun=True), {}
    stream = engine.stream(prompts, max_new_tokens, temperature, seed=seed)
    with progress_bar("decoding", len(prompts), "prompt", progress) as bar:
        for index, completion in stream:
            if completion.finish_reason:
                finished[index] = completion
                bar.update()
    return [finished[index] for index in range(len(prompts))]
