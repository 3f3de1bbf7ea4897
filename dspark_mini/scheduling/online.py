"""A cost table that keeps learning from the rounds that it has just predicted."""

import numpy as np
from numpy.typing import ArrayLike

from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.early_exit import EarlyExit
from dspark_mini.scheduling.prefix import PrefixScheduler


class OnlineCosts:
    """A start-up table, with one running correction for each of a round's two parts.

    The parts are what plain decoding would cost, and what speculation adds to that. A longer
    context or a busier machine moves them by different factors, and only the ratio of the two
    changes a decision. The factors are a least-squares fit in which old rounds fade.

    Args:
        table: Gives the shape of each part.
        memory: Roughly how many rounds the fit remembers.
    """

    def __init__(self, table: Costs, memory: int = 24) -> None:
        self.table, self.fade = table, 1 - 1 / memory
        self.factors, self.moments = np.ones(2), np.zeros((2, 3))

    def seconds(self, requests: int, slots: int, guesses: ArrayLike) -> np.ndarray:
        """The table's time, corrected."""
        plain, added = self._parts(requests, slots, guesses)
        return self.factors[0] * plain + self.factors[1] * added

    def update(self, requests: int, slots: int, guesses: int, seconds: float) -> None:
        """Learn from a round that took ``seconds``."""
        parts = np.array(self._parts(requests, slots, guesses))
        expected = self.factors @ parts
        seconds = np.clip(seconds, expected / 1.5, expected * 1.5)  # one hiccup is not a trend
        row = np.append(parts, seconds) / parts.sum()
        self.moments = self.fade * self.moments + np.outer(row[:2], row)
        # Rounds that are all alike cannot tell the parts apart. A weak prior then moves both alike.
        prior = 0.02 * np.array([[1, -1], [-1, 1]])
        fit = np.linalg.solve(self.moments[:, :2] + prior, self.moments[:, 2])
        self.factors = fit.clip(min=0.1 * fit.max())

    def _parts(self, requests: int, slots: int, guesses: ArrayLike) -> tuple[np.ndarray, ...]:
        plain = self.table.seconds(requests, 0, 0)
        return plain, self.table.seconds(requests, slots, guesses) - plain


class OnlineScheduler(EarlyExit):
    """The default scheduler, on :class:`OnlineCosts`.

    It is lossless, since only finished rounds change the costs. But it follows the clock, so a seed
    no longer repeats a run.
    """

    costs: OnlineCosts

    def __init__(self, table: Costs, typical: np.ndarray) -> None:
        costs = OnlineCosts(table)
        super().__init__(PrefixScheduler(costs), costs, typical)

    def fresh(self) -> "OnlineScheduler":
        """The same scheduler, back at the start-up table."""
        return type(self)(self.costs.table, self.typical)

    def timed(self, requests: int, slots: int, guesses: int, seconds: float) -> None:
        """Learn from the round that has just ended."""
        self.costs.update(requests, slots, guesses, seconds)
