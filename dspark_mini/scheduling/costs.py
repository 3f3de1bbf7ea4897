"""What a round costs: a table measured on a machine, or a curve given by hand."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dspark_mini.errors import DSparkError, require_integer


class Costs(Protocol):
    """Anything that predicts the time of a round."""

    def seconds(self, requests: int, slots: int, guesses: ArrayLike) -> np.ndarray:
        """The time to draft ``slots`` guesses for each request and verify ``guesses`` in all."""


def steps_per_second(costs: Costs, requests: int, slots: int) -> np.ndarray:
    """SPS, drafting included, when 0, 1, ... ``requests * slots`` guesses are verified."""
    return 1 / costs.seconds(requests, slots, np.arange(requests * slots + 1))


class Curve:
    """The paper's SPS(B): ``sps[B - 1]`` steps per second at ``B`` tokens, anchors included."""

    def __init__(self, sps: Sequence[float]) -> None:
        _require_positive("steps per second", sps, (len(sps),))
        self.sps = np.asarray(sps, dtype=float)

    def seconds(self, requests: int, slots: int, guesses: ArrayLike) -> np.ndarray:
        """Read the time off the curve."""
        tokens = requests + np.asarray(guesses)
        if tokens.max() > len(self.sps):
            raise DSparkError(f"The curve ends at {len(self.sps)} tokens, not {tokens.max()}.")
        return 1 / self.sps[tokens - 1]


@dataclass(frozen=True)
class CostTable:
    """Seconds at a few batch sizes, and joined by straight lines.

    Drafting and attention cost more with more requests, so the token count alone is not enough.

    Attributes:
        requests: The batch sizes measured, rising from 1. Beyond them, the last line goes on.
        lengths: Numbers of guesses per request, rising from 0 to the block size.
        draft: For each batch size, the time to draft each length but 0.
        verify: For each batch size, the rest of the round when all requests have each length.
        ragged: For each batch size, the same when one request has a full block and the rest none.
            It is ``None`` where attention does not pad, since only the number of tokens counts.
        prefill: The time per token of reading a prompt.
        filters: What ``"top_k"``, and ``"top_p"`` without it, add for each token of a pass.
        tile: The target's products take tokens in groups of this many, and pay for a whole group.
    """

    requests: list[int]
    lengths: list[int]
    draft: list[list[float]]
    verify: list[list[float]]
    ragged: list[float] | None
    prefill: float
    filters: dict[str, float] = field(default_factory=dict)
    tile: int = 1

    def __post_init__(self) -> None:
        for name, axis, start in [("requests", self.requests, 1), ("lengths", self.lengths, 0)]:
            if (
                np.asarray(axis).dtype.kind != "i"
                or axis[:1] != [start]
                or axis != sorted(set(axis))
            ):
                raise DSparkError(f"The cost table's {name} must rise from {start}, got {axis}.")
        rows, columns = len(self.requests), len(self.lengths)
        _require_positive("draft times", self.draft, (rows, columns - 1))
        _require_positive("verify times", self.verify, (rows, columns))
        require_integer("The cost table's tile", self.tile, 1)
        if self.ragged is not None:
            _require_positive("ragged times", self.ragged, (rows,))
        for extra in dict(self.filters).values():
            _require_positive("filter times", extra, ())
        _require_positive("prefill time", self.prefill, ())

    def seconds(self, requests: int, slots: int, guesses: ArrayLike) -> np.ndarray:
        """The time to draft ``slots`` guesses for each request and verify ``guesses`` in all."""
        if (requests, slots) not in self._curves:  # every round asks
            self._curves[requests, slots] = self._curve(requests, slots)
        return np.interp(np.asarray(guesses, float), *self._curves[requests, slots])

    def filtered(self, name: str) -> "CostTable":
        """The table for sampling with one of its ``filters``."""
        extra, sizes = self.filters.get(name, 0), np.array(self.requests)
        verify = self.verify + extra * np.outer(sizes, np.add(self.lengths, 1))
        ragged = self.ragged and (self.ragged + extra * (sizes + self.lengths[-1])).tolist()
        return replace(self, verify=verify.tolist(), ragged=ragged, filters={})

    @cached_property
    def _curves(self) -> dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]:
        return {}

    def _curve(self, requests: int, slots: int) -> tuple[np.ndarray, np.ndarray]:
        """A few numbers of guesses, and the time of a round with each."""
        block_size, lengths = self.lengths[-1], np.array(self.lengths, dtype=float)
        if slots > block_size:
            raise DSparkError(f"The cost table is for blocks of {block_size}, not {slots}.")
        verify = self._at(self.verify, requests)
        times = np.interp(slots, lengths, [0, *self._at(self.draft, requests)]) + np.array(verify)
        if self.ragged is not None:  # every request is padded to the longest
            unpadded = np.interp(block_size / requests, lengths, verify)
            gap = block_size * (1 - 1 / requests) or 1
            times += max(0, self._at(self.ragged, requests) - unpadded) / gap * (slots - lengths)
        return requests * lengths, times

    def _at(self, table: list[Any], requests: int) -> Any:
        """The row for a batch size, which need not be one of those measured."""
        above = min(bisect_left(self.requests, requests), len(self.requests) - 1)
        if self.requests[above] == requests:
            return table[above]
        if above == 0:
            return np.multiply(table[0], requests)
        low, high = self.requests[above - 1 : above + 1]
        slope = np.subtract(table[above], table[above - 1]).clip(min=0) / (high - low)
        return table[above - 1] + slope * (requests - low)


def _require_positive(name: str, values: ArrayLike, shape: tuple[int, ...]) -> None:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.empty(0)
    if array.shape != shape or not array.size:
        raise DSparkError(f"The cost table has gaps in its {name}.")
    if array.dtype.kind not in "iuf":
        raise DSparkError(f"The cost table's {name} must be numbers.")
    if not (np.isfinite(array) & (array > 0)).all():
        raise DSparkError(f"The cost table has zero, negative, NaN or infinite {name}.")
