"""Where the time of a round goes."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import pandas as pd
import torch

from dspark_mini.decode import begin
from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.engine.engine import Engine
from dspark_mini.evaluation.load import LoadTest
from dspark_mini.evaluation.speed import timed
from dspark_mini.model.linear import NarrowLinear
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler


def weight_read_seconds(target: Target) -> float:
    """The time to read as many bytes as the target's weights fill: a floor under any round."""
    narrow = isinstance(target.network.lm_head, NarrowLinear)
    size = target.num_parameters * (2 if narrow else target.dtype.itemsize)
    block = torch.ones(min(size, 2**29) // 4, dtype=torch.float32, device=target.device)
    return min(timed(block.sum, target.device)[1] for _ in range(7)) * size / (4 * len(block))


@torch.inference_mode()
def drafting_seconds(drafter: BlockDrafter, requests: int, context: int = 96) -> dict[str, float]:
    """A block drafter's time to ``observe`` a round, and for all that follows the backbone."""
    target, size = drafter.target, drafter.block_size
    cache = drafter.new_cache(context + size, requests)
    sampler = Sampler(seed=0, device=target.device)
    sequences = dict.fromkeys(range(requests), [0] * context)
    output = target.read(dict.fromkeys(sequences, [0] * (size + 1)), None, drafter.feature_layers)

    def seconds(work: Callable[..., Any], *args: Any) -> float:
        return median(timed(lambda: work(cache, *args), target.device)[1] for _ in range(21))

    head = seconds(drafter.draft, sequences, sampler) - seconds(drafter.propose, sequences)
    return {"observe": seconds(drafter.observe, output), "head": max(0, head)}


def round_breakdown(
    engines: Mapping[str, Engine],
    prompts: Sequence[Prompt],
    max_new_tokens: int = 64,
    temperature: float = 0.7,
    seed: int = 0,
) -> pd.DataFrame:
    """Milliseconds of the median round, by part, for each engine.

    An engine whose ``max_batch`` is the number of prompts takes them at once, and any other takes
    them one by one. The head's part includes sampling and confidence, and is timed on its own.
    """
    rows = []
    for name, engine in engines.items():
        target, drafter, steps = engine.target, engine.drafter, []
        requests = len(prompts) if engine.max_batch == len(prompts) else 1
        for start in range(0, len(prompts), requests):
            group = [begin(target, p, max_new_tokens, []) for p in prompts[start:][:requests]]
            batch = engine.new_batch(
                group, Sampler(temperature, seed=seed + start, device=target.device)
            )
            steps.append(LoadTest(batch, list(enumerate(group))).result().steps.query("~prefill"))
        log, parts = pd.concat(steps), {"observe": 0.0, "head": 0.0}
        if (slots := round(log.slots.median())) and isinstance(drafter, BlockDrafter):
            parts = drafting_seconds(drafter.shortened(slots), requests)
        known = log[["draft_seconds", "schedule_seconds", "verify_seconds"]]
        draft, schedule, verify = known.median()
        seconds = {
            "draft": draft - parts["head"] + parts["observe"],
            "head": parts["head"],
            "schedule": schedule,
            "verify": verify - parts["observe"],
            "overhead": (log.seconds - known.sum(axis=1)).median(),
        }
        seconds |= {"round": sum(seconds.values()), "weights": weight_read_seconds(target)}
        rows.append({"decoder": name} | {f"{part}_ms": 1e3 * s for part, s in seconds.items()})
    return pd.DataFrame(rows)
