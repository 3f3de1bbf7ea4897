"""From timed rounds to a cost table, by way of a smooth line that no single round can bend."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from scipy.optimize import nnls

from dspark_mini.scheduling.costs import CostTable

KNOTS = (8, 16, 64, 256)  #: The sizes of a pass at which the price of one more token may change.

Point = tuple[int, int]  #: Requests, and the guesses that are drafted and verified for each.


def fit_table(
    draft: Mapping[Point, float],
    rest: Mapping[Point, float],
    block_size: int,
    prefill: float,
    ragged: Mapping[int, float] | None = None,
) -> CostTable:
    """Fit the time of drafting and of the rest of a round. More work never comes out faster.

    Args:
        draft: The seconds of drafting at some points with guesses.
        rest: The seconds of all else at those points, and at some with none.
        block_size: The longest draft.
        prefill: The seconds for each token of a prompt.
        ragged: Where attention pads: for each batch size, the seconds of all else when one request
            has a full block and the others none.
    """
    most = max(requests * (length + 1) for requests, length in rest)
    edges = [1, *(knot for knot in KNOTS if 4 * knot <= most), np.inf]

    def passing(requests: int, length: int) -> list[float]:
        tokens = requests * (length + 1)
        return [1, requests, *(np.clip(tokens, low, high) - low for low, high in pairwise(edges))]

    # Checking guesses at all has a price. It is booked as drafting, where early exit weighs it.
    # Left on the first guess, it would be a cliff at which Algorithm 1 stops.
    weights = _fit(rest, lambda r, k: [k > 0, r * (k > 0), *passing(r, k)])
    weights[2] += 1e-9  # however wild the times, no pass is free
    drafting = _fit(draft, _drafting) + [*weights[:2], 0, 0]
    sizes = sorted({requests for requests, _ in rest})
    lengths = sorted({n for n in (0, 1, 2, 3, 5, 7, 11) if n < block_size} | {block_size})
    drafts = [[float(drafting @ _drafting(r, k)) for k in lengths[1:]] for r in sizes]
    passes = [[float(weights[2:] @ passing(r, k)) for k in lengths] for r in sizes]
    padded = None
    if ragged:  # no faster than a pass with no guess, and no slower than one with all
        padded = [
            float(np.clip(ragged.get(r, np.inf) - weights[:2] @ [1, r], row[0], row[-1]))
            for r, row in zip(sizes, passes, strict=True)
        ]
    return CostTable(sizes, lengths, drafts, passes, padded, prefill)


def _drafting(requests: int, slots: int) -> list[float]:
    return [1, requests, slots, requests * slots]


def _fit(times: Mapping[Point, float], terms: Callable[[int, int], list[float]]) -> np.ndarray:
    """The weights of the terms, none below zero, with the least squared relative error.

    A time far above the line was disturbed, so it is pulled down and the line is fitted again.
    """
    rows, seconds = np.array([terms(*point) for point in times]), np.array(list(times.values()))
    for _ in range(4):
        weights = nnls(rows / seconds[:, None], np.ones(len(rows)), maxiter=1000)[0]
        seconds = np.clip(1.1 * rows @ weights, seconds.min(), seconds)
    return weights
