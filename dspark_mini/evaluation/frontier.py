"""Throughput against load for every way of scheduling one drafter."""

from collections.abc import Sequence
from itertools import cycle, islice, zip_longest

import numpy as np
import pandas as pd

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.engine.profile import cost_table
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.load import load_test
from dspark_mini.evaluation.simulate import simulate
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.scheduling.static import FixedLength

POLICIES = ("plain", "1", "fixed", "prefix", "async", "default")


def policy_engine(policy: str, target: Target, drafter: Drafter, max_batch: int) -> Engine:
    """An engine for ``"plain"``, ``"default"``, a scheduler's name, or a fixed length in digits."""
    if policy == "plain":
        return Engine(target, max_batch=max_batch)
    scheduler = FixedLength(int(policy)) if policy.isdecimal() else policy
    return Engine(target, drafter, None if policy == "default" else scheduler, max_batch)


def mixed(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """``count`` prompts that take the domains in turn, starting over if there are too few."""
    domains = dict.fromkeys(prompt.domain for prompt in prompts)
    turns = zip_longest(*([p for p in prompts if p.domain == domain] for domain in domains))
    return list(islice(cycle(p for turn in turns for p in turn if p), count))


def frontier(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Prompt],
    concurrency: int,
    policies: Sequence[str] = POLICIES,
    arrivals: Sequence[float] | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    replay: tuple[np.ndarray, np.ndarray] | None = None,
) -> pd.DataFrame:
    """One row for each policy, with the summary of its load test.

    Given the confidences and accepted counts of recorded rounds to ``replay``, it adds the
    throughput that the simulator predicts from them and from the cost table.
    """
    engines = {name: policy_engine(name, target, drafter, concurrency) for name in policies}
    results = load_test(engines, prompts, arrivals, max_new_tokens, temperature, seed)
    if any(result.steps.prefill.all() for result in results.values()):
        raise DSparkError("Every response ended at its first token, so there is no round to time.")
    prompt_tokens = round(np.mean([len(target.encode(p)) for p in prompts]))
    rows = []
    for name, engine in engines.items():
        row = {"concurrency": concurrency, "policy": name, **results[name].summary()}
        if replay is not None:
            scheduler = engine.scheduler if engine.drafter else None
            confidence, accepted = replay
            workload = concurrency, len(prompts), arrivals, prompt_tokens, max_new_tokens
            result = simulate(
                confidence, accepted, scheduler, cost_table(target, drafter), *workload
            )
            row["simulated"] = result.summary()["throughput"]
        rows.append(row)
    return pd.DataFrame(rows)
