"""Drafting with a backbone and its heads: DSpark, or DFlash when there are no heads."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dspark_mini.drafters.heads import sample_in_order, sample_in_parallel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import TrainedDrafter
from dspark_mini.model.cache import KVCache
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class BlockDrafter(TrainedDrafter[DraftModel]):
    """Decodes with a :class:`~dspark_mini.drafters.model.DraftModel`, one pass for each block."""

    def new_cache(self, capacity: int, rows: int) -> KVCache:
        """Room for the injected keys and values."""
        config, target = self.model.config, self.target
        return KVCache(config.stack, rows, capacity, target.dtype, target.device, config.window)

    def observe(self, cache: KVCache, output: TargetOutput) -> None:
        """Inject the features of a target pass. Rejected positions are overwritten before use."""

        def inject(layout: Layout, features: Tensor) -> tuple[()]:
            injected = self._frozen.backbone.inject(features, layout.positions)
            for layer, (keys, values) in enumerate(injected):
                cache.write(layer, layout, keys, values)
            return ()

        cache.run("inject", inject, output.layout, output.features)

    def propose(self, cache: KVCache, sequences: Mapping[int, list[int]]) -> tuple[Tensor, Tensor]:
        """Run the backbone once. Returns states h ``[B, K, D]`` and base logits U ``[B, K, S]``."""
        # The block borrows the positions from the anchor on. The next observe() overwrites all of
        # them that will ever be read as context.
        spans = [Span(row, len(tokens) - 1, self.block_size) for row, tokens in sequences.items()]
        block = self._frozen.block(self._anchors(sequences), self.block_size)

        def forward(layout: Layout, slots: Tensor) -> tuple[Tensor]:
            attends = cache.attends(layout, causal=False)
            return (self._frozen.backbone(slots, layout.positions, attends),)

        [hidden] = cache.run("block", forward, Layout(spans, cache.device), block.flatten(0, 1))
        return hidden.view_as(block), self._lm_head(hidden.view_as(block))

    def draft(self, cache: KVCache, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a whole block for every sequence."""
        model, head = self._frozen, self._frozen.markov_head
        hidden, base_logits = self.propose(cache, sequences)
        anchor = model.index[self._anchors(sequences)]
        if head is None:
            choices, probs = sample_in_parallel(base_logits, sampler)
        else:
            choices, probs = sample_in_order(head, base_logits, hidden, anchor, sampler)
        if model.confidence_head is None:
            return self._as_draft(choices, probs)
        previous = torch.cat([anchor[:, None], choices[:, :-1]], 1)
        codes = None if head is None else head.embed(previous)
        return self._as_draft(choices, probs, model.confidence_head(hidden, codes).float())
