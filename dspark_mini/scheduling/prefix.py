"""The paper's Algorithm 1: verify the most promising guesses, for as long as that pays."""

from collections.abc import Sequence

import numpy as np

from dspark_mini.scheduling.costs import Costs, steps_per_second


def rank(request_ids: Sequence[int], confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order all ``B * K`` guesses by prefix survival a, best first.

    Ties go to the earlier slot, then to the lower request id. Survival never rises along a block,
    so any leading part of this order is a prefix of every request's draft.

    Returns:
        The survival of each guess in that order, and the row of ``confidence`` that it belongs to.
    """
    survival = confidence.cumprod(1).ravel()
    rows, slots = np.divmod(np.arange(survival.size), confidence.shape[1])
    order = np.lexsort((np.asarray(request_ids)[rows], slots, -survival))  # the last key leads
    return survival[order], rows[order]


def throughput(ranked_survival: np.ndarray, requests: int, costs: Costs) -> np.ndarray:
    """Theta, the expected tokens per second, if the best 0, 1, 2, ... guesses are verified."""
    expected_tokens = requests + np.concatenate([[0], ranked_survival.cumsum()])
    return expected_tokens * steps_per_second(costs, requests, len(ranked_survival) // requests)


class PrefixScheduler:
    """Algorithm 1: admit guesses in ranked order, and stop at the first that does not pay."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The length for each request."""
        survival, rows = rank(request_ids, confidence)
        theta = throughput(survival, len(request_ids), self.costs)
        pays = (theta[1:] > theta[:-1]) & (survival > 0)
        admitted = pays.cumprod().sum()  # looking past the first failure would bias the output
        return np.bincount(rows[:admitted], minlength=len(request_ids)).tolist()
