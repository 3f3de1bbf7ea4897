"""Timing. Rivals take turns within one process, so that a slow spell hits them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np
import pandas as pd
import torch

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.acceptance import interval, resampled_ratio
from dspark_mini.model.device import synchronize
from dspark_mini.model.reference import reference_batch, reference_generate, reference_model
from dspark_mini.model.target import Target
from dspark_mini.progress import each, progress_bar
from dspark_mini.prompts import Prompt

T = TypeVar("T")
PLAIN = "plain"
#: Takes prompt ids, a token limit, a temperature and a seed. Gives the number of new tokens and the
#: tokens gained in each round.
Decoder = Callable[[list[int], int, float, int], tuple[int, list[int]]]


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result of ``work()``, and the seconds that it took."""
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, time.perf_counter() - start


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


def engine_decoder(engine: Engine, stop_token_ids: Sequence[int] | None = None) -> Decoder:
    """Our engine as a contestant in :func:`race`."""

    def decode(ids: list[int], limit: int, temperature: float, seed: int) -> tuple[int, list[int]]:
        [completion] = engine.generate([ids], limit, temperature, None, None, seed, stop_token_ids)
        return len(completion.token_ids), completion.round_lengths

    return decode


def transformers_decoders(target: Target) -> dict[str, Decoder]:
    """``generate`` in transformers, as it comes and with its own n-gram speculation."""
    model = reference_model(target)

    def decode(
        ids: list[int], limit: int, temperature: float, seed: int, **options: int
    ) -> tuple[int, list[int]]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return len(reference_generate(model, ids, limit, temperature, **options)), []

    lookup = partial(decode, prompt_lookup_num_tokens=7)
    return {"transformers": decode, "transformers, prompt lookup": lookup}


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
) -> pd.DataFrame:
    """Time every decoder on every prompt, one request at a time, prefill included.

    Returns:
        A row for each decoder: ``accepted_length``; ``tokens_per_s`` over all prompts, with its 95%
        interval (``low``, ``high``); the prompts' own ``median`` and quartiles (``q1``, ``q3``);
        and ``speedup`` over the decoder named ``"plain"``.
    """
    encoded, runs = [target.encode(prompt) for prompt in prompts], []
    for decode in decoders.values():
        decode(encoded[0], min(16, max_new_tokens), temperature, seed)  # warm up
    with progress_bar("timing", len(prompts), "prompt", progress) as bar:
        for index, ids in enumerate(encoded):
            for name, decode in decoders.items():
                work = partial(decode, ids, max_new_tokens, temperature, seed + index)
                (tokens, rounds), seconds = timed(work, target.device)
                runs.append((name, tokens, seconds, sum(rounds), len(rounds)))
            bar.update()

    return _standings(runs)


def batch_race(
    target: Target,
    drafters: Mapping[str, Drafter],
    prompts: Sequence[Prompt],
    repeats: int = 3,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
) -> pd.DataFrame:
    """Like :func:`race`, but each decoder takes all the prompts at once, ``repeats`` times."""
    encoded, model = [target.encode(prompt) for prompt in prompts], reference_model(target)
    rivals: dict[str, Drafter | None] = {PLAIN: None, **drafters}
    engines = {name: Engine(target, d, max_batch=len(prompts)) for name, d in rivals.items()}

    def decode(name: str, limit: int, seed: int) -> tuple[int, list[int]]:
        if name not in engines:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                responses = reference_batch(
                    model, encoded, limit, temperature, target.stop_token_ids
                )
            return sum(map(len, responses)), []
        run = engines[name].generate(encoded, limit, temperature, seed=seed)
        return sum(len(c.token_ids) for c in run), [n for c in run for n in c.round_lengths]

    names, runs = ["transformers, batched", *engines], []
    for name in names:
        decode(name, min(4, max_new_tokens), seed)  # warm up
    for repeat, name in each(list(product(range(repeats), names)), "batches"):
        work = partial(decode, name, max_new_tokens, seed + repeat)
        (tokens, rounds), seconds = timed(work, target.device)
        runs.append((name, tokens, seconds, sum(rounds), len(rounds)))
    return _standings(runs)


def _standings(runs: Sequence[tuple[str, int, float, int, int]]) -> pd.DataFrame:
    columns, rows = ["decoder", "tokens", "seconds", "gained", "rounds"], []
    for name, run in pd.DataFrame(runs, columns=columns).groupby("decoder", sort=False):
        length = run.gained.sum() / run.rounds.sum() if run.rounds.any() else float("nan")
        row = {"decoder": name, "accepted_length": length}
        row["tokens_per_s"] = run.tokens.sum() / run.seconds.sum()
        row |= interval(resampled_ratio(list(run.tokens), list(run.seconds)))
        quartiles = np.quantile(run.tokens / run.seconds, [0.5, 0.25, 0.75])
        rows.append(row | dict(zip(["median", "q1", "q3"], quartiles, strict=True)))
    table = pd.DataFrame(rows)
    plain_speed = table.set_index("decoder").tokens_per_s[PLAIN]
    return table.assign(speedup=table.tokens_per_s / plain_speed)
