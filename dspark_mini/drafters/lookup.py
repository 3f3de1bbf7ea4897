"""A lookup head, which lets any trained drafter copy from its context. Ours, not the paper's."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.drafters.trained import TrainedDrafter
from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft

LONGEST = 8  #: Longer matches count as this long.
TEMPERATURE = 0.7  #: The head is fitted, and mixes, at this temperature.


class Matches:
    """How far each earlier place in ``B`` sequences agrees with their end, as they grow.

    Attributes:
        tokens: ``[B, T]`` the sequences, padded on the left with -1.
        lengths: ``[B, T - 1]`` how many tokens up to each place equal the last tokens.
    """

    def __init__(self, sequences: list[list[int]], device: torch.device | str = "cpu") -> None:
        width = max(map(len, sequences)) + LONGEST - 1
        padded = torch.tensor([[-1] * (width - len(s)) + s for s in sequences], device=device)
        windows = padded.unfold(1, LONGEST, 1).flip(-1)  # [B, T, LONGEST], newest first
        agree = (windows[:, :-1] == windows[:, -1:]) & (windows[:, -1:] >= 0)
        self.tokens, self.lengths = windows[..., 0], agree.cumprod(-1).sum(-1)

    def push(self, token: Tensor) -> None:
        """Add ``token [B]``. A match grows by one if it went on with that token, or else ends."""
        grown = (F.pad(self.lengths, (1, 0)) + 1).clamp(max=LONGEST)
        self.lengths = grown * (self.tokens == token[:, None])
        self.tokens = torch.cat([self.tokens, token[:, None]], 1)

    def best(self) -> tuple[Tensor, Tensor, Tensor]:
        """What followed the longest, latest match ``[B]``; that length ``[B]``; and ``[B, 4]`` how
        many matches there are and how many agree, among the longest and among all."""
        length, back = self.lengths.flip(1).max(1, keepdim=True)  # a tie goes to the first
        followers = self.tokens[:, 1:]
        candidate = followers.gather(1, followers.shape[1] - 1 - back)
        voters = torch.stack([self.lengths >= length.clamp(min=1), self.lengths > 0], 1)
        counts = torch.cat([voters, voters & (followers == candidate)[:, None]], 1).sum(-1)
        return candidate[:, 0], length[:, 0], counts


class LookupHead(nn.Module):
    """Judges a match: how much of q to move to its candidate, and how sure the result is."""

    def __init__(self, width: int, units: int = 32) -> None:
        super().__init__()
        self.by_length = nn.Embedding(LONGEST + 1, units)
        self.by_clues = nn.Linear(7, units)
        self.by_state = nn.Linear(width, units, bias=False)
        self.out = nn.Linear(units, 2)

    def forward(self, length: Tensor, clues: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The weight λ ``[...]`` and the confidence logit ``[...]`` of a slot.

        Args:
            length: ``[...]`` the match's length.
            clues: ``[..., 7]`` the four counts, the slot, q(candidate) and q's largest value.
            hidden: ``[..., D]`` the drafter's state h.
        """
        units = self.by_length(length) + self.by_clues((clues + 0.02).log())
        units = units + self.by_state(F.normalize(hidden.float(), dim=-1))
        weight, confidence = self.out(F.silu(units)).unbind(-1)
        return weight.sigmoid(), confidence


class LookupDrafter(Drafter):
    """Draws each slot from q' = (1 - λ) q + λ δ(candidate), where q is the ``base`` drafter's."""

    def __init__(self, base: TrainedDrafter, head: nn.Module) -> None:
        self.base, self.head, self.target = base, head.to(base.target.device), base.target
        self.block_size, self.feature_layers = base.block_size, base.feature_layers

    def new_cache(self, capacity: int, rows: int) -> Any:
        """The base drafter's."""
        return self.base.new_cache(capacity, rows)

    def observe(self, cache: Any, output: TargetOutput) -> None:
        """Pass it on."""
        self.base.observe(cache, output)

    def forget(self, cache: Any, row: int) -> None:
        """Pass it on."""
        self.base.forget(cache, row)

    def columns(self, tokens: Tensor) -> Tensor:
        """q' has a last column, ``S``, for a candidate outside the draft vocabulary."""
        return self.base.columns(tokens)

    def shapes(self) -> dict[str, Any]:
        """The base drafter's, and the head's."""
        return self.base.shapes() | {"base": type(self.base).__name__, "lookup": repr(self.head)}

    def shortened(self, slots: int) -> Self:
        """The same with a shorter block, for the base drafter too."""
        twin = super().shortened(slots)
        twin.base = self.base.shortened(slots)
        return twin

    def looker(self, cache: Any, sequences: Mapping[int, list[int]]) -> Callable[[Tensor], Any]:
        """Begin a block. Given the tokens ``[B]`` before the next slot, the result gives that
        slot's q ``[B, S + 1]``, its candidate ``[B]``, and the inputs of the head."""
        step, slot = self.base.stepper(cache, sequences), 0
        matches = Matches(list(sequences.values()), self.base.target.device)

        def look(previous: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
            nonlocal slot
            if (slot := slot + 1) > 1:  # the anchor is there already
                matches.push(previous)
            (logits, hidden), (candidate, length, counts) = step(previous), matches.best()
            q = F.pad((logits.float() / TEMPERATURE).softmax(-1), (0, 1))
            chances = q.gather(1, self.columns(candidate)[:, None]), q.amax(1, keepdim=True)
            clues = torch.cat([F.pad(counts, (0, 1), value=slot), *chances], 1)
            return q, candidate, (length, clues, hidden)

        return look

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a block. Each confidence is worked out before its slot's guess is drawn."""
        look, guess, slots = self.looker(cache, sequences), self.base.anchors(sequences), []
        vocabulary = self.base.frozen.vocabulary.expand(len(guess), -1)
        for _ in range(self.block_size):
            q, candidate, evidence = look(guess)
            weight, confidence = self.head(*evidence)
            column, weight = self.columns(candidate)[:, None], weight[:, None]
            mixed = ((1 - weight) * q).scatter_add(1, column, weight)
            probs = sampler.probs(TEMPERATURE * mixed.log())  # the user's temperature and filters
            support = torch.cat([vocabulary, candidate[:, None]], 1)
            guess = support.gather(1, sampler.draw(probs)[:, None])[:, 0]
            slots.append((guess, probs, support, confidence))
        tokens, probs, support, confidence = (torch.stack(x, 1) for x in zip(*slots, strict=True))
        return Draft(tokens, probs, support, [self.block_size] * len(tokens), confidence)
