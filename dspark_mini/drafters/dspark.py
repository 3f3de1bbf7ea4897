"""Drafting with a backbone and its heads: DSpark, or DFlash when there are no heads."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from dspark_mini.drafters.heads import sample_in_order, sample_in_parallel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.model.cache import KVCache, Layout, Span
from dspark_mini.model.linear import frozen_linear, pack_linears
from dspark_mini.model.target import TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class BlockDrafter:
    """A :class:`~dspark_mini.drafters.model.DraftModel` behind the drafter protocol.

    It decodes with a frozen copy in the target's precision, so wrap a changed model again.

    Attributes:
        model: The model as it was given.
        target: The target that it drafts for.
    """

    def __init__(self, model: DraftModel) -> None:
        self.model, self.target = model, model.target
        self.block_size, self.feature_layers = model.config.block_size, model.config.feature_layers
        self._frozen = deepcopy(model).requires_grad_(False).to(self.target.dtype)
        pack_linears(self._frozen)
        self._lm_head = self.target.logits
        if model.is_restricted:
            self._lm_head = frozen_linear(model.output_matrix())

    def new_cache(self, capacity: int, rows: int) -> KVCache:
        """Room for the injected keys and values."""
        return KVCache(
            self.model.config.stack, rows, capacity, self.target.dtype, self.target.device
        )

    def observe(self, cache: KVCache, output: TargetOutput) -> None:
        """Inject the features of a target pass. Rejected positions are overwritten before use."""
        injected = self._frozen.backbone.inject(output.features, output.layout.positions)
        for layer, (keys, values) in enumerate(injected):
            cache.write(layer, output.layout, keys, values)

    def propose(self, cache: KVCache, sequences: Mapping[int, list[int]]) -> tuple[Tensor, Tensor]:
        """Run the backbone once. Returns states h ``[B, K, D]`` and base logits U ``[B, K, S]``."""
        # The block borrows the positions from the anchor on. The next observe() overwrites all of
        # them that will ever be read as context.
        spans = [Span(row, len(tokens) - 1, self.block_size) for row, tokens in sequences.items()]
        layout = Layout(spans, cache.device)
        mask = cache.mask(layout, causal=False)
        attends = [partial(cache.attend, i, layout, mask) for i in range(len(cache.keys))]
        block = self._frozen.block(self._anchors(sequences), self.block_size)
        hidden = self._frozen.backbone(block.flatten(0, 1), layout.positions, attends).view_as(
            block
        )
        return hidden, self._lm_head(hidden)

    def draft(self, cache: KVCache, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a whole block for every sequence."""
        model, head = self._frozen, self._frozen.markov_head
        hidden, base_logits = self.propose(cache, sequences)
        anchor = model.index[self._anchors(sequences)]
        if head is None:
            choices, probs = sample_in_parallel(base_logits, sampler)
        else:
            choices, probs = sample_in_order(head, base_logits, hidden, anchor, sampler)

        confidence_logits = None
        if model.confidence_head is not None:
            previous = torch.cat([anchor[:, None], choices[:, :-1]], 1)
            codes = None if head is None else head.embed(previous)
            confidence_logits = model.confidence_head(hidden, codes)
        support, lengths = model.vocabulary.expand_as(probs), [self.block_size] * len(sequences)
        return Draft(model.vocabulary[choices], probs, support, lengths, confidence_logits)

    def _anchors(self, sequences: Mapping[int, list[int]]) -> Tensor:
        return torch.tensor(
            [tokens[-1] for tokens in sequences.values()], device=self.target.device
        )
