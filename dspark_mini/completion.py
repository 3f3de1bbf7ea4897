"""The record of one response: its tokens, and what happened in each round."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

#: How a token came about: an accepted guess, the replacement for a rejected guess, the extra token
#: after a fully accepted draft, or a plain draw from the target with no draft at all.
Fate = Literal["accepted", "corrected", "bonus", "plain"]


@dataclass(frozen=True)
class Round:
    """One draft-and-verify round of one request.

    Attributes:
        guesses: The draft tokens that the target checked.
        accepted: How many of them passed.
        gained: Tokens won: the accepted ones, and one more unless a stop token was among them.
        confidence_logits: The engine's record of the whole draft's confidence, if it had any.
    """

    guesses: list[int]
    accepted: int
    gained: int
    confidence_logits: Sequence[float] = field(default=(), compare=False)


@dataclass
class Completion:
    """A response, finished or still growing.

    Attributes:
        prompt_ids: The prompt's tokens.
        max_new_tokens: The limit on ``token_ids``.
        stop_token_ids: The tokens that end the response.
        token_ids: The new tokens, a final stop token included.
        text: The new tokens as text. Empty if the target has no tokenizer.
        finish_reason: ``"stop"`` or ``"length"``, or ``None`` while it is growing.
        fates: How each of ``token_ids`` came about.
        rounds: Every round. The first token comes from reading the prompt and is in none.
        overrun: Whether a draft that lands exactly on the limit is followed by one more round, as
            in DeepSpec. That round adds no token, but it counts towards the accepted length.
    """

    prompt_ids: list[int] = field(repr=False)
    max_new_tokens: int = field(repr=False)
    stop_token_ids: Collection[int] = field(repr=False)
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length"] | None = None
    fates: list[Fate] = field(default_factory=list, repr=False)
    rounds: list[Round] = field(default_factory=list, repr=False)
    overrun: bool = field(default=False, repr=False, compare=False)

    @property
    def sequence(self) -> list[int]:
        """The prompt and the response so far. The last token is the next round's anchor."""
        return self.prompt_ids + self.token_ids

    @property
    def round_lengths(self) -> list[int]:
        """Tokens gained in each round. The last may count tokens that the length limit cut off."""
        return [round.gained for round in self.rounds]

    @property
    def verified_lengths(self) -> list[int]:
        """Draft tokens verified in each round."""
        return [len(round.guesses) for round in self.rounds]

    def up_to_stop(self, tokens: Sequence[int]) -> int:
        """How many of ``tokens`` there are up to the first stop token, itself included."""
        stops = (i + 1 for i, token in enumerate(tokens) if token in self.stop_token_ids)
        return next(stops, len(tokens))

    def commit(
        self,
        guesses: Sequence[int],
        accepted: int,
        next_token: int,
        confidence_logits: Sequence[float] = (),
    ) -> None:
        """Add the accepted guesses and the token after them, up to a stop token or the limit."""
        guesses = list(guesses)
        last: Fate = "corrected" if accepted < len(guesses) else "bonus" if guesses else "plain"
        fates: list[Fate] = ["accepted"] * accepted + [last]  # type: ignore[assignment]
        tokens = [*guesses[:accepted], next_token]
        if (end := self.up_to_stop(tokens)) <= accepted:  # the round ends at an accepted stop token
            tokens = guesses = tokens[:end]
            accepted = end
        if self.token_ids:
            self.rounds.append(Round(guesses, accepted, len(tokens), confidence_logits))

        room = self.max_new_tokens - len(self.token_ids)
        self.token_ids += tokens[:room]
        self.fates += fates[: len(tokens)][:room]
        if self.token_ids[-1] in self.stop_token_ids:
            self.finish_reason = "stop"
        elif len(tokens) > room or (len(tokens) == room and not (self.overrun and guesses)):
            self.finish_reason = "length"
