"""Filling the last tile of a pass, whose places are paid for whether they are used or not."""

from collections.abc import Sequence

import numpy as np

from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.prefix import PrefixScheduler, rank


class TileScheduler(PrefixScheduler):
    """Algorithm 1, and then the next best guesses, up to a multiple of ``tile`` tokens.

    Rounding up is lossless, since only guesses that rank above an added one decided the stop.
    Rounding down would not be: a guess would be dropped because of those below it.
    """

    def __init__(self, costs: Costs, tile: int) -> None:
        self.costs, self.tile = costs, tile

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The length for each request."""
        lengths = super().choose(request_ids, confidence)
        if not (free := -(len(lengths) + sum(lengths)) % self.tile):
            return lengths
        _, rows = rank(request_ids, confidence)
        return np.bincount(rows[: sum(lengths) + free], minlength=len(lengths)).tolist()
