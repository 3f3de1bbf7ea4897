"""What all drafters with weights share: a vocabulary, a frozen copy and a calibration."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from dspark_mini.calibration import Calibration
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.errors import DSparkError
from dspark_mini.model.linear import frozen_linear, pack_linears
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


class DrafterWeights(nn.Module):
    """The trainable part of a drafter.

    Args:
        config: Its shape.
        target: Lends its embedding and output matrix, which stay frozen and are not saved.
        vocabulary: ``[S]`` the token ids that it can guess. Left out, it can guess any.

    Attributes:
        backbone: Its layers, with the projection ``fc`` before them and ``norm`` after.
        vocabulary: ``[S]`` the token id of each of its logits.
        index: ``[V]`` the inverse of ``vocabulary``. All other tokens share the index ``S``.
    """

    backbone: Any
    vocabulary: Tensor
    index: Tensor

    def __init__(
        self, config: DraftConfig, target: Target, vocabulary: Tensor | None = None
    ) -> None:
        super().__init__()
        self.config, self.target = config, target
        everything, self.is_restricted = config.stack.vocab_size, vocabulary is not None
        vocabulary = torch.arange(everything) if vocabulary is None else vocabulary.cpu()
        size = len(vocabulary)
        index = torch.full((everything,), size).index_copy_(0, vocabulary, torch.arange(size))
        self.register_buffer("vocabulary", vocabulary, persistent=self.is_restricted)
        self.register_buffer("index", index, persistent=False)

    def output_matrix(self) -> Tensor:
        """``[S, D]`` the target's output rows for the draft vocabulary."""
        return self.target.head[self.vocabulary] if self.is_restricted else self.target.head


Weights = TypeVar("Weights", bound=DrafterWeights)


class TrainedDrafter(Generic[Weights]):
    """Weights behind the drafter protocol.

    It decodes with a frozen copy in the target's precision, so wrap a changed model again.

    Attributes:
        model: The model as it was given.
        target: The target that it drafts for.
        calibration: What is applied to its confidence, if anything.
    """

    def __init__(self, model: Weights) -> None:
        self.model, self.target = model, model.target
        self.block_size, self.feature_layers = model.config.block_size, model.config.feature_layers
        self.calibration: Calibration | None = None
        dtype = self.target.dtype  # converting as we copy spares a second float32 model
        copies = {id(w): nn.Parameter(w.to(dtype, copy=True), False) for w in model.parameters()}
        self._frozen = deepcopy(model, copies)
        pack_linears(self._frozen)
        self._lm_head: Callable[[Tensor], Tensor] = self.target.logits
        if model.is_restricted:
            self._lm_head = frozen_linear(model.output_matrix())

    @property
    def has_confidence(self) -> bool:
        """Whether its drafts carry confidences, which the load-aware schedulers need."""
        head = getattr(self.model, "confidence_head", None)
        return head is not None or self.calibration is not None

    def calibrated(self, calibration: Calibration | None) -> Self:
        """The same drafter, sharing its weights, with another calibration or with none."""
        if calibration is not None and len(calibration.rates) != self.block_size:
            raise DSparkError(f"The calibration is not for a block of {self.block_size}.")
        twin = copy(self)
        twin.calibration = calibration
        return twin

    def shortened(self, slots: int) -> Self:
        """The same drafter, sharing its weights, with a block of only ``slots``."""
        twin = copy(self)
        twin.block_size = slots
        return twin

    def new_cache(self, capacity: int, rows: int) -> Any:
        """Working memory for ``rows`` requests of up to ``capacity`` tokens."""
        raise NotImplementedError

    def observe(self, cache: Any, output: TargetOutput) -> None:
        """Take note of a target pass."""
        raise NotImplementedError

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a whole block for every sequence."""
        raise NotImplementedError

    def _anchors(self, sequences: Mapping[int, list[int]]) -> Tensor:
        anchors = [tokens[-1] for tokens in sequences.values()]
        return torch.tensor(anchors, device=self.target.device)

    def _as_draft(self, choices: Tensor, probs: Tensor, confidence: Tensor | None = None) -> Draft:
        """Name the ``choices [B, K]`` by token id. Without a head, each slot has its usual rate."""
        (requests, size), vocabulary = choices.shape, self._frozen.vocabulary
        if self.calibration is not None and confidence is None:
            confidence = torch.tensor(self.calibration.rates[:size]).logit().expand(requests, -1)
        elif self.calibration is not None and confidence is not None:
            confidence = confidence / confidence.new_tensor(self.calibration.temperatures[:size])
        support = vocabulary.expand_as(probs)
        return Draft(vocabulary[choices], probs, support, [size] * requests, confidence)
