"""A drafter without weights: it copies what followed the same tokens earlier."""

from collections.abc import Mapping

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


def lookup(sequence: list[int], block_size: int, longest: int = 3) -> list[int]:
    """Guess what followed the latest earlier copy of the sequence's last few tokens.

    Endings of ``longest`` tokens are tried first, then shorter ones. With no match, there is no
    guess. A copy that runs into the end of the sequence carries on into its own guesses.
    """
    ends = [end for end in range(len(sequence) - 1, 0, -1) if sequence[end - 1] == sequence[-1]]
    for n in range(longest, 0, -1):
        for end in ends:
            if end >= n and sequence[end - n : end] == sequence[-n:]:
                return (sequence[end : end + block_size] * block_size)[:block_size]
    return []


class NgramDrafter(Drafter):
    """Drafts with :func:`lookup`. It needs no cache, and ignores the target's states."""

    def __init__(self, block_size: int = 7, longest: int = 3) -> None:
        self.block_size, self.longest = block_size, longest

    def draft(self, cache: None, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Nothing is sampled, so each guess has q = 1."""
        guesses = [lookup(tokens, self.block_size, self.longest) for tokens in sequences.values()]
        return Draft.certain(guesses, sampler.device)
