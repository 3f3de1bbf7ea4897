"""What the decode loop and the engine ask of a drafter."""

from collections.abc import Mapping
from typing import Any, Protocol

from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class Drafter(Protocol):
    """Anything that guesses tokens. It keeps no state of its own, so one can serve many runs.

    Attributes:
        block_size: The most tokens that it guesses in a round.
        feature_layers: The target layers whose features it wants to observe.
    """

    block_size: int
    feature_layers: tuple[int, ...]

    def new_cache(self, capacity: int, rows: int) -> Any:
        """Working memory for ``rows`` requests of up to ``capacity`` tokens, or ``None``."""

    def observe(self, cache: Any, output: TargetOutput) -> None:
        """Take note of a target pass. It includes guesses that will turn out to be rejected."""

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess how each of ``{row: committed tokens}`` goes on.

        The last token of a sequence is its anchor, which the target has not read yet. The draft
        must report the distributions that its tokens were really drawn from.
        """
