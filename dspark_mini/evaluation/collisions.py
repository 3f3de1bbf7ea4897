"""Forks: places where the target could go several ways, and the next token depends on which."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dspark_mini.completion import Completion
from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.drafters.heads import teacher_forced_bias
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler


@dataclass(frozen=True)
class Fork:
    """The target's next two tokens, along its ``W`` likeliest branches.

    Attributes:
        tokens: The sequence so far.
        first: ``[W]`` the likeliest next tokens.
        shares: ``[W]`` their probabilities, scaled to sum to 1.
        second: ``[W, V]`` the distribution of the token after each of them.
    """

    tokens: list[int]
    first: Tensor
    shares: Tensor
    second: Tensor


@torch.inference_mode()
def fork_at(target: Target, tokens: list[int], sampler: Sampler, width: int = 4) -> Fork:
    """Follow each of the ``width`` likeliest next tokens one step further."""
    cache = target.new_cache(len(tokens) + 1)
    chances, first = sampler.probs(target.logits(target.read(tokens, cache).hidden[-1])).topk(width)
    states = []
    for token in first.tolist():
        states.append(target.read([token], cache).hidden[0])
        cache.rollback(len(tokens))
    second = sampler.probs(target.logits(torch.stack(states)))
    return Fork(tokens, first, chances / chances.sum(), second)


def second_slot_acceptance(fork: Fork, draft_probs: Tensor) -> float:
    """The chance that a second guess passes: the overlap of p and q, averaged over branches.

    ``draft_probs`` is ``[V]`` for a drafter that cannot see the branch, or else ``[W, V]``.
    """
    return float(fork.shares @ torch.minimum(fork.second, draft_probs).sum(-1))


def sample_prefixes(completions: Sequence[Completion], stride: int) -> list[list[int]]:
    """Every ``stride``-th point of each response, as the tokens up to there."""
    ends = ((c, end) for c in completions for end in range(1, len(c.token_ids) - 1, stride))
    return [c.prompt_ids + c.token_ids[:end] for c, end in ends]


@torch.inference_mode()
def second_slot_probs(
    drafter: BlockDrafter, fork: Fork, sampler: Sampler, context: TargetOutput | None = None
) -> Tensor:
    """``[W, V]`` the drafter's q for its second slot, had its first slot taken each branch.

    ``context`` is the target's pass over all but the fork's last token, if it is already made.
    """
    context = context or drafter.target.read(fork.tokens[:-1], None, drafter.feature_layers)
    model, cache = drafter.model, drafter.new_cache(len(fork.tokens) + drafter.block_size, rows=1)
    drafter.observe(cache, context)
    proposal = drafter.propose(cache, {0: fork.tokens})
    hidden, logits = (part[:, :2].float().expand(len(fork.first), -1, -1) for part in proposal)
    if model.markov_head is not None:
        previous = torch.stack([torch.full_like(fork.first, fork.tokens[-1]), fork.first], 1)
        codes = model.markov_head.embed(model.head_inputs(previous))
        logits = logits + teacher_forced_bias(model.markov_head, codes, hidden)
    return torch.zeros_like(fork.second).index_copy_(
        1, model.vocabulary, sampler.probs(logits[:, 1])
    )
