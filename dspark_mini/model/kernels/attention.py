"""Attention without padding: each token reads only its own request's part of the cache.

For each row and key head, values are stored as ``[position, head_dim]`` and keys as tiles of
``[head_dim, LANES positions]``. Both of attention's products then add up multiples of stored lines.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from dspark_mini.model.kernels.simd import (
    LANES,
    OPTIONS,
    add_times,
    exp,
    kernel,
    largest,
    load,
    narrow,
    store,
    widen,
    zeros,
)

HEADS = 3  #: Query heads that are worked on together, so that a loaded line is used three times.


@njit(inline="always")
def combine(
    weights: Any, low: int, high: int, lines: Any, start: int, stride: int, out: Any, column: int
) -> None:
    """``out[:, column : column + LANES] = weights[:, low:high] @ lines[low:high]``.

    Line i is the ``LANES`` entries of ``lines.flat`` from ``start + i * stride``.
    """
    a, b, c = zeros(), zeros(), zeros()
    for i in range(np.uintp(low), np.uintp(high)):
        line = load(lines, start + np.intp(i) * stride)
        a = add_times(a, weights[0, i], line)
        b = add_times(b, weights[1, i], line)
        c = add_times(c, weights[2, i], line)
    store(out, column, a)
    store(out, column + out.shape[1], b)
    store(out, column + 2 * out.shape[1], c)


@kernel
def exponentiate(scores: Any) -> Any:
    """The softmax of ``scores``, in place but for the division. Returns the divisor."""
    best, total = largest(scores), np.float32(0)
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - best)
        total += scores[i]
    return total


@kernel
def attend_share(
    thread: int, threads: int, queries: Any, keys: Any, values: Any, views: Any, out: Any
) -> None:
    """One thread's part of :func:`attend`. Each gets about as many cache entries to read."""
    (count, heads, size), (_, kv_heads, capacity, width) = queries.shape, values.shape
    group, scale = heads // kv_heads, np.float32(size**-0.5)
    scaled, mixed = np.zeros((HEADS, size), np.float32), np.empty((HEADS, width), np.float32)
    scores, totals = np.empty((HEADS, capacity), np.float32), np.empty(HEADS, np.float32)
    work, done = 0, 0
    for token in range(count):
        work += kv_heads * (views[2, token] - views[1, token])

    for kv_head in range(kv_heads):
        for token in range(count):
            row, low, high = views[0, token], views[1, token], views[2, token]
            done += high - low
            if (done - (high - low + 1) // 2) * threads // work != thread:
                continue
            base = (row * kv_heads + kv_head) * capacity
            begin, end = low - low % LANES, high + -high % LANES
            for first in range(kv_head * group, (kv_head + 1) * group, HEADS):
                used = min(HEADS, (kv_head + 1) * group - first)
                for h in range(used):
                    for i in range(size):
                        scaled[h, i] = widen(queries[token, first + h, i]) * scale
                for tile in range(begin, end, LANES):
                    combine(scaled, 0, size, keys, (base + tile) * size, LANES, scores, tile)
                for h in range(used):
                    scores[h, begin:low], scores[h, high:end] = -1e30, -1e30
                    totals[h] = exponentiate(scores[h, begin:end])
                for column in range(0, width, LANES):
                    combine(scores, low, high, values, base * width + column, width, mixed, column)
                for h in range(used):
                    for i in range(size):
                        out[token, first + h, i] = narrow(mixed[h, i] / totals[h], out)


@njit(parallel=True, **OPTIONS)
def attend(threads: int, queries: Any, keys: Any, values: Any, views: Any, out: Any) -> None:
    """Fill ``out`` with attention's output for ``queries``, both ``[N, heads, head_dim]``.

    Args:
        threads: How many to use.
        queries: The queries.
        keys: ``[rows, kv_heads, capacity / LANES, head_dim, LANES]`` one layer's cache.
        values: ``[rows, kv_heads, capacity, head_dim rounded up to LANES]``.
        views: ``[3, N]`` each token's row, and where the positions that it sees start and stop.
        out: The result.
    """
    for thread in prange(threads):
        attend_share(np.intp(thread), threads, queries, keys, values, views, out)


@kernel
def write(new_keys: Any, new_values: Any, keys: Any, values: Any, places: Any) -> None:
    """Store keys and values ``[N, kv_heads, head_dim]`` at ``places [2, N]``: row and position."""
    count, kv_heads, size = new_keys.shape
    for token in range(count):
        row, position = np.uintp(places[0, token]), np.uintp(places[1, token])
        tile, lane = divmod(position, np.uintp(LANES))
        for head in range(kv_heads):
            for i in range(size):
                keys[row, head, tile, i, lane] = new_keys[token, head, i]
            for i in range(size):
                values[row, head, position, i] = new_values[token, head, i]
