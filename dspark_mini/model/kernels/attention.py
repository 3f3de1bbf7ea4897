"""Attention without padding: each token reads only its own request's part of the cache.

For each row and key head, values are stored as ``[position, head_dim]`` and keys as tiles of
``[head_dim, LANES positions]``. Both of attention's products then add up multiples of stored lines.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from dspark_mini.model.kernels.simd import (
    FEATURES,
    VECTOR,
    add_times,
    exp,
    kernel,
    largest,
    narrow,
    parallel_kernel,
    prefetch,
    registers,
    widen,
)

HEADS = 3  #: Query heads that are worked on together, so that a loaded line is used three times.
LANES = 64 if "+avx512f" in FEATURES else 32  #: The length of a line: four registers.


@njit(inline="always")
def combine(weights: Any, low: int, high: int, lines: Any, ahead: Any, out: Any, at: int) -> None:
    """``out[:, at : at + LANES] = weights[:, low:high] @ lines[low:high]``.

    ``lines`` is an array, where its first line starts, and the step to the next. ``ahead`` is an
    array and a start too: the lines that will be wanted after these, and are fetched meanwhile.
    """
    (array, start, step), sums = lines, registers(np.float32)
    for j in range(HEADS * LANES):
        sums[j] = 0
    for i in range(low, high):
        for j in range(0, LANES, 2 * VECTOR):
            prefetch(ahead[0], ahead[1] + i * step + j)
        for h in range(HEADS):
            for j in range(0, LANES, VECTOR):
                add_times(sums, h * LANES + j, weights[h, np.uintp(i)], array, start + i * step + j)
    for h in range(HEADS):
        for j in range(LANES):
            out[h, np.uintp(at + j)] = sums[h * LANES + j]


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
            following = (views[0, min(token + 1, count - 1)] * kv_heads + kv_head) * capacity
            begin, end = low - low % LANES, high + -high % LANES
            for first in range(kv_head * group, (kv_head + 1) * group, HEADS):
                used = min(HEADS, (kv_head + 1) * group - first)
                for h in range(used):
                    for i in range(size):
                        scaled[h, i] = widen(queries[token, first + h, i]) * scale
                for tile in range(begin, end, LANES):
                    lines, ahead = (
                        (keys, (base + tile) * size, LANES),
                        (values, (base + tile) * width),
                    )
                    combine(scaled, 0, size, lines, ahead, scores, tile)
                for h in range(used):
                    scores[h, begin:low], scores[h, high:end] = -1e30, -1e30
                    totals[h] = exponentiate(scores[h, begin:end])
                for at in range(0, width, LANES):
                    lines, ahead = (values, base * width + at, width), (keys, following * size + at)
                    combine(scores, low, high, lines, ahead, mixed, at)
                for h in range(used):
                    for i in range(size):
                        out[token, first + h, i] = narrow(mixed[h, i] / totals[h], out)


@parallel_kernel
def attend(threads: int, queries: Any, keys: Any, values: Any, views: Any) -> Any:
    """Attention's output ``[N, heads * head_dim]``.

    Args:
        threads: How many to use.
        queries: ``[N, heads, head_dim]``.
        keys: ``[rows, kv_heads, capacity / LANES, head_dim, LANES]`` one layer's cache.
        values: ``[rows, kv_heads, capacity, head_dim rounded up to LANES]``.
        views: ``[3, N]`` each token's row, and where the positions that it sees start and stop.
    """
    out = np.empty(queries.shape, queries.dtype)
    for thread in prange(threads):
        attend_share(np.intp(thread), threads, queries, keys, values, views, out)
    return out.reshape(len(out), -1)


@parallel_kernel
def write(new_keys: Any, new_values: Any, keys: Any, values: Any, places: Any) -> None:
    """Store keys and values ``[N, kv_heads, head_dim]`` at ``places [2, N]``: row and position."""
    count, kv_heads, size = new_keys.shape
    for job in prange(kv_heads * count):
        head, token = divmod(np.uintp(job), np.uintp(count))
        row, position = np.uintp(places[0, token]), np.uintp(places[1, token])
        tile, lane = divmod(position, np.uintp(LANES))
        for i in range(size):
            keys[row, head, tile, i, lane] = new_keys[token, head, i]
        for i in range(size):
            values[row, head, position, i] = new_values[token, head, i]
