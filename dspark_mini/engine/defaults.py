"""The schedulers that have names, set up for a target and a drafter."""

from copy import copy
from typing import Any

import numpy as np
import torch

from dspark_mini.calibration import Calibration
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.profile import cost_table
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.asynchronous import AsyncScheduler
from dspark_mini.scheduling.costs import Costs, CostTable
from dspark_mini.scheduling.early_exit import EarlyExit
from dspark_mini.scheduling.online import OnlineScheduler
from dspark_mini.scheduling.prefix import PrefixScheduler
from dspark_mini.scheduling.protocol import Scheduler
from dspark_mini.scheduling.static import FixedLength
from dspark_mini.scheduling.tiles import TileScheduler

NAMES = ("fixed", "prefix", "async", "online")


@torch.inference_mode()
def has_confidence(drafter: Drafter, target: Target) -> bool:
    """Whether the engine gets confidences: from a calibration, or as a trial draft shows."""
    if drafter.calibration is not None:
        return True
    cache = drafter.new_cache(2 + drafter.block_size, 1)
    drafter.observe(cache, target.read([0], None, drafter.feature_layers))
    draft = drafter.draft(cache, {0: [0, 0]}, Sampler(seed=0, device=target.device))
    return draft.confidence_logits is not None


def make_scheduler(
    choice: str | Scheduler | None, target: Target, drafter: Drafter | None, graphs: bool = False
) -> Scheduler:
    """The scheduler for a name. ``None`` is the fastest lossless one. An object is kept.

    The fastest is Algorithm 1 with draft-side early exit. It needs confidences, so a drafter with
    neither a confidence head nor a calibration gets ``"fixed"``.
    """
    if not isinstance(choice, str | None) and hasattr(choice, "choose"):
        return choice
    if choice is not None and choice not in NAMES:
        raise DSparkError(f"scheduler must be {', '.join(NAMES)} or a Scheduler, got {choice!r}.")
    if drafter is None or choice == "fixed":
        return FixedLength()
    if not has_confidence(drafter, target):
        if choice is None:
            return FixedLength()
        raise DSparkError(
            f"The {choice} scheduler needs a drafter with a confidence head or a calibration."
        )

    costs = cost_table(target, drafter, graphs=graphs)
    calibration = drafter.calibration or Calibration.guessed(drafter.block_size)
    if choice == "async":
        return AsyncScheduler(costs, calibration.rates)
    if choice == "prefix":
        return PrefixScheduler(costs)
    if choice == "online":
        return OnlineScheduler(costs, np.array(calibration.typical))
    return default_scheduler(costs, calibration)


def default_scheduler(costs: Costs, calibration: Calibration) -> EarlyExit:
    """Algorithm 1 with draft-side early exit. It fills its last tile, where there are tiles."""
    return EarlyExit(
        TileScheduler(costs, getattr(costs, "tile", 1)), costs, np.array(calibration.typical)
    )


def for_sampler(scheduler: Any, sampler: Sampler) -> Scheduler:
    """A scheduler of the library's, told that a filter makes each token of a pass dearer.

    Top-p alone sorts the whole vocabulary, which on a CPU can cost more than the token's pass.
    """
    name = "top_k" if sampler.top_k else "top_p" if sampler.top_p else None
    ours = type(scheduler) in (EarlyExit, PrefixScheduler, TileScheduler, AsyncScheduler)
    if not (name and ours and isinstance(scheduler.costs, CostTable)) or sampler.greedy:
        return scheduler
    twin = copy(scheduler)
    twin.costs = scheduler.costs.filtered(name)
    if isinstance(twin, EarlyExit):
        twin.scheduler = for_sampler(twin.scheduler, sampler)
    return twin
