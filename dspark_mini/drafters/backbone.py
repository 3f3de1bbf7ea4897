"""DFlash's parallel backbone: one pass gives a state for every slot of the block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.model.layer import Attend, DecoderLayer, RMSNorm, keys_and_values, rotation_at


def make_block(anchors: Tensor, mask: Tensor, block_size: int) -> Tensor:
    """The input ``[..., K, D]``: the embedded ``anchors [..., D]``, then copies of ``mask [D]``."""
    masks = mask.expand(*anchors.shape[:-1], block_size - 1, -1)
    return torch.cat([anchors[..., None, :], masks], -2)


class Backbone(nn.Module):
    """A few decoder layers whose context is the target's features, injected as keys and values."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.stack = stack = config.stack
        width = stack.hidden_size
        self.mask_embedding = nn.Parameter(torch.zeros(width))
        self.fc = nn.Linear(len(config.feature_layers) * width, width, bias=False)
        self.hidden_norm = RMSNorm(width, stack.rms_norm_eps)
        self.layers = nn.ModuleList(DecoderLayer(stack) for _ in range(stack.num_hidden_layers))
        self.norm = RMSNorm(width, stack.rms_norm_eps)

    def inject(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for the context's ``features [..., f * D]``."""
        # The norm undoes any scale, so shrinking huge rows is free. It stops float16 overflowing.
        features = features / (features.abs().amax(-1, keepdim=True) / 64).clamp(min=1)
        context = self.hidden_norm(self.fc(features))
        rotation = rotation_at(positions, self.stack, features.dtype)
        layers: Any = self.layers
        return [keys_and_values(layer, context, rotation) for layer in layers]

    def forward(self, block: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """The state h ``[..., D]`` of each slot of ``block [..., D]``, at ``positions [...]``."""
        rotation = rotation_at(positions, self.stack, block.dtype)
        for layer, attend in zip(self.layers, attends, strict=True):
            block = layer(block, rotation, attend)
        return self.norm(block)
