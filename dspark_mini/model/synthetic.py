"""Targets with random weights: a real model's time and memory, with nothing to download."""

import torch
from torch import nn

from dspark_mini.model.config import ModelConfig
from dspark_mini.model.device import choose_device, choose_dtype
from dspark_mini.model.target import Target
from dspark_mini.model.tokenizer import Tokenizer
from dspark_mini.model.transformer import Transformer
from dspark_mini.storage import DATA

QWEN3_0_6B = ModelConfig(
    model_type="qwen3",
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40_960,
    rope_theta=1e6,
    tie_word_embeddings=True,
)


def random_target(
    config: ModelConfig,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
) -> Target:
    """An untrained target with no stop token. A seed gives the same weights on every device.

    Args:
        config: Its shape.
        device: As for :func:`~dspark_mini.load_target`.
        dtype: Likewise.
        tokenizer: One to borrow, with no more tokens than ``config``. Without one, the target
            works on token ids.
        seed: Fixes the weights.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    tokenizer = tokenizer or Tokenizer(DATA / "random")  # no such folder: it has no files
    return Target("random", _random_network(config, seed), tokenizer, (), dtype, device)


def _random_network(config: ModelConfig, seed: int) -> Transformer:
    """Vectors of 1 and matrices of spread 0.02, in bfloat16 like a published checkpoint."""
    with torch.device("meta"):
        network = Transformer(config).bfloat16()
    network.to_empty(device="cpu").requires_grad_(False)
    if config.tie_word_embeddings:
        network.lm_head.weight = network.embed_tokens.weight
    generator = torch.Generator().manual_seed(seed)
    for weight in network.parameters():
        if weight.ndim == 1:
            nn.init.ones_(weight)
        else:
            drawn = torch.empty(weight.shape, dtype=torch.float32)
            weight.copy_(drawn.normal_(std=0.02, generator=generator))
    return network
