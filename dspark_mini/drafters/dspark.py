"""Drafting with a backbone and its heads: DSpark, or DFlash when there are no heads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dspark_mini.drafters.heads import sample_in_order, sample_in_parallel
from dspark_mini.drafters.trained import Step, TrainedDrafter
from dspark_mini.model.cache import KVCache
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft

if TYPE_CHECKING:
    from dspark_mini.drafters.model import DraftModel  # noqa: F401


class BlockDrafter(TrainedDrafter["DraftModel"]):
    """Decodes with a :class:`~dspark_mini.drafters.model.DraftModel`, one pass for each block."""

    def new_cache(self, capacity: int, rows: int) -> KVCache:
        """Room for the injected keys and values."""
        config, target = self.model.config, self.target
        capacity += not config.anchor_predicts  # its block has one more slot
        return KVCache(config.stack, rows, capacity, self.dtype, target.device, config.window)

    def observe(self, cache: KVCache, output: TargetOutput) -> None:
        """Inject the features of a target pass. Rejected positions are overwritten before use."""

        def inject(layout: Layout, features: Tensor) -> tuple[()]:
            injected = self.frozen.backbone.inject(features, layout.positions)
            for layer, (keys, values) in enumerate(injected):
                cache.write(layer, layout, keys, values)
            return ()

        cache.run("inject", inject, output.layout, output.features.to(self.dtype))

    def propose(self, cache: KVCache, sequences: Mapping[int, list[int]]) -> tuple[Tensor, Tensor]:
        """Run the backbone once. Returns states h ``[B, K, D]`` and base logits U ``[B, K, S]``."""
        # The block borrows the positions from the anchor on. The next observe() overwrites all of
        # them that will ever be read as context.
        config = self.frozen.config
        size = self.block_size + (not config.anchor_predicts)
        spans = [Span(row, len(tokens) - 1, size) for row, tokens in sequences.items()]
        block = self.frozen.block(self.anchors(sequences), size)

        def forward(layout: Layout, slots: Tensor) -> tuple[Tensor]:
            attends = cache.block_attends(layout, config.causal_layers, config.unwindowed_layers)
            return (self.frozen.backbone(slots, layout.positions, attends),)

        [hidden] = cache.run("block", forward, Layout(spans, cache.device), block.flatten(0, 1))
        hidden = hidden.view_as(block)[:, -self.block_size :].contiguous()
        return hidden, self.logits(hidden.to(self.target.dtype))

    def sample(
        self, base_logits: Tensor, hidden: Tensor, anchor: Tensor, sampler: Sampler
    ) -> tuple[Tensor, Tensor]:
        """Choices ``[B, K]`` and their q ``[B, K, S]``. Override this to sample in another way."""
        if self.frozen.markov_head is None:
            return sample_in_parallel(base_logits, sampler)
        return sample_in_order(self.frozen.markov_head, base_logits, hidden, anchor, sampler)

    def draft(self, cache: KVCache, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a whole block for every sequence."""
        model, head = self.frozen, self.frozen.markov_head
        hidden, base_logits = self.propose(cache, sequences)
        anchor, confidence = model.head_inputs(self.anchors(sequences)), None
        choices, probs = self.sample(base_logits, hidden, anchor, sampler)
        if model.confidence_head is not None:
            previous = torch.cat([anchor[:, None], choices[:, :-1]], 1)
            codes = None if head is None else head.embed(previous)
            confidence = model.confidence_head(hidden, codes).float()
        return Draft.sampled(choices, probs, model.vocabulary, confidence)

    def stepper(self, cache: KVCache, sequences: Mapping[int, list[int]]) -> Step:
        """Run the backbone now, and the sequential head at each step."""
        hidden, base_logits = self.propose(cache, sequences)
        slots = zip(base_logits.unbind(1), hidden.unbind(1), strict=True)
        head, state = self.frozen.markov_head, None

        def step(previous: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal state
            logits, slot_hidden = next(slots)
            if head is None:
                return logits, slot_hidden
            code = head.embed(self.frozen.head_inputs(previous))
            bias, state = head.step(code, slot_hidden, state)
            return logits + bias, slot_hidden

        return step
