"""The losses and their gradient in one sweep over the logits, for a CPU.

``losses.py`` says what they are. Autograd takes that code through some thirty passes over a
``[slots, S]`` matrix, each from main memory. Here a slot's row stays in the processor's cache until
its gradient is written. Wherever the kernels do not run, training uses ``losses.py`` itself.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.model.kernels.simd import as_array, exp, kernel, largest, narrow, widen
from dspark_mini.training.anchors import Slots
from dspark_mini.training.features import SHAPE_STEP, Example
from dspark_mini.training.losses import WARM, weighted_mean

TERMS = ("ce", "soft_ce", "l1", "warm_ce")  #: The order of the kernel's columns.
_f = np.float32


def fused_losses(
    model: DrafterWeights,
    batch: Example,
    slots: Slots,
    logits: Tensor,
    confidence_logits: Tensor | None,
    temperature: float,
    coefficients: dict[str, float],
) -> dict[str, Tensor]:
    """The terms of :func:`.batch_losses` for raw ``logits [B, A, K, S]``, and their weighted sum.

    Only that sum, ``"loss"``, can be trained on.
    """
    weights, labels = slots.weights.flatten().float(), model.index[slots.labels].flatten()
    factors = torch.tensor([coefficients.get(name, 0) for name in TERMS], dtype=torch.float32)
    pulls = weights[:, None] / (weights.sum() + 1e-6) * factors

    # Blocks overlap, so the target's logits are worked out once for each position that is used.
    count, length = batch.tokens.shape
    places = slots.positions.clamp(max=length - 1) + length * torch.arange(count)[:, None, None]
    used, which = places.flatten().unique(return_inverse=True)
    used, matrix = F.pad(used, (0, -len(used) % SHAPE_STEP)), model.output_matrix()
    table = F.linear(batch.hidden.flatten(0, 1).index_select(0, used).type_as(matrix), matrix)
    normalisers = batch.log_normaliser.flatten()[places.flatten()]

    flat = logits.detach().flatten(0, -2).contiguous()
    slope, values = torch.empty_like(flat), torch.empty_like(pulls)
    arrays = map(as_array, (flat, table, which, normalisers, labels, pulls, values, slope))
    _sweep(*arrays, model.is_restricted, _f(1 / temperature), _f(1 / WARM))

    terms = {name: weighted_mean(x, weights) for name, x in zip(TERMS, values.T, strict=True)}
    loss = _WithSlope.apply(logits, (pulls * values).sum(), slope.view_as(logits))
    if confidence_logits is not None:
        acceptance = (1 - values[:, TERMS.index("l1")] / 2).clamp(0, 1)
        errors = F.binary_cross_entropy_with_logits(
            confidence_logits.flatten().float(), acceptance, reduction="none"
        )
        terms["confidence"] = weighted_mean(errors, weights)
        loss = loss + coefficients["confidence"] * terms["confidence"]
    return terms | {"loss": loss}


class _WithSlope(torch.autograd.Function):
    """A function of the logits whose value and gradient are already known."""

    @staticmethod
    def forward(context: Any, logits: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0].mul_(outer), None, None


@kernel
def _exponentials(logits: Any, top: Any, scale: Any, out: Any) -> Any:
    """Fill ``out`` with a softmax that is not yet normalised, and return its sum."""
    total = _f(0)
    for i in range(len(logits)):
        out[i] = exp(max((widen(logits[i]) - top) * scale, _f(-60)))  # lower would be subnormal
        total += out[i]
    return total


@kernel
def _sweep(
    ours: Any,
    theirs: Any,
    which: Any,
    normalisers: Any,
    labels: Any,
    pulls: Any,
    values: Any,
    slope: Any,
    restricted: bool,
    cold: Any,
    warm: Any,
) -> None:
    """Fill ``values [N, 4]``, and ``slope [N, S]`` with the gradient of pulls * values in ``ours``.

    The target's logits for slot n are ``theirs[which[n]]``. ``cold`` and ``warm`` are one over the
    two temperatures.
    """
    size = ours.shape[1]
    q, p = np.empty(size, _f), np.empty(size, _f)
    warm_q, warm_p = np.empty(size, _f), np.empty(size, _f)
    for n in range(len(ours)):
        row, their_row, out = ours[n], theirs[which[n]], slope[n]
        top, their_top = largest(row), largest(their_row)
        # What normalises each of the four. p's covers the tokens outside the draft vocabulary too.
        to_q = _f(1) / _exponentials(row, top, cold, q)
        to_warm_q = _f(1) / _exponentials(row, top, warm, warm_q)
        to_warm_p = _f(1) / _exponentials(their_row, their_top, warm, warm_p)
        total = _exponentials(their_row, their_top, cold, p)
        to_p = exp(min(their_top * cold - normalisers[n], _f(0))) if restricted else _f(1) / total
        mass = total * to_p

        distance = lean = mean = warm_mean = _f(0)
        for i in range(size):
            gap, logit = q[i] * to_q - p[i] * to_p, widen(row[i]) - top
            distance += abs(gap)
            lean += q[i] if gap > 0 else -q[i]
            mean += p[i] * logit
            warm_mean += warm_p[i] * logit
        label, inside = min(labels[n], size - 1), _f(labels[n] < size)
        values[n, 0] = -inside * (np.log(to_q) + cold * (widen(row[label]) - top))
        values[n, 1] = -mass * np.log(to_q) - cold * to_p * mean
        values[n, 2] = distance + 1 - mass
        values[n, 3] = -np.log(to_warm_q) - warm * to_warm_p * warm_mean

        # The gradients are q - label, mass q - p, q (sign - its mean under q), and warm q - warm p.
        ce, soft, l1 = pulls[n, 0] * cold * inside, pulls[n, 1] * cold, pulls[n, 2] * cold
        shared, warm_ce = ce + soft * mass - l1 * lean * to_q, pulls[n, 3] * warm
        for i in range(size):
            q_i, p_i = q[i] * to_q, p[i] * to_p
            pull = q_i * (shared + (l1 if q_i - p_i > 0 else -l1)) - soft * p_i
            pull += warm_ce * (warm_q[i] * to_warm_q - warm_p[i] * to_warm_p)
            out[i] = narrow(pull - (ce if i == label else _f(0)), out)
