"""What the engine asks of a scheduler."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dspark_mini.errors import DSparkError


class Scheduler(Protocol):
    """Decides how many of each request's draft tokens the target verifies.

    It is lossless if whether a guess is verified never depends on that guess or a later one. Note
    that the confidence of slot k + 1 is computed from guess k.

    Three more methods are optional. ``fresh()`` returns the scheduler to use for a new run, and one
    that remembers past rounds needs it. ``slots(requests, block_size)`` is asked before each round
    how many guesses to draft, and 0 skips drafting. ``timed(requests, slots, guesses, seconds)``
    is told after each round how long it took.
    """

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> Sequence[int]:
        """Give a length from 0 to ``K`` for each of ``B`` requests.

        Args:
            request_ids: Each request's place in the input, which stays the same across rounds.
            confidence: ``[B, K]`` the estimated chance that a guess passes, given that the earlier
                ones did. It is 1 if the drafter makes no estimate, and 0 past the end of a draft.
        """


def fresh(scheduler: Scheduler) -> Scheduler:
    """The scheduler for a new run. An earlier run with the same seed would give away its tokens."""
    return scheduler.fresh() if hasattr(scheduler, "fresh") else scheduler


def slots_to_draft(scheduler: Scheduler, requests: int, block_size: int) -> int:
    """How many guesses the scheduler wants drafted. By default, the whole block."""
    return scheduler.slots(requests, block_size) if hasattr(scheduler, "slots") else block_size


def report_time(
    scheduler: Scheduler, requests: int, slots: int, guesses: int, seconds: float
) -> None:
    """Tell the scheduler what a round cost, if it wants to know."""
    if hasattr(scheduler, "timed"):
        scheduler.timed(requests, slots, guesses, seconds)


def scheduled_lengths(
    scheduler: Scheduler, request_ids: Sequence[int], confidence: np.ndarray
) -> list[int]:
    """The scheduler's choice, checked."""
    lengths = np.asarray(scheduler.choose(request_ids, confidence))
    requests, slots = confidence.shape
    whole = lengths.shape == (requests,) and lengths.dtype.kind in "iu"
    if not whole or lengths.min() < 0 or lengths.max() > slots:
        raise DSparkError(
            f"The scheduler must give {requests} whole numbers from 0 to {slots}, got {lengths}."
        )
    return lengths.tolist()
