"""Anchor packing: many draft blocks over one sequence, trained in a single pass."""

from dataclasses import dataclass

import torch
from torch import Tensor


def sample_anchors(
    loss_mask: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw up to ``count`` different anchors from each row of ``loss_mask [B, T]``.

    Returns:
        Positions ``[B, A]``, and ``[B, A]`` false for the dummies that fill up a short sequence.
    """
    eligible = loss_mask[:, :-1] & loss_mask[:, 1:]
    count = max(1, min(count, int(eligible.sum(1).max())))
    lottery = torch.rand(eligible.shape, generator=generator).to(eligible.device)
    anchors = (lottery + eligible).topk(count).indices
    return anchors, eligible.gather(1, anchors)


@dataclass(frozen=True)
class Slots:
    """What each slot of each block is to learn. Every tensor is ``[B, A, K]``.

    Attributes:
        positions: Where the slot sits: n, n + 1, ... for an anchor at n.
        previous: The true token at that position, which the heads receive.
        labels: The true token one position later.
        weights: The slot's share of the loss, or 0 if it is not supervised.
    """

    positions: Tensor
    previous: Tensor
    labels: Tensor
    weights: Tensor


def label_slots(
    tokens: Tensor, loss_mask: Tensor, anchors: Tensor, valid: Tensor, block_size: int
) -> Slots:
    """Line up blocks at ``anchors [B, A]`` with ``tokens [B, T]``; w_k = exp(-(k - 1) / 4)."""
    offsets = torch.arange(block_size, device=tokens.device)
    positions = anchors[..., None] + offsets
    # The mask is read at the label, and one gap ends the block: decoding would have stopped there.
    counts = (positions + 1 < tokens.shape[1]) & at(loss_mask, positions + 1) & valid[..., None]
    weights = counts.cumprod(-1) * torch.exp(-offsets / 4)
    return Slots(positions, at(tokens, positions), at(tokens, positions + 1), weights)


def at(values: Tensor, positions: Tensor) -> Tensor:
    """Pick ``values [B, T, ...]`` at ``positions [B, A, K]``. Past the end, take the last."""
    rows = torch.arange(len(values), device=values.device)[:, None, None]
    return values[rows, positions.clamp(max=values.shape[1] - 1)]


def packing_mask(anchors: Tensor, length: int, block_size: int) -> Tensor:
    """Who sees whom: a block sees the context strictly before its anchor, and all of itself.

    Returns:
        ``[B, A * K, T + A * K]``, over the ``T = length`` context rows and then every block.
    """
    block_of = torch.arange(anchors.shape[1], device=anchors.device).repeat_interleave(block_size)
    sees_context = torch.arange(length, device=anchors.device) < anchors[:, block_of, None]
    sees_block = (block_of[:, None] == block_of).expand(len(anchors), -1, -1)
    return torch.cat([sees_context, sees_block], -1)
