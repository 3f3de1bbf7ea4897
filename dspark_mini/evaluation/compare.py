"""Comparing drafters on the same text, so that the luck of sampling hits them all alike."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.engine.replay import Replay
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import interval, resampled_ratio
from dspark_mini.model.target import Target
from dspark_mini.prompts import Content, Prompt


def compare(
    target: Target,
    drafters: Mapping[str, Drafter],
    prompts: Sequence[Prompt | Content] | Replay,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Have the target answer ``prompts`` once, and work out each drafter's rounds on that text.

    ``prompts`` may also be a :class:`.Replay`, which already has its text.

    Returns:
        A row for each drafter, as :func:`paired` gives it. The first drafter is the baseline.
    """
    if not isinstance(drafters, Mapping) or not drafters:
        raise DSparkError(
            'drafters must name each drafter, as in {"mine": mine, "dspark": dspark}.'
        )
    drafters = {name: checked_drafter(drafter, target) for name, drafter in drafters.items()}
    if not isinstance(prompts, list | tuple | Replay):
        raise DSparkError(f"prompts must be a list, not {type(prompts).__name__}.")
    if not isinstance(prompts, Replay):
        named = [p if isinstance(p, Prompt) else Prompt.of(p, "prompts") for p in prompts]
        layers = [layer for drafter in drafters.values() for layer in drafter.feature_layers]
        prompts = Replay.record(target, named, layers, max_new_tokens, temperature, seed)
    if not prompts.texts:
        raise DSparkError("No response went past its first token, so there is no round to score.")
    first, *others = (scored(prompts, drafter, progress) for drafter in drafters.values())
    table = pd.DataFrame([paired(first), *(paired(scores, first) for scores in others)])
    table.insert(0, "drafter", list(drafters))
    return table


def scored(replay: Replay, drafter: Drafter, progress: bool = False) -> pd.DataFrame:
    """Each response's ``domain``, ``tokens`` and expected ``rounds``."""
    return pd.DataFrame(replay.score(drafter, progress), columns=["domain", "tokens", "rounds"])


def paired(scores: pd.DataFrame, baseline: pd.DataFrame | None = None) -> dict[str, float]:
    """``accepted_length``, as a mean over domains, and its ``difference`` from ``baseline``'s.

    ``gain`` is that difference as a share of the baseline. Each has a 95% interval over prompts,
    from ``low`` to ``high``. Both sides of a difference get the same redrawn prompts. With only
    one prompt in a domain there is nothing to redraw, and no interval.
    """

    def measure(table: pd.DataFrame) -> tuple[float, np.ndarray]:
        groups = table.groupby("domain", sort=False)
        samples = [resampled_ratio(g.tokens, g.rounds, i) for i, (_, g) in enumerate(groups)]
        known = 1 if groups.size().min() > 1 else np.nan
        return (groups.tokens.sum() / groups.rounds.sum()).mean(), known * np.mean(samples, 0)

    length, samples = measure(scores)
    row = {"accepted_length": length, **interval(samples)}
    if baseline is not None:
        other, others = measure(baseline)
        changes = {"difference": (length - other, samples - others)}
        changes["gain"] = length / other - 1, samples / others - 1
        for name, (value, spread) in changes.items():
            row |= {name: value, **{f"{name}_{end}": x for end, x in interval(spread).items()}}
    return row
