"""Draft-side early exit: draft a shorter block, or none, when the whole one cannot pay."""

from collections.abc import Sequence

import numpy as np

from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.protocol import Scheduler, fresh

MEMORY = 128  #: Survival values remembered for each slot.
PER_ROUND = 8  #: The most that one round replaces, so that the memory spans many rounds.
PLAN_EVERY = 16  #: Rounds between plans, while the batch size stays the same.
PROBE_EVERY = 64  #: Rounds between drafts of one more slot, in case the text has become easier.
EASY = 0.8  #: There is no such probe at a load where guesses that pass this often could not pay.


def best_slots(survival: np.ndarray, requests: int, costs: Costs) -> int:
    """The draft length with the highest throughput, for drafts like ``survival [samples, K]``."""
    rates = [requests / costs.seconds(requests, 0, 0)]
    for slots in range(1, survival.shape[1] + 1):
        ranked = -np.sort(-survival[:, :slots], axis=None)
        totals, guesses = np.concatenate([[0], ranked.cumsum()]), np.arange(1, requests * slots + 1)
        share = requests / len(survival)  # each sample stands for this many of the batch's drafts
        gains = share * np.interp(guesses / share, np.arange(len(totals)), totals)
        rates.append(((requests + gains) / costs.seconds(requests, slots, guesses)).max())
    return int(np.argmax(rates))


class EarlyExit:
    """Decides how much to draft from past rounds only, and leaves the rest to another scheduler.

    Args:
        scheduler: Chooses among the guesses that do get drafted.
        costs: The time of a round.
        typical: ``[samples, K]`` prefix survivals to go by until there are real ones.
    """

    def __init__(self, scheduler: Scheduler, costs: Costs, typical: np.ndarray) -> None:
        self.scheduler, self.costs, self.typical = scheduler, costs, typical
        self.recent = np.resize(typical, (MEMORY, typical.shape[1]))
        self.rounds = self.written = 0
        self.plans: dict[int, int] = {}

    def fresh(self) -> "EarlyExit":
        """The same scheduler with no history."""
        return type(self)(fresh(self.scheduler), self.costs, self.typical)

    def slots(self, requests: int, block_size: int) -> int:
        """How many guesses to draft for each request in the coming round."""
        self.rounds += 1
        if self.rounds % PLAN_EVERY == 0:
            self.plans.clear()
        if requests not in self.plans:
            self.plans[requests] = best_slots(self.recent, requests, self.costs)
        probe = self.rounds % PROBE_EVERY == 0
        if probe and not self.plans[requests]:
            easy = EASY ** np.arange(1, self.recent.shape[1] + 1)
            probe = best_slots(easy[None], requests, self.costs) > 0
        return min(block_size, self.plans[requests] + probe)

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> Sequence[int]:
        """Remember some of these drafts, and ask the inner scheduler."""
        places = self.written + np.arange(min(PER_ROUND, len(confidence)))
        sample = confidence[places % len(confidence)].cumprod(1)
        self.recent[places % MEMORY, : sample.shape[1]] = sample
        self.written += len(places)
        return self.scheduler.choose(request_ids, confidence)
