"""Schedulers that take no account of load."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dspark_mini.errors import DSparkError, require_integer


@dataclass(frozen=True)
class FixedLength:
    """Verify the first ``length`` guesses of every request, or by default the whole block."""

    length: int | None = None

    def __post_init__(self) -> None:
        if self.length is not None:
            require_integer("length", self.length, 0)

    def slots(self, requests: int, block_size: int) -> int:
        """Draft no more than will be verified."""
        return block_size if self.length is None else min(self.length, block_size)

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """The same length for all."""
        return [confidence[:, : self.length].shape[1]] * len(request_ids)


@dataclass(frozen=True)
class StaticThreshold:
    """Verify the guesses before the first whose confidence is below ``threshold``."""

    threshold: float

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise DSparkError(f"threshold must be from 0 to 1, got {self.threshold!r}.")

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        """Test each c_k on its own, not the running product."""
        return (confidence >= self.threshold).cumprod(-1).sum(-1).tolist()
