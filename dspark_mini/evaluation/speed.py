"""Timing. Rivals take turns within one process, so that a slow spell hits them all alike."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.acceptance import interval, ratio_of, resampled_ratio
from dspark_mini.model.device import synchronize
from dspark_mini.model.reference import reference_batch, reference_model
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt

PLAIN = "plain"
#: Takes prompt ids, a token limit, a temperature and a seed. Gives the number of new tokens and the
#: tokens gained in each round. Ours and those of transformers also take a list of prompts' ids.
Decoder = Callable[[Any, int, float, int], tuple[int, list[int]]]


def timed[T](work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result of ``work()``, and the seconds that it took."""
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, time.perf_counter() - start


@contextmanager
def no_collections() -> Iterator[None]:
    """Pause the garbage collector, as ``timeit`` does. A full pass outlasts many rounds."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@torch.inference_mode()
def step_seconds(
    target: Target, token_counts: Sequence[int], context: int = 128, repeats: int = 7
) -> pd.Series:
    """The median time of one target pass, logits included, for each number of new tokens."""
    cache = target.new_cache(context + max(token_counts))
    target.read([0] * context, cache)

    def step(count: int) -> None:
        target.logits(target.read([0] * count, cache).hidden)
        cache.rollback(context)

    sweeps = [
        {count: timed(partial(step, count), target.device)[1] for count in token_counts}
        for _ in range(1 + repeats)
    ]
    return pd.DataFrame(sweeps[1:]).median()  # the first sweep builds the kernels


@no_collections()
def timed_passes(
    engines: Mapping[str, Engine], prompt: str, max_new_tokens: int, repeats: int = 5
) -> dict[str, list[tuple[float, list[int]]]]:
    """Each engine's greedy response: for every pass, when it ended and the tokens that it added.

    The engines take turns, and each one's run of median length is kept.
    """

    def run(engine: Engine) -> list[tuple[float, list[int]]]:
        start, passes, known = time.perf_counter(), [], 0
        for _, completion in engine.stream([prompt], max_new_tokens, temperature=0):
            passes.append((time.perf_counter() - start, completion.token_ids[known:]))
            known = len(completion.token_ids)
        return passes

    turns = [{name: run(engine) for name, engine in engines.items()} for _ in range(repeats)]
    return {
        name: sorted((turn[name] for turn in turns), key=lambda passes: passes[-1][0])[repeats // 2]
        for name in engines
    }


def engine_decoder(engine: Engine, stop_token_ids: Sequence[int] | None = None) -> Decoder:
    """Our engine as a contestant in :func:`race`."""

    def decode(ids: Any, limit: int, temperature: float, seed: int) -> tuple[int, list[int]]:
        run = engine.generate(_batch(ids), limit, temperature, None, None, seed, stop_token_ids)
        return sum(len(c.token_ids) for c in run), [n for c in run for n in c.round_lengths]

    return decode


def transformers_decoders(target: Target) -> dict[str, Decoder]:
    """``generate`` in transformers, as it comes and with its own n-gram speculation."""
    model = reference_model(target)

    def decode(
        ids: Any, limit: int, temperature: float, seed: int, **options: Any
    ) -> tuple[int, list[int]]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            stops = target.stop_token_ids
            responses = reference_batch(model, _batch(ids), limit, temperature, stops, **options)
        return sum(map(len, responses)), []

    lookup = partial(decode, prompt_lookup_num_tokens=7)
    return {"transformers": decode, "transformers, prompt lookup": lookup}


def _batch(ids: Any) -> list[list[int]]:
    return ids if isinstance(ids[0], list) else [ids]


def our_decoders(target: Target, drafters: Mapping[str, Drafter | Engine]) -> dict[str, Decoder]:
    """Plain decoding, then each drafter verifying whole blocks, or each engine as it is."""
    engines = {
        n: d if isinstance(d, Engine) else Engine(target, d, "fixed") for n, d in drafters.items()
    }
    return {name: engine_decoder(e) for name, e in ({PLAIN: Engine(target)} | engines).items()}


def race(
    target: Target,
    decoders: Mapping[str, Decoder],
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    progress: bool = False,
    batches: int = 0,
    every: Mapping[str, int] | None = None,
) -> pd.DataFrame:
    """Time every decoder on every prompt, one request at a time, prefill included.

    Given a number of ``batches``, each decoder takes all the prompts at once, that many times. A
    slow decoder can be limited to ``every`` so many prompts, by name.

    Returns:
        A row for each decoder: ``accepted_length``; ``tokens_per_s`` over all its ``runs``, with a
        95% interval (``low``, ``high``); the runs' own ``median`` and quartiles (``q1``, ``q3``);
        ``speedup`` over the decoder named ``"plain"``; and, if it ran, the same
        ``against_transformers`` in its fastest mode. Both ratios have intervals too.
    """
    encoded: list[Any] = [target.encode(prompt) for prompt in prompts]
    items = [encoded] * batches or encoded
    runs = {name: np.zeros((len(items), 4)) for name in decoders}
    for decode in decoders.values():
        decode(items[0], min(4 if batches else 16, max_new_tokens), temperature, seed)  # warm up
    with progress_bar("timing", len(items), "batch" if batches else "prompt", progress) as bar:
        for index, ids in enumerate(items):
            for name, decode in decoders.items():
                if index % (every or {}).get(name, 1) == 0:
                    work = partial(decode, ids, max_new_tokens, temperature, seed + index)
                    (tokens, rounds), seconds = timed(work, target.device)
                    runs[name][index] = tokens, seconds, sum(rounds), len(rounds)
            bar.update()
    return _standings(runs)


def _standings(runs: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """From each run's tokens, seconds, tokens gained and rounds. One that was skipped has zeros."""
    speeds = {
        name: (run[:, 0].sum() / run[:, 1].sum(), resampled_ratio(*run.T[:2]))
        for name, run in runs.items()
    }
    baselines = {"speedup": speeds[PLAIN]}
    if theirs := [speed for name, speed in speeds.items() if name.startswith("transformers")]:
        baselines["against_transformers"] = max(theirs, key=lambda speed: speed[0])
    rows = []
    for name, run in runs.items():
        tokens, seconds, gained, rounds = run[run[:, 1] > 0].T
        length = gained.sum() / rounds.sum() if rounds.any() else float("nan")
        row = {"decoder": name, "runs": len(tokens), "accepted_length": length}
        row |= {"tokens_per_s": speeds[name][0], **interval(speeds[name][1])}
        quartiles = np.quantile(tokens / seconds, [0.5, 0.25, 0.75])
        row |= dict(zip(["median", "q1", "q3"], quartiles, strict=True))
        for label, baseline in baselines.items():
            row |= ratio_of(label, speeds[name], baseline)
        rows.append(row)
    return pd.DataFrame(rows)
