"""DSpark's small heads: a sequential one that links the slots, and one that predicts acceptance."""

from typing import Protocol

import torch
from torch import Tensor, nn

from dspark_mini.sampling import Sampler


class SequentialHead(Protocol):
    """Corrects one slot's logits, knowing the token that was chosen for the slot before."""

    def embed(self, previous: Tensor) -> Tensor:
        """The code e ``[..., r]`` of the ``previous [...]`` token."""

    def step(
        self, code: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A logit bias ``[..., S]``, and the state for the next slot. The first gets ``None``."""


class MarkovHead(nn.Module):
    """A bigram table of rank r, added to the logits: bias = W2 W1[previous token]."""

    def __init__(self, inputs: int, outputs: int, rank: int, width: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(inputs, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.markov_w2.weight)  # so a new head starts by changing nothing

    def embed(self, previous: Tensor) -> Tensor:
        """Look up e ``[..., r]`` for ``previous [...]``."""
        return self.markov_w1(previous)

    def step(
        self, code: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The bias ``[..., S]`` depends on the previous token alone, so there is no state."""
        return self.markov_w2(code), None


class GatedHead(MarkovHead):
    """A Markov head in which the backbone's state decides how much of e gets through."""

    def __init__(self, inputs: int, outputs: int, rank: int, width: int) -> None:
        super().__init__(inputs, outputs, rank, width)
        self.gate_proj = nn.Linear(width + rank, rank)

    def step(
        self, code: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """bias = W2 (sigmoid(W [h ; e]) * e)."""
        gate = self.gate_proj(torch.cat([hidden, code], -1)).sigmoid()
        return self.markov_w2(gate * code), None


class RNNHead(MarkovHead):
    """A head that remembers every earlier token of the block in a gated state s ``[..., r]``."""

    def __init__(self, inputs: int, outputs: int, rank: int, width: int) -> None:
        super().__init__(inputs, outputs, rank, width)
        self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)

    def step(
        self, code: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """One product of [s ; e ; h] gives a gate, a candidate for s, and the output."""
        state = torch.zeros_like(code) if state is None else state
        gate, candidate, output = self.joint_proj(torch.cat([state, code, hidden], -1)).chunk(3, -1)
        keep = gate.sigmoid()
        return self.markov_w2(output.tanh()), keep * state + (1 - keep) * candidate.tanh()


#: The sequential heads that have names. The names are DeepSpec's.
HEADS = {"vanilla": MarkovHead, "gated": GatedHead, "rnn": RNNHead}


class ConfidenceHead(nn.Module):
    """Predicts whether a slot's guess will pass, without seeing that guess."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width + rank, 1)
        self.sees_token = rank > 0

    def forward(self, hidden: Tensor, code: Tensor | None) -> Tensor:
        """The logit z ``[...]`` from h ``[..., D]`` and the previous code e ``[..., r]``."""
        if self.sees_token and code is not None:
            hidden = torch.cat([hidden, code], -1)
        return self.proj(hidden)[..., 0]


def sample_in_parallel(base_logits: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """DFlash: draw every slot on its own. Returns choices ``[B, K]`` and their q ``[B, K, S]``."""
    probs = sampler.probs(base_logits)
    return sampler.draw(probs), probs


def sample_in_order(
    head: SequentialHead, base_logits: Tensor, hidden: Tensor, anchor: Tensor, sampler: Sampler
) -> tuple[Tensor, Tensor]:
    """DSpark: draw the slots left to right, each with a bias from the choice before it.

    Args:
        head: The sequential head.
        base_logits: ``[B, K, S]`` the backbone's logits U.
        hidden: ``[B, K, D]`` the backbone's states h.
        anchor: ``[B]`` the token before the first slot, as an index into the draft vocabulary.
        sampler: Sampling options and randomness.

    Returns:
        The choices ``[B, K]``, and the distributions q ``[B, K, S]`` that they came from.
    """
    choices, probs, choice, state = [], [], anchor, None
    for slot_logits, slot_hidden in zip(base_logits.unbind(1), hidden.unbind(1), strict=True):
        bias, state = head.step(head.embed(choice), slot_hidden, state)
        probs.append(sampler.probs(slot_logits + bias))
        choice = sampler.draw(probs[-1])
        choices.append(choice)
    return torch.stack(choices, 1), torch.stack(probs, 1)


def teacher_forced_bias(head: SequentialHead, codes: Tensor, hidden: Tensor) -> Tensor:
    """The bias ``[..., K, S]`` of all slots, when the true ``codes [..., K, r]`` are known."""
    biases, state = [], None
    for code, slot_hidden in zip(codes.unbind(-2), hidden.unbind(-2), strict=True):
        bias, state = head.step(code, slot_hidden, state)
        biases.append(bias)
    return torch.stack(biases, -2)
