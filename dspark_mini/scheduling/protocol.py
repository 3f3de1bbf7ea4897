"""What the engine asks of a scheduler."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Scheduler(Protocol):
    """Decides how many of each request's draft tokens the target verifies."""

    def choose(self, request_ids: Sequence[int], confidence: Tensor) -> list[int]:
        """Give a length from 0 to ``K`` for each of ``B`` requests.

        Args:
            request_ids: Each request's place in the input, which stays the same across rounds.
            confidence: ``[B, K]`` the estimated chance that a guess passes, given that the earlier
                ones did. It is 1 if the drafter makes no estimate, and 0 past the end of a draft.
        """
