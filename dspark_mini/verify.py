"""Rejection sampling: accept a prefix of the draft, then correct it so that the output is exact."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dspark_mini.sampling import Sampler


@dataclass(frozen=True)
class Draft:
    """Guessed tokens for ``B`` requests, with the distributions q that they were drawn from.

    Each q is stored on its support of ``S`` tokens and is zero elsewhere. ``S`` is 1 for a
    drafter that does not sample, and the size of the draft vocabulary for one that does.

    Attributes:
        tokens: ``[B, K]`` the guesses.
        probs: ``[B, K, S]`` q on its support.
        support: ``[B, K, S]`` the token id of each entry of ``probs``.
        lengths: How many of its ``K`` guesses each request submits. The rest are ignored.
        confidence_logits: ``[B, K]`` the drafter's estimate that a guess passes, given that the
            earlier ones did, if it makes one.
    """

    tokens: Tensor
    probs: Tensor
    support: Tensor
    lengths: list[int]
    confidence_logits: Tensor | None = None

    @staticmethod
    def certain(guesses: list[list[int]], device: torch.device | str = "cpu") -> "Draft":
        """A draft that was not sampled: q puts all its mass on each guess."""
        lengths = [len(guess) for guess in guesses]
        width = max(1, *lengths)
        tokens = torch.tensor([g + [0] * (width - len(g)) for g in guesses], device=device)
        support = tokens[..., None]
        return Draft(tokens, torch.ones_like(support, dtype=torch.float32), support, lengths)

    @staticmethod
    def sampled(
        choices: Tensor,
        probs: Tensor,
        vocabulary: Tensor | None = None,
        confidence_logits: Tensor | None = None,
    ) -> "Draft":
        """A whole block of ``choices [B, K]`` from ``probs [B, K, S]``.

        ``vocabulary [S]`` names the token of each choice. Left out, choices are token ids.
        """
        requests, slots, size = probs.shape
        ids = torch.arange(size, device=probs.device) if vocabulary is None else vocabulary
        lengths = [slots] * requests
        return Draft(ids[choices], probs, ids.expand_as(probs), lengths, confidence_logits)

    def fetched(self, sampler: Sampler) -> "Draft":
        """The same draft with its tokens and confidence on the host, for scheduling."""
        if self.confidence_logits is None:
            return replace(self, tokens=sampler.fetch(self.tokens)[0])
        tokens, logits = sampler.fetch(self.tokens, self.confidence_logits)
        return replace(self, tokens=tokens, confidence_logits=logits)

    def confidence(self) -> np.ndarray:
        """``[B, K]`` each submitted guess's confidence (1 if not estimated), then zeros."""
        submitted = np.arange(self.tokens.shape[1]) < np.array(self.lengths)[:, None]
        if self.confidence_logits is None:
            return submitted.astype(float)
        return submitted * self.confidence_logits.double().sigmoid().cpu().numpy()

    def part(self, requests: slice) -> "Draft":
        """The guesses of some of the requests, on the device of q and without their confidence."""
        fields = self.tokens.to(self.probs.device), self.probs, self.support, self.lengths
        return Draft(*(field[requests] for field in fields))  # type: ignore[arg-type]

    def cut(self, lengths: list[int]) -> "Draft":
        """The same draft, submitting at most ``lengths`` guesses per request."""
        pairs = zip(self.lengths, lengths, strict=True)
        return replace(self, lengths=[max(0, min(pair)) for pair in pairs])


#: Anything that does the job of :func:`verify`.
Verifier = Callable[[Draft, Tensor, Sampler], tuple[Tensor, Tensor]]


def accept_prefix(target_chance: Tensor, draft_chance: Tensor, uniforms: Tensor) -> Tensor:
    """Count the guesses that pass u < p(x) / q(x) before the first one fails.

    Args:
        target_chance: ``[B, K]`` p(x), the target's probability of each guess.
        draft_chance: ``[B, K]`` q(x), the drafter's probability of each guess.
        uniforms: ``[B, K]`` fresh random numbers in [0, 1).

    Returns:
        ``[B]`` the number of accepted guesses.
    """
    passed = uniforms * draft_chance < target_chance  # multiplied out, so q = 0 is harmless
    return passed.cumprod(-1).sum(-1)


def residual(target_probs: Tensor, draft_probs: Tensor, support: Tensor) -> Tensor:
    """The mass that acceptance leaves undelivered, max(p - q, 0), not normalised.

    Args:
        target_probs: ``[B, V]`` p.
        draft_probs: ``[B, S]`` q on its support.
        support: ``[B, S]`` the token id of each entry of ``draft_probs``.

    Returns:
        ``[B, V]`` weights for drawing the correction.
    """
    leftover = target_probs.scatter_add(-1, support, -draft_probs).clamp_(min=0)
    # When p = q nothing is left, and only rounding can have caused the rejection.
    return torch.where(leftover.sum(-1, keepdim=True) > 1e-8, leftover, target_probs)


def verify(draft: Draft, target_probs: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """Turn a draft into exact samples from the target.

    Args:
        draft: Guesses for ``B`` requests.
        target_probs: ``[N, V]`` request after request, p for each submitted guess and then for
            the token after them: ``lengths[b] + 1`` rows for request ``b``.
        sampler: The source of randomness.

    Returns:
        ``[B]`` how many guesses are accepted, and ``[B]`` the token that follows them.
    """
    device = target_probs.device
    lengths = torch.tensor(draft.lengths, device=device)
    first_row = (lengths + 1).cumsum(0) - (lengths + 1)
    slots = torch.arange(draft.tokens.shape[1], device=device)
    rows = first_row[:, None] + slots.minimum(lengths[:, None])

    target_chance = target_probs[rows, draft.tokens]
    draft_chance = (draft.probs * (draft.support == draft.tokens[..., None])).sum(-1)
    uniforms = sampler.uniform(draft.tokens.shape)
    accepted = accept_prefix(target_chance, draft_chance, uniforms).minimum(lengths)

    # After a rejection, subtract that slot's q. With no rejection, subtract nothing: the next
    # token is a bonus, drawn from p itself.
    slot = torch.arange(len(lengths), device=device), accepted.clamp(max=len(slots) - 1)
    rejected_probs = draft.probs[slot] * (accepted < lengths)[:, None]
    weights = residual(target_probs[first_row + accepted], rejected_probs, draft.support[slot])
    return accepted, sampler.draw(weights)
