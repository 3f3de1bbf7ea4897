"""Throughput against load for every way of scheduling a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dspark_mini.calibration import Calibration
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.defaults import NAMES, default_scheduler
from dspark_mini.engine.engine import Engine
from dspark_mini.engine.profile import cost_table, read_table
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import interval, ratio_of
from dspark_mini.evaluation.confidence import record_rounds, replay_of
from dspark_mini.evaluation.load import load_test
from dspark_mini.evaluation.same_text import Script, write_scripts
from dspark_mini.evaluation.simulate import simulate
from dspark_mini.evaluation.speed import timed, transformers_decoders
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.static import FixedLength

POLICIES = ("plain", "1", "fixed", "prefix", "async", "default")


def check_policies(policies: Sequence[str]) -> None:
    """Refuse what :meth:`Frontier.at` would not understand."""
    named = ("plain", "default", "best", "transformers", *NAMES)
    for policy in policies:
        if policy.endswith(".json"):
            read_table(Path(policy))
        elif policy not in named and not policy.isdecimal():
            raise DSparkError(
                f"A policy is {', '.join(named)}, a length or a cost table's file, not {policy!r}."
            )


def policy_engine(policy: str, target: Target, drafter: Drafter, max_batch: int) -> Engine:
    """An engine for ``"plain"``, ``"default"``, a scheduler's name, or a fixed length in digits.

    The path of a cost table gives the default scheduler with that table.
    """
    if policy == "plain":
        return Engine(target, max_batch=max_batch)
    scheduler: Any = FixedLength(int(policy)) if policy.isdecimal() else policy
    if policy.endswith(".json"):
        scheduler = default_scheduler(read_table(Path(policy)), _calibration(drafter))
    return Engine(target, drafter, None if policy == "default" else scheduler, max_batch)


def mixed(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """``count`` prompts that take the domains in turn, starting over if there are too few."""
    domains = dict.fromkeys(prompt.domain for prompt in prompts)
    turns = zip_longest(*([p for p in prompts if p.domain == domain] for domain in domains))
    return list(islice(cycle(p for turn in turns for p in turn if p), count))


def fixed_speeds(survival: Sequence[float], requests: int, costs: Costs) -> np.ndarray:
    """The tokens per second to expect of the lengths 0 to K, given each slot's mean survival."""
    seconds = [costs.seconds(requests, k, requests * k) for k in range(len(survival) + 1)]
    return requests * np.cumsum([1, *survival]) / seconds


