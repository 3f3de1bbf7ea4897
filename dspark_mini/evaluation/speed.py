"""Timing. Rivals take turns within one process, so that a slow spell hits them all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import pandas as pd
import torch

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.acceptance import interval, resampled_ratio
from dspark_mini.model.device import synchronize
from dspark_mini.model.reference import reference_generate, reference_model
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar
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


def engine_decoder(engine: Engine) -> Decoder:
    """Our engine as a contestant in :func:`race`."""

    def decode(ids: list[int], limit: int, temperature: float, seed: int) -> tuple[int, list[int]]:
        [completion] = engine.generate([ids], limit, temperature, seed=seed)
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
        A row for each decoder: ``accepted_length``, ``tokens_per_s`` with a 95% interval over
        prompts (``low``, ``high``), and ``speedup`` over the decoder named ``"plain"``.
    """
    encoded, runs = [target.encode(prompt.text) for prompt in prompts], []
    for decode in decoders.values():
        decode(encoded[0], min(16, max_new_tokens), temperature, seed)  # warm up
    with progress_bar("timing", len(prompts), "prompt", progress) as bar:
        for index, ids in enumerate(encoded):
            for name, decode in decoders.items():
                work = partial(decode, ids, max_new_tokens, temperature, seed + index)
                (tokens, rounds), seconds = timed(work, target.device)
                runs.append((name, tokens, seconds, sum(rounds), len(rounds)))
            bar.update()

    columns, rows = ["decoder", "tokens", "seconds", "gained", "rounds"], []
    for name, run in pd.DataFrame(runs, columns=columns).groupby("decoder", sort=False):
        length = run.gained.sum() / run.rounds.sum() if run.rounds.any() else float("nan")
        speed = run.tokens.sum() / run.seconds.sum()
        spread = interval(resampled_ratio(list(run.tokens), list(run.seconds)))
        rows.append({"decoder": name, "accepted_length": length, "tokens_per_s": speed, **spread})
    table = pd.DataFrame(rows)
    plain_speed = table.set_index("decoder").tokens_per_s[PLAIN]
    return table.assign(speedup=table.tokens_per_s / plain_speed)
