"""Decoders ranked on the same text, one request at a time, with all that explains their speed."""

from collections.abc import Mapping, Sequence
from copy import copy

import pandas as pd

from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import ratio_of
from dspark_mini.evaluation.load import LoadResult, load_test
from dspark_mini.evaluation.same_text import write_scripts
from dspark_mini.evaluation.speed import PLAIN
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt


def standings(
    target: Target,
    engines: Mapping[str, Engine],
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    rival: str = PLAIN,
) -> pd.DataFrame:
    """Have plain decoding and each engine write the same responses, taking turns.

    Returns:
        A row for each ``decoder``: its ``accepted_length``; the mean ``round_ms`` and its parts;
        the ``prefill_ms`` of a request; and ``tokens_per_s``, which follows from those. Its
        ``speedup`` over plain decoding, and its speed ``against_rival``, have paired 95% intervals.
    """
    if rival != PLAIN and rival not in engines:
        raise DSparkError(f"The rival {rival!r} is none of {', '.join([PLAIN, *engines])}.")
    if not (scripts := write_scripts(target, prompts, max_new_tokens, temperature, seed)):
        raise DSparkError("Every response ended at its first token, so no round was timed.")
    alone = {
        name: copy(engine) for name, engine in ({PLAIN: Engine(target)} | dict(engines)).items()
    }
    for engine in alone.values():
        engine.max_batch = 1
        engine.generate([scripts[0].prompt_ids], 8, temperature, seed=seed)  # warm up
    results = load_test(alone, scripts, None, max_new_tokens, temperature, seed)
    speeds = {
        name: (result.summary()["throughput"], result.resampled(index))
        for index, (name, result) in enumerate(results.items(), 1)
    }
    return pd.DataFrame(
        {"decoder": name, **_rounds(result), "tokens_per_s": speeds[name][0]}
        | ratio_of("speedup", speeds[name], speeds[PLAIN])
        | ratio_of("against_rival", speeds[name], speeds[rival])
        for name, result in results.items()
    )


def _rounds(result: LoadResult) -> dict[str, float]:
    rounds, prefills = result.steps[~result.steps.prefill], result.steps[result.steps.prefill]
    parts = {part: rounds[f"{part}_seconds"] for part in ("draft", "schedule", "verify")}
    parts |= {"round": rounds.seconds, "prefill": prefills.seconds}
    return {
        "accepted_length": rounds.tokens.mean(),
        "rounds_per_request": len(rounds) / len(prefills),
        **{f"{part}_ms": 1e3 * seconds.mean() for part, seconds in parts.items()},
    }
