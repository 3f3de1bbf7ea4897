"""Time that good engineering should not spend: on padding, on a long neighbour, on starting up."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import torch

from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import interval, resampled_ratio
from dspark_mini.evaluation.speed import no_collections, timed
from dspark_mini.model import kernels
from dspark_mini.model.cache import KVCache
from dspark_mini.model.device import dtype_name
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt

#: Tokens for each request, as a scheduler might choose under load. Their mean is 2.
RAGGED = (8, 1, 1, 2, 1, 4, 1, 1, 3, 1, 1, 2, 1, 3, 1, 1)
LAUNCH = "from dspark_mini.cli import main; main()"  #: What the ``dspark`` command runs.


@no_collections()
def in_turns(
    cases: Mapping[str, Callable[[], Any]], repeats: int, device: torch.device
) -> pd.DataFrame:
    """Each case's mean time in ``ms``, and its ``ratio`` to the first's, with a 95% interval."""
    turns = [[timed(work, device)[1] for work in cases.values()] for _ in range(repeats)]
    times, known = np.array(turns).T, 1 if repeats > 1 else np.nan
    return pd.DataFrame(
        {"case": name, "ms": 1e3 * seconds.mean(), "ratio": seconds.sum() / times[0].sum()}
        | interval(known * resampled_ratio(seconds, times[0]))
        for name, seconds in zip(cases, times, strict=True)
    )


@torch.inference_mode()
def ragged_passes(
    target: Target, requests: int = 32, repeats: int = 20, context: int = 160
) -> pd.DataFrame:
    """An even pass and a ragged one with as many tokens, with each attention that runs here."""
    ragged = list(islice(cycle(RAGGED), requests))
    shapes = {
        "even": list(map(len, np.array_split(range(sum(ragged)), requests))),
        "ragged": ragged,
    }

    def one_pass(cache: KVCache, counts: list[int]) -> None:
        cache.lengths = [context] * requests
        target.logits(target.read({row: [0] * n for row, n in enumerate(counts)}, cache).hidden)

    tables = []
    for attention in ["kernel"] * kernels.usable(target.device, target.dtype) + ["padded"]:
        with kernels.disabled() if attention == "padded" else nullcontext():
            cache = target.new_cache(context + max(RAGGED), requests)
            cases = {name: partial(one_pass, cache, counts) for name, counts in shapes.items()}
            in_turns(cases, 1, target.device)  # warm up
            table = in_turns(cases, repeats, target.device)
        tables.append(table.assign(attention=attention, requests=requests, tokens=sum(ragged)))
    return pd.concat(tables, ignore_index=True)


def long_among_short(
    engine: Engine,
    long: Prompt,
    short: Sequence[Prompt],
    repeats: int = 3,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
) -> pd.DataFrame:
    """One long prompt and many short ones, in two calls and in one. Stop tokens are ignored."""

    def serve(*calls: Sequence[Prompt], limit: int = max_new_tokens) -> None:
        for prompts in calls:
            engine.generate(prompts, limit, temperature, seed=seed, stop_token_ids=[])

    serve([long, *short[:2]], limit=min(4, max_new_tokens))  # warm up
    cases = {"apart": partial(serve, [long], short), "together": partial(serve, [long, *short])}
    table = in_turns(cases, repeats, engine.target.device)
    return table.assign(requests=1 + len(short), prompt_tokens=len(engine.target.encode(long)))


def first_token(target: Target, drafter: str, repeats: int = 3) -> pd.DataFrame:
    """The time from starting ``dspark generate`` to its first output, once its caches are warm."""
    command = [sys.executable, "-c", LAUNCH, "generate", "Hi"]
    command += ["--target", target.name, "--drafter", drafter, "--device", str(target.device)]
    command += ["--dtype", dtype_name(target.dtype), "--max-new-tokens", "4", "--seed", "0"]

    def seconds() -> float:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
            assert run.stdout is not None
            run.stdout.read(1)
            waited, (_, errors) = time.perf_counter() - start, run.communicate()
        if run.returncode:
            raise DSparkError(f"dspark generate failed: {errors.decode(errors='replace')[-300:]}")
        return waited

    times = 1e3 * np.array([seconds() for _ in range(1 + repeats)][1:])
    row = {"case": "first token", "ms": np.median(times), "slowest_ms": times.max()}
    return pd.DataFrame([row])
