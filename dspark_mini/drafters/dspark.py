"""Drafting with a backbone and its heads: DSpark, or DFlash when there are no heads."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from functools import partial

import torch
from torch import Tensor

from dspark_mini.calibration import Calibration
from dspark_mini.drafters.heads import sample_in_order, sample_in_parallel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.errors import DSparkError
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
        calibration: What is applied to its confidence, if anything.
    """

    def __init__(self, model: DraftModel) -> None:
        self.model, self.target = model, model.target
        self.block_size, self.feature_layers = model.config.block_size, model.config.feature_layers
        self.calibration: Calibration | None = None
        self._frozen = deepcopy(model).requires_grad_(False).to(self.target.dtype)
        pack_linears(self._frozen)
        self._lm_head: Callable[[Tensor], Tensor] = self.target.logits
        if model.is_restricted:
            self._lm_head = frozen_linear(model.output_matrix())

    @property
    def has_confidence(self) -> bool:
        """Whether its drafts carry confidences, which the load-aware schedulers need."""
        return self.model.confidence_head is not None or self.calibration is not None

    def calibrated(self, calibration: Calibration | None) -> "BlockDrafter":
        """The same drafter, sharing its weights, with another calibration or with none."""
        if calibration is not None and len(calibration.rates) != self.block_size:
            raise DSparkError(f"The calibration is not for a block of {self.block_size}.")
        twin = copy(self)
        twin.calibration = calibration
        return twin

    def shortened(self, slots: int) -> "BlockDrafter":
        """The same drafter, sharing its weights, with a block of only ``slots``."""
        twin = copy(self)
        twin.block_size = slots
        return twin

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

        confidence_logits = self._confidence(
            hidden, torch.cat([anchor[:, None], choices[:, :-1]], 1)
        )
        support, lengths = model.vocabulary.expand_as(probs), [self.block_size] * len(sequences)
        return Draft(model.vocabulary[choices], probs, support, lengths, confidence_logits)

    def _confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """Calibrated logits ``[B, K]``. Without a head, each slot gets its usual rate."""
        model, calibration, size = self._frozen, self.calibration, self.block_size
        if model.confidence_head is None:
            if calibration is None:
                return None
            return torch.tensor(calibration.rates[:size]).logit().expand(len(hidden), -1)
        codes = None if model.markov_head is None else model.markov_head.embed(previous)
        logits = model.confidence_head(hidden, codes).float()
        if calibration is None:
            return logits
        return logits / logits.new_tensor(calibration.temperatures[:size])

    def _anchors(self, sequences: Mapping[int, list[int]]) -> Tensor:
        return torch.tensor(
            [tokens[-1] for tokens in sequences.values()], device=self.target.device
        )
