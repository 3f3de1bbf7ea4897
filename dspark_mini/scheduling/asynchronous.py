"""The paper's production scheduler: old confidences say how many, and new ones say which."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.prefix import rank, throughput


def best_budget(confidence: np.ndarray, costs: Costs) -> int:
    """The number of guesses with the highest throughput of all. The fewest wins a tie."""
    survival, _ = rank(range(len(confidence)), confidence)
    return int(throughput(survival, len(confidence), costs).argmax())


class AsyncScheduler:
    """Sets the budget from the confidences of ``lag`` rounds ago, and spends it on today's best.

    Args:
        costs: The time of a round.
        prior: ``[K]`` the confidence assumed for a request that was not there yet.
        lag: At least 1, so that the budget cannot depend on the guesses that it is spent on.
    """

    def __init__(self, costs: Costs, prior: Sequence[float], lag: int = 2) -> None:
        require_integer("lag", lag, 1)
        self.costs, self.prior, self.lag = costs, np.asarray(prior, dtype=float), lag
        self.history: deque[dict[int, np.ndarray]] = deque([{}] * lag, maxlen=lag)

    def fresh(self) -> "AsyncScheduler":
        """The same scheduler with no history."""
        return type(self)(self.costs, list(self.prior), self.lag)

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The length for each request."""
        if confidence.shape[1] > len(self.prior):
            raise DSparkError(f"The prior needs {confidence.shape[1]} values, one for each slot.")
        old = np.tile(self.prior[: confidence.shape[1]], (len(request_ids), 1))
        for row, request_id in enumerate(request_ids):  # those who have left are not looked up
            known = self.history[0].get(request_id, self.prior)[: old.shape[1]]
            old[row, : len(known)] = known
        self.history.append(dict(zip(request_ids, confidence, strict=True)))

        _, rows = rank(request_ids, confidence)
        chosen = rows[: best_budget(old, self.costs)]  # spent in full, even on hopeless guesses
        return np.bincount(chosen, minlength=len(request_ids)).tolist()
