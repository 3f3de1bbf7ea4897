"""The weights of a DFlash or DSpark drafter, put together from the backbone and the heads."""

import torch
from torch import Tensor

from dspark_mini.drafters.backbone import Backbone, make_block
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.dspark import BlockDrafter
from dspark_mini.drafters.heads import HEADS, ConfidenceHead, MarkovHead
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.model.target import Target


class DraftModel(DrafterWeights):
    """A trainable block drafter. Any part can be replaced by assigning to it.

    Attributes:
        backbone: The parallel backbone.
        markov_head: The sequential head, or ``None``.
        confidence_head: The confidence head, or ``None``.
    """

    places: Tensor

    def __init__(
        self, config: DraftConfig, target: Target, vocabulary: Tensor | None = None
    ) -> None:
        super().__init__(config, target, vocabulary)
        size, width = len(self.vocabulary), config.stack.hidden_size
        self.backbone = Backbone(config)
        self.markov_head: MarkovHead | None = None
        self.confidence_head: ConfidenceHead | None = None
        if config.head:
            inputs = len(self.index) if config.head_reads_all else size + self.is_restricted
            self.markov_head = HEADS[config.head](inputs, size, config.rank, width)
        if config.confidence:
            sees_token = config.head and config.confidence_sees_token
            self.confidence_head = ConfidenceHead(width, config.rank if sees_token else 0)
        # Each token's place if the draft vocabulary is listed first, and then all other tokens.
        self.register_buffer("places", torch.argsort(self.index, stable=True).argsort(), False)
        self.to(target.device)

    @property
    def head_reads_all(self) -> bool:
        """Whether the sequential head tells apart the tokens outside the draft vocabulary."""
        codes = getattr(self.markov_head, "markov_w1", None)
        return getattr(codes, "num_embeddings", 0) == len(self.index) > len(self.vocabulary) + 1

    def head_inputs(self, tokens: Tensor) -> Tensor:
        """What the sequential head calls ``tokens [...]``: in the draft vocabulary, their index."""
        return (self.places if self.head_reads_all else self.index)[tokens]

    def block(self, anchors: Tensor, block_size: int) -> Tensor:
        """The backbone's input ``[..., K, D]`` for the anchor tokens ``[...]``."""
        embedded = self.target.embedding[anchors]
        return make_block(embedded, self.backbone.mask_embedding, block_size)

    def drafter(self) -> BlockDrafter:
        """The drafter that decodes with these weights."""
        return BlockDrafter(self)