@dataclass
class Frontier:
    """Load tests of several policies on the same prompts, at any load.

    Attributes:
        target: The target.
        drafters: The first gets every policy. The others run beside it, with their default.
        prompts: Requests take their domains in turn.
        max_new_tokens: The longest response.
        temperature: 0 is greedy.
        seed: Fixes the text.
        same_text: Whether every policy writes the same text, or each samples its own.
        simulated: Whether to add the throughput that the simulator predicts for the first drafter.
    """

    target: Target
    drafters: Mapping[str, Drafter]
    prompts: Sequence[Prompt]
    max_new_tokens: int = 128
    temperature: float = 0.7
    seed: int = 0
    same_text: bool = True
    simulated: bool = False
    _scripts: list[Script] = field(default_factory=list, init=False)

    def at(
        self,
        concurrency: int,
        policies: Sequence[str] = POLICIES,
        requests: int = 24,
        arrivals: Sequence[float] | None = None,
    ) -> pd.DataFrame:
        """A row for each policy, with the summary of its load test.

        ``"best"`` stands for the two fixed lengths that the cost table expects to be fastest, and
        ``"transformers"`` for one batch of its ``generate``. With a full batch, throughputs get 95%
        intervals, and ratios to ``plain``, to the best ``fixed`` length and to ``transformers``.
        """
        (first, drafter), *others = self.drafters.items()
        rivals = [(first, name) for policy in policies for name in self._named(policy, concurrency)]
        rivals += [(name, "default") for name, _ in others]
        engines = {
            (name, policy): policy_engine(policy, self.target, self.drafters[name], concurrency)
            for name, policy in rivals
            if policy != "transformers"
        }
        work = self._work(max(requests, concurrency) if arrivals is None else len(arrivals))
        results = load_test(engines, work, arrivals, *self._sampling)
        if any(result.steps.prefill.all() for result in results.values()):
            raise DSparkError("Every response ended at its first token, so no round was timed.")

        rows = {key: result.summary() for key, result in results.items()}
        for key in [key for key in rows if self.simulated and key[0] == first]:
            scheduler = engines[key].scheduler if engines[key].drafter else None
            tokens = round(np.mean([len(self.target.encode(p)) for p in self._mixed(len(work))]))
            sizes = concurrency, len(work), arrivals, tokens, self.max_new_tokens
            (confidence, accepted), costs = self._replay, cost_table(self.target, drafter)
            result = simulate(confidence, accepted, scheduler, costs, *sizes)
            rows[key]["simulated"] = result.summary()["throughput"]
        if "transformers" in policies:
            rows[first, "transformers"] = {"throughput": self._transformers(concurrency)}
        if arrivals is None:
            samples = {key: r.resampled(seed) for seed, (key, r) in enumerate(results.items(), 1)}
            _add_ratios(rows, samples, first)
        labels = ({"concurrency": concurrency, "drafter": d, "policy": p} for d, p in rows)
        return pd.DataFrame(label | row for label, row in zip(labels, rows.values(), strict=True))

    @property
    def _sampling(self) -> tuple[int, float, int]:
        return self.max_new_tokens, self.temperature, self.seed

    def _mixed(self, count: int) -> list[Prompt]:
        return mixed(self.prompts, count)

    def _work(self, count: int) -> Sequence[Any]:
        """``count`` prompts or scripts. Scripts that were written for another load serve again."""
        if not self.same_text:
            return self._mixed(count)
        if (known := len(self._scripts)) < count:
            settings = self.max_new_tokens, self.temperature, self.seed + 2 * known
            self._scripts += write_scripts(self.target, self._mixed(count)[known:], *settings)
        if not self._scripts:
            raise DSparkError("Every response ended at its first token, so no round was timed.")
        return list(islice(cycle(self._scripts), count))

    def _named(self, policy: str, concurrency: int) -> list[str]:
        if policy != "best":
            return [policy]
        drafter = next(iter(self.drafters.values()))
        survival = np.cumprod(_calibration(drafter).rates).tolist()
        speeds = fixed_speeds(survival, concurrency, cost_table(self.target, drafter))
        return [str(k + 1) for k in sorted(np.argsort(speeds[1:])[-2:])]

    @cached_property
    def _replay(self) -> tuple[np.ndarray, np.ndarray]:
        drafter, settings = next(iter(self.drafters.values())), self._sampling[:2]
        rounds = record_rounds(
            drafter, self._mixed(48), *settings, self.seed + 1, target=self.target
        )
        return replay_of(drafter, rounds)

    def _transformers(self, concurrency: int) -> float:
        decode = transformers_decoders(self.target)["transformers"]
        batch = [self.target.encode(prompt) for prompt in self._mixed(concurrency)]
        decode(batch, 2, self.temperature, self.seed)  # warm up
        (tokens, _), seconds = timed(partial(decode, batch, *self._sampling), self.target.device)
        return tokens / seconds


def _calibration(drafter: Drafter) -> Calibration:
    return drafter.calibration or Calibration.guessed(drafter.block_size)


def _add_ratios(
    rows: dict[Any, dict[str, float]], samples: Mapping[Any, np.ndarray], first: str
) -> None:
    """Give each throughput an interval, and compare it with those of the baselines that ran."""
    speeds = {key: row["throughput"] for key, row in rows.items()}
    fixed = [key for key in rows if key[1] in ("plain", "fixed") or key[1].isdecimal()]
    baselines = {"plain": (first, "plain"), "transformers": (first, "transformers")}
    if fixed not in ([], [baselines["plain"]]):
        baselines["fixed"] = max(fixed, key=speeds.__getitem__)
    for key in samples:
        rows[key] |= interval(samples[key])
        for name, other in baselines.items():
            if other in rows and (name != "fixed" or key[0] == first):
                theirs = speeds[other], samples.get(other, speeds[other])
                rows[key] |= ratio_of(f"against_{name}", (speeds[key], samples[key]), theirs)
