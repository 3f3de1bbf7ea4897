"""Classic speculative decoding: a small language model drafts for a large one."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.errors import DSparkError
from dspark_mini.model.cache import KVCache
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class ClassicDrafter(Drafter):
    """Guesses by decoding plainly with a ``small`` model that has the target's tokenizer."""

    def __init__(self, small: Target, target: Target, block_size: int = 4) -> None:
        if not _same_tokens(small, target) or small.device != target.device:
            raise DSparkError(
                f"{small.name} cannot draft for {target.name}: it needs the same vocabulary, "
                "on the same device."
            )
        self.small, self.target, self.block_size = small, target, block_size

    def new_cache(self, capacity: int, rows: int) -> KVCache:
        """The small model's own keys and values."""
        return self.small.new_cache(capacity, rows)

    def forget(self, cache: KVCache, row: int) -> None:
        """Empty the row."""
        cache.rollback(0, row)

    def draft(self, cache: KVCache, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Read whatever was committed since the last draft, and then one guess after another."""
        unread = {row: tokens[cache.lengths[row] :] for row, tokens in sequences.items()}
        guesses, probs = [], []
        for _ in range(self.block_size):
            last_of_each = [end - 1 for end in accumulate(map(len, unread.values()))]
            hidden = self.small.read(unread, cache).hidden[last_of_each]
            probs.append(sampler.probs(self.small.logits(hidden)))
            guesses.append(sampler.draw(probs[-1]))
            unread = dict(zip(sequences, guesses[-1][:, None].tolist(), strict=True))
        for row, tokens in sequences.items():  # any guess may be rejected, so keep none
            cache.rollback(len(tokens), row)
        return Draft.sampled(torch.stack(guesses, 1), torch.stack(probs, 1))

    def shapes(self) -> dict[str, Any]:
        """Its speed is that of the small model."""
        return self.small.config.to_dict() | {"dtype": str(self.small.dtype)}


def _same_tokens(small: Target, target: Target) -> bool:
    ids, tokenizers = range(target.config.vocab_size), (small.tokenizer, target.tokenizer)
    spellings = {tokenizer.decode(ids) for tokenizer in tokenizers if tokenizer.exists}
    return small.config.vocab_size == len(ids) and len(spellings) <= 1
