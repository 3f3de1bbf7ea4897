"""A sampler whose passes over the vocabulary are kernels."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from dspark_mini.model.kernels import threads
from dspark_mini.model.kernels.simd import as_array, exp, kernel, largest, parallel_kernel, widen
from dspark_mini.sampling import GROUP, Sampler

MOST_KEPT = 256  #: A larger top-k is left to PyTorch.


@kernel
def _kth_largest(row: Any, k: int) -> Any:
    best = np.full(k, -np.inf, np.float32)  # falling
    for start in range(0, len(row), GROUP):
        group = row[start : start + GROUP]
        if largest(group) > best[-1]:  # few groups have anything to add
            for entry in group:
                place = k
                while place and widen(entry) > best[place - 1]:
                    place -= 1
                    if place + 1 < k:
                        best[place + 1] = best[place]
                    best[place] = widen(entry)
    return best[-1]


@kernel
def softmax(row: Any, temperature: float, top_k: int, out: Any) -> None:
    """Fill ``out`` with the distribution of a ``row`` of logits. A ``top_k`` of 0 keeps all."""
    best, total, scale = largest(row), np.float32(0), np.float32(1 / temperature)
    least = _kth_largest(row, top_k) if top_k else np.float32(-np.inf)
    for i in range(len(row)):
        logit = widen(row[i])
        out[i] = np.float32(0) if logit < least else exp((logit - best) * scale)
        total += out[i]
    for i in range(len(row)):
        out[i] /= total


@kernel
def _point_mass(row: Any, out: Any) -> None:
    best, first, broken = largest(row), np.int32(len(row) - 1), False
    for i in range(len(row)):
        first = min(first, np.int32(i if widen(row[i]) == best else len(row)))
        broken |= not widen(row[i]) - best <= 0
        out[i] = 0
    out[first] = np.nan if broken else 1


@parallel_kernel
def distributions(logits: Any, temperature: float, top_k: int) -> Any:
    """Probabilities ``[N, V]``. A temperature of 0 is greedy."""
    out = np.empty(logits.shape, np.float32)
    for n in prange(len(logits)):
        if temperature:
            softmax(logits[n], temperature, top_k, out[n])
        else:
            _point_mass(logits[n], out[n])
    return out


@kernel
def _landing(weights: Any, point: float) -> Any:
    """Where the running sum of ``weights`` reaches ``point``, and how far into that weight."""
    last = 0
    for i in range(len(weights)):
        if weights[i] > 0:
            if point <= weights[i]:
                return i, point
            point, last = point - weights[i], i
    return last, np.float64(weights[last])  # only rounding leads here


@kernel
def draws(weights: Any, uniforms: Any) -> Any:
    """An index into each row of ``weights [N, V]``, or -1 if the row is no distribution."""
    out, sums = np.full(len(weights), -1), np.empty(-(-weights.shape[1] // GROUP))
    for n in range(len(weights)):
        for g in range(len(sums)):
            members, total = weights[n, g * GROUP : (g + 1) * GROUP], np.float32(0)
            for i in range(len(members)):
                total += members[i]
            sums[g] = total
        if sums.sum() > 0:
            group, point = _landing(sums, (1 - uniforms[n]) * sums.sum())
            out[n] = group * GROUP + _landing(weights[n, group * GROUP :][:GROUP], point)[0]
    return out


class KernelSampler(Sampler):
    """The same distributions as :class:`.Sampler`, which still does whatever is unusual."""

    def probs(self, logits: Tensor) -> Tensor:
        """The float32 distribution ``[..., V]`` that these options make of ``logits [..., V]``."""
        if not self._takes(logits):
            return super().probs(logits)
        threads.matched()
        rows = as_array(logits).reshape(-1, logits.shape[-1])
        temperature = 0.0 if self.greedy else float(self.temperature)
        probs = distributions(rows, temperature, int(self.top_k or 0))
        return torch.from_numpy(probs.reshape(logits.shape))

    def sample(self, logits: Tensor) -> Tensor:
        """Draw from :meth:`probs`."""
        return self.draw(self.probs(logits)) if self._takes(logits) else super().sample(logits)

    def draw(self, weights: Tensor) -> Tensor:
        """Draw one index ``[...]`` from each row of unnormalised ``weights [..., V]``."""
        if weights.dtype is torch.float32 and not weights.requires_grad:
            rows = as_array(weights).reshape(-1, weights.shape[-1])
            drawn = draws(rows, self.uniform((len(rows),)).numpy())
            if -1 not in drawn:
                return torch.from_numpy(drawn.reshape(weights.shape[:-1]))
        return super().draw(weights)  # which also explains a broken row

    def _takes(self, logits: Tensor) -> bool:
        simple = self.greedy or (self.top_p is None and (self.top_k or 0) <= MOST_KEPT)
        known = logits.dtype in (torch.float32, torch.bfloat16)
        return simple and known and not logits.requires_grad
