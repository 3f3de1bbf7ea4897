"""Schedulers under load: the paper's Figures 7 and 8, and the questions that it left open."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from dspark_mini.calibration import Calibration
from dspark_mini.decode import begin
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.confidence import record_rounds, replay_of
from dspark_mini.evaluation.frontier import Frontier, mixed
from dspark_mini.evaluation.load import LoadResult, burst_arrivals, load_test
from dspark_mini.evaluation.simulate import simulate
from dspark_mini.experiments.study import Study, Tables
from dspark_mini.experiments.timing import lengthened
from dspark_mini.progress import each
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.asynchronous import AsyncScheduler
from dspark_mini.scheduling.costs import Curve
from dspark_mini.scheduling.lossy import LossyGlobalSearch
from dspark_mini.scheduling.protocol import fresh

LEVELS = (1, 2, 4, 8, 16, 32, 64)
POLICIES = ("plain", "1", "best", "fixed", "prefix", "async", "default")
LAGS, SEEDS = (1, 2, 4), 3


def load(study: Study) -> Tables:
    """``dspark load --simulate`` with every policy at every concurrency, one part at a time."""
    drafters, sizes = {"dspark": study.drafter("dspark")}, (study.max_new_tokens, 0.7, study.seed)
    frontier = Frontier(study.target, drafters, study.prompts, *sizes, simulated=True)
    parts = [study.part(n, frontier.at, n, POLICIES, 18) for n in each(LEVELS, "load")]
    return {"load": pd.concat(parts)}


def lag(study: Study) -> Tables:
    """The asynchronous scheduler at each lag, at steady load and in bursts, with three seeds.

    The engine runs at 8 requests. The simulator also tries a GPU-like staircase, and a lag of 0,
    which is the lossy global search and only a bound.
    """
    drafter, replay = study.drafter("dspark"), _replay(study)
    prior = (drafter.calibration or Calibration.guessed(drafter.block_size)).rates
    table: Any = Engine(study.target, drafter, "prefix").scheduler
    stairs = Curve([1000 / (10 + 2.5 * np.ceil(tokens / 64)) for tokens in range(1, 1025)])
    settings = {"engine": (table.costs, 8), "table": (table.costs, 8), "stairs": (stairs, 96)}

    def measure(setting: str, work: str, seed: int) -> pd.DataFrame:
        costs, rows = settings[setting]
        count = 2 * rows if setting == "engine" else max(96, 3 * rows)
        arrivals = burst_arrivals(count, rows, every=1e6) if work == "bursts" else None
        schedulers: dict[Any, Any] = {n: AsyncScheduler(costs, prior, n) for n in LAGS}
        results: dict[Any, LoadResult]
        if setting == "engine":
            engines = {n: Engine(study.target, drafter, s, rows) for n, s in schedulers.items()}
            prompts = mixed(study.prompts, count)
            results = load_test(engines, prompts, arrivals, study.max_new_tokens, seed=seed)
        else:
            sizes: dict[str, Any] = {"response_tokens": study.max_new_tokens, "seed": seed}
            results = {
                n: simulate(*replay, scheduler, costs, rows, count, arrivals, **sizes)
                for n, scheduler in ({0: LossyGlobalSearch(costs)} | schedulers).items()
            }
        speeds = {"lag": list(results), "tokens_per_s": list(map(_decode_speed, results.values()))}
        return pd.DataFrame(speeds).assign(setting=setting, work=work, rows=rows, run_seed=seed)

    runs = list(product(settings, ("steady", "bursts"), range(study.seed, study.seed + SEEDS)))
    return {"lag": pd.concat(study.part(run, measure, *run) for run in each(runs, "lag"))}


def online(study: Study) -> Tables:
    """Each round's time, and its prediction by a frozen and an online table, as things change."""
    return {"online": study.part("all", follow_changes, study, study.drafter("dspark"))}


def follow_changes(study: Study, drafter: Any, requests: int = 4) -> pd.DataFrame:
    """Two schedulers take turns through four phases, each of ``max_new_tokens`` / 2 rounds."""
    target, rounds = study.target, study.max_new_tokens // 2
    engines = {"frozen": Engine(target, drafter), "online": Engine(target, drafter, "online")}
    schedulers: dict[str, Any] = {name: fresh(engine.scheduler) for name, engine in engines.items()}
    short = mixed(study.prompts, requests)
    longer = [lengthened(target, prompt, 12 * study.max_new_tokens) for prompt in short]
    phases = {"as profiled": short, "long context": longer, "half the cores": short, "again": short}
    log = []
    for seed, (phase, prompts) in enumerate(phases.items(), study.seed):
        batches = {}
        for name, engine in engines.items():
            waiting = [begin(target, p, (drafter.block_size + 2) * rounds, []) for p in prompts]
            batch = engine.new_batch(waiting, Sampler(seed=seed, device=target.device))
            batch.scheduler, batches[name] = schedulers[name], batch  # it keeps what it has learnt
            batch.admit(list(enumerate(waiting)))
        with _threads(0.5 if phase == "half the cores" else 1):
            for _, (name, batch) in product(range(rounds), batches.items()):
                costs, step = copy(schedulers[name].costs), batch.step()
                predicted = float(costs.seconds(len(step.requests), step.slots, step.guesses))
                tokens = sum(completion.rounds[-1].gained for _, completion in step.requests)
                log.append((phase, name, step.seconds, predicted, step.slots, tokens))
    return pd.DataFrame(log, columns=["phase", "table", "seconds", "predicted", "slots", "tokens"])


@contextmanager
def _threads(share: float) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, round(share * threads)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _decode_speed(result: LoadResult) -> float:
    """Tokens per second of decoding. Prefills and idle time do not depend on the lag."""
    rounds = result.steps[~result.steps.prefill]
    return float(rounds.tokens.sum() / rounds.seconds.sum())


def _replay(study: Study) -> tuple[np.ndarray, np.ndarray]:
    drafter, prompts = study.drafter("dspark"), mixed(study.prompts, 36)
    rounds = record_rounds(drafter, prompts, study.max_new_tokens, seed=study.seed + 1)
    return replay_of(drafter, rounds)
