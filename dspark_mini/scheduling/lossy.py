"""Teaching exhibits: schedulers that look reasonable and bias the output. Never serve with them."""

from collections.abc import Sequence

import numpy as np

from dspark_mini.scheduling.asynchronous import AsyncScheduler, best_budget
from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.prefix import rank


class LossyGlobalSearch:
    """Algorithm 1 without its early stop. A later confidence then decides an earlier guess."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The lengths with the highest expected throughput."""
        _, rows = rank(request_ids, confidence)
        chosen = rows[: best_budget(confidence, self.costs)]
        return np.bincount(chosen, minlength=len(request_ids)).tolist()


class LossyDeeperFirst:
    """Spends a fixed budget on the best guesses, but lets the later slot win a tie."""

    def __init__(self, budget: int) -> None:
        self.budget = budget

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """Each request's length is the number of its guesses that made the cut."""
        rows, slots = np.indices(confidence.shape).reshape(2, -1)
        order = np.lexsort((rows, -slots, -confidence.cumprod(1).ravel()))
        return np.bincount(rows[order[: self.budget]], minlength=len(request_ids)).tolist()


class LossyNewcomers(AsyncScheduler):
    """The asynchronous scheduler, but with a newcomer's current confidence as its history."""

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The length for each request."""
        self.history[0] = dict(zip(request_ids, confidence, strict=True)) | self.history[0]
        return super().choose(request_ids, confidence)
