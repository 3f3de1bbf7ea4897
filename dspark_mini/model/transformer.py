"""A Qwen or Llama language model: embedding, decoder layers, final norm and head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.layer import Attend, DecoderLayer, RMSNorm, rotation_at


def check_feature_layers(feature_layers: Sequence[int], num_layers: int) -> None:
    """Refuse layer ids that do not name rows of transformers' ``hidden_states`` before the norm."""
    ids = list(feature_layers)
    if ids != sorted(set(ids)) or any(not -1 <= i < num_layers - 1 for i in ids):
        raise DSparkError(
            f"Feature layers must rise strictly, from -1 (the embedding) to {num_layers - 2}; "
            f"the last layer is not allowed. Got {ids}."
        )


class Transformer(nn.Module):
    """The network alone. :class:`~dspark_mini.model.target.Target` adds a cache and a tokenizer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        shape = (config.vocab_size, config.hidden_size)
        # Given a weight, nn.Embedding skips an initialisation that is slow on the meta device.
        self.embed_tokens = nn.Embedding(*shape, _weight=torch.zeros(shape))
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attends: Sequence[Attend],
        feature_layers: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """Read ``tokens [...]`` at ``positions [...]``, with one attention function per layer.

        Returns:
            The normalised final state ``[..., D]``, and the features ``[..., f * D]``: the
            residual stream leaving each of the ``f`` feature layers.
        """
        hidden = self.embed_tokens(tokens)
        rotation = rotation_at(positions, self.config, hidden.dtype)
        taps = [hidden if -1 in feature_layers else hidden[..., :0]]
        for index, (layer, attend) in enumerate(zip(self.layers, attends, strict=True)):
            hidden = layer(hidden, rotation, attend)
            if index in feature_layers:
                taps.append(hidden)
        return self.norm(hidden), torch.cat(taps, -1)
