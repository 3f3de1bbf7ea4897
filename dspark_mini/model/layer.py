"""One Qwen or Llama decoder layer. The target and the drafters are both stacks of it."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspark_mini.model.config import ModelConfig

#: Maps queries ``[..., heads, head_dim]`` and the new keys and values ``[..., kv_heads, head_dim]``
#: to attention outputs ``[..., heads * head_dim]``. It decides who sees whom, and owns any cache.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
#: Cosines and signed sines, each ``[..., 1, head_dim]``.
Rotation = tuple[Tensor, Tensor]


def rotation_at(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotation:
    """The RoPE rotation for ``positions [...]``, computed once and shared by all layers."""
    frequencies, scale = _frequencies(config, positions.device)
    angles = positions[..., None, None] * frequencies
    cos, signed_sin = angles.cos(), angles.sin()
    if scale != 1:
        cos, signed_sin = scale * cos, scale * signed_sin
    return cos.to(dtype), signed_sin.to(dtype)


@cache
def _frequencies(config: ModelConfig, device: torch.device) -> tuple[Tensor, float]:
    """Each entry's angle per position, negated in the first half, and YaRN's factor of length."""
    if config.rope_scaling:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS[dict(config.rope_scaling)["rope_type"]]
        frequencies, scale = scaled(config.to_transformers())
    else:
        pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=device)
        frequencies, scale = 1 / config.rope_theta ** (pairs / config.head_dim), 1.0
    return torch.cat([-frequencies, frequencies]).to(device), scale


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (a, b), half a head apart, into (a cos - b sin, b cos + a sin)."""
    cos, signed_sin = rotation
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


class RMSNorm(nn.Module):
    """weight * v / sqrt(mean(v^2) + eps). PyTorch squares and sums 16-bit inputs in float32."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalise the last axis."""
        weight = self.weight
        return torch.rms_norm(hidden.type_as(weight), weight.shape, weight, self.eps)


class DecoderLayer(nn.Module):
    """Attention, then a gated MLP. Projections that share an input are fused into one product."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, head_dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim, self.qk_norm = head_dim, config.model_type == "qwen3"
        self.input_layernorm = RMSNorm(width, eps)
        qkv_width = (self.heads + 2 * self.kv_heads) * head_dim
        self.qkv_proj = nn.Linear(width, qkv_width, bias=config.model_type == "qwen2")
        if self.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(head_dim, eps), RMSNorm(head_dim, eps)
        self.o_proj = nn.Linear(self.heads * head_dim, width, bias=False)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.gate_up_proj = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)

    def project(self, normed: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of ``normed [..., D]``, each ``[..., its heads, head_dim]``."""
        qk_heads = [self.heads, self.kv_heads]
        qkv = self.qkv_proj(normed).view(*normed.shape[:-1], -1, self.head_dim)
        qk, values = qkv.split_with_sizes([sum(qk_heads), self.kv_heads], -2)
        if self.qk_norm:
            queries, keys = qk.split_with_sizes(qk_heads, -2)
            qk = torch.cat([self.q_norm(queries), self.k_norm(keys)], -2)
        queries, keys = rotate(qk, rotation).split_with_sizes(qk_heads, -2)
        return queries, keys, values

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """Update the residual stream ``hidden [..., D]``."""
        queries, keys, values = self.project(self.input_layernorm(hidden), rotation)
        return self.update(hidden, attend(queries, keys, values))

    def update(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output to the residual stream, and then the MLP's."""
        hidden = hidden + self.o_proj(attended)
        gate, up = self.gate_up_proj(self.post_attention_layernorm(hidden)).chunk(2, -1)
        return hidden + self.down_proj(F.silu(gate) * up)


def keys_and_values(
    layer: DecoderLayer, normed: Tensor, rotation: Rotation
) -> tuple[Tensor, Tensor]:
    """``layer.project`` for rows that ask no queries. In training, it skips their product."""
    linear, usual = layer.qkv_proj, type(layer).project is DecoderLayer.project
    if not usual or type(linear) is not nn.Linear or linear.bias is not None:
        return layer.project(normed, rotation)[1:]
    both = F.linear(normed, linear.weight[layer.heads * layer.head_dim :])
    keys, values = both.unflatten(-1, (-1, layer.head_dim)).chunk(2, -2)
    return rotate(layer.k_norm(keys) if layer.qk_norm else keys, rotation), values


def additive_mask(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """What attention adds to its scores: minus infinity where ``hidden [..., T]``, and else 0.

    On a GPU its rows start 16 entries apart, or a multiple of that. Otherwise PyTorch would copy it
    into such rows in every layer.
    """
    if hidden.is_cpu:
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    *rows, width = hidden.shape
    padded = hidden.new_zeros(*rows, width + -width % 16, dtype=dtype)
    return padded[..., :width].masked_fill_(hidden, -torch.inf)


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    """Attention without a cache, for training.

    Args:
        queries: ``[B, Q, heads, head_dim]``.
        keys: ``[B, T, kv_heads, head_dim]``.
        values: ``[B, T, kv_heads, head_dim]``.
        visible: ``[B, Q, T]`` true where a query may look, or ``None`` for causal attention.

    Returns:
        ``[B, Q, heads * head_dim]``.
    """
    if visible is not None and queries.is_cpu:  # on a CPU, plain products have the faster backward
        grouped = queries.unflatten(2, (keys.shape[2], -1)).permute(0, 2, 3, 1, 4)
        scores = (grouped.flatten(2, 3) * keys.shape[-1] ** -0.5) @ keys.transpose(
            1, 2
        ).contiguous().mT
        mask = additive_mask(~visible, scores.dtype)[:, None, None]
        weights = (scores.unflatten(2, grouped.shape[2:4]) + mask).softmax(-1).flatten(2, 3)
        mixed = weights @ values.transpose(1, 2).contiguous()
        return mixed.view(grouped.shape).permute(0, 3, 1, 2, 4).flatten(2)
    if not queries.is_cpu:  # the memory-efficient kernel, a T4's best, cannot share key heads
        group = queries.shape[2] // keys.shape[2]
        keys, values = keys.repeat_interleave(group, 2), values.repeat_interleave(group, 2)
    mixed = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=None if visible is None else additive_mask(~visible[:, None], values.dtype),
        is_causal=visible is None,
        enable_gqa=queries.is_cpu,
    )
    return mixed.transpose(1, 2).flatten(2)
