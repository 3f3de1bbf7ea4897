"""The weights of a DFlash or DSpark drafter, put together from the backbone and the heads."""

import torch
from torch import Tensor, nn

from dspark_mini.drafters.backbone import Backbone, make_block
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.heads import ConfidenceHead, GatedHead, MarkovHead, RNNHead
from dspark_mini.model.target import Target

_HEADS = {"vanilla": MarkovHead, "gated": GatedHead, "rnn": RNNHead}


class DraftModel(nn.Module):
    """A trainable drafter. To decode, wrap it in a :class:`.BlockDrafter`.

    Any part can be replaced by assigning to it.

    Args:
        config: Its shape.
        target: Lends its embedding and output matrix, which stay frozen and are not saved.
        vocabulary: ``[S]`` the token ids that it can guess. Left out, it can guess any.

    Attributes:
        backbone: The parallel backbone.
        markov_head: The sequential head, or ``None``.
        confidence_head: The confidence head, or ``None``.
        vocabulary: ``[S]`` the token id of each of its logits.
        index: ``[V]`` the inverse of ``vocabulary``. All other tokens share the index ``S``.
    """

    vocabulary: Tensor
    index: Tensor

    def __init__(
        self, config: DraftConfig, target: Target, vocabulary: Tensor | None = None
    ) -> None:
        super().__init__()
        self.config, self.target = config, target
        everything, width = config.stack.vocab_size, config.stack.hidden_size
        self.is_restricted = vocabulary is not None
        vocabulary = torch.arange(everything) if vocabulary is None else vocabulary.cpu()
        size = len(vocabulary)
        index = torch.full((everything,), size).index_copy_(0, vocabulary, torch.arange(size))
        self.register_buffer("vocabulary", vocabulary, persistent=self.is_restricted)
        self.register_buffer("index", index, persistent=False)

        self.backbone = Backbone(config)
        self.markov_head: MarkovHead | None = None
        self.confidence_head: ConfidenceHead | None = None
        if config.head:
            inputs = size + self.is_restricted
            self.markov_head = _HEADS[config.head](inputs, size, config.rank, width)
        if config.confidence:
            sees_token = config.head and config.confidence_sees_token
            self.confidence_head = ConfidenceHead(width, config.rank if sees_token else 0)
        self.to(target.device)

    def output_matrix(self) -> Tensor:
        """``[S, D]`` the target's output rows for the draft vocabulary."""
        return self.target.head[self.vocabulary] if self.is_restricted else self.target.head

    def block(self, anchors: Tensor, block_size: int) -> Tensor:
        """The backbone's input ``[..., K, D]`` for the anchor tokens ``[...]``."""
        embedded = self.target.embedding[anchors]
        return make_block(embedded, self.backbone.mask_embedding, block_size)
