"""An untrained drafter: its shape, its vocabulary and its first weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspark_mini.drafters.checkpoint import blank_model
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.kinds import named_kind
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.model.target import Target
from dspark_mini.training.features import Example, Examples
from dspark_mini.training.recipe import Recipe
from dspark_mini.training.responses import Response


def draft_config(
    kind: str, target: Target, recipe: Recipe, block_size: int = 7, head: str = "vanilla"
) -> DraftConfig:
    """The shape that ``recipe`` gives a kind of drafter. Only ``"dspark"`` uses ``head``."""
    options = {"block_size": block_size, **named_kind(kind).options}
    if "head" in options:
        options |= {"head": head, "rank": recipe.rank}
    return DraftConfig.for_target(target.config, recipe.layers, recipe.feature_depths, **options)


def frequent_tokens(
    responses: Sequence[Response], size: int | None, vocab_size: int
) -> Tensor | None:
    """The ids ``[size]`` of the commonest response tokens, or ``None`` if all tokens fit."""
    if size is None or size >= vocab_size:
        return None
    tokens = torch.tensor([token for response in responses for token in response.token_ids])
    # Among equal counts, low ids win: tokenizers number their most common merges first.
    ranking = tokens.bincount(minlength=vocab_size).argsort(descending=True, stable=True)
    return ranking[:size].sort().values


def feature_scale(examples: Examples) -> Tensor:
    """``[f * D]`` a power of two for each feature channel that brings its size close to 1.

    Late layers and a few outlier channels are many times larger than the rest, and would drown
    them. The first token is left out: models park enormous values there.
    """
    rows = torch.cat([example.features[1:] for example in _sample(examples)]).float()
    return 2 ** -rows.square().mean(0).sqrt().clamp(min=1e-4).log2().round()


@torch.no_grad()
def new_model(
    config: DraftConfig,
    target: Target,
    recipe: Recipe,
    examples: Examples,
    vocabulary: Tensor | None = None,
    seed: int = 0,
) -> Any:
    """A model with seeded starting weights. The backbone's do not depend on the heads."""
    model = blank_model(config, target, vocabulary, seed)
    backbone = model.backbone
    if not config.autoregressive:
        backbone.mask_embedding.copy_(target.embedding.float().mean(0))
    backbone.fc.weight *= feature_scale(examples).to(target.device)
    if recipe.informed_start:
        # Logits that spread by less than 1, so that early mistakes are mild. No channel of the
        # output matrix counts for more than another. The first states are embeddings, which a tied
        # matrix would recognise, so mixed signs disguise them.
        spreads = target.head.float().std(0)
        backbone.norm.weight.copy_(0.72 / len(spreads) ** 0.5 / spreads.clamp(spreads.mean() / 4))
        backbone.norm.weight[::2] *= -1
        for name, weight in backbone.named_parameters():
            if "o_proj" in name or "down_proj" in name:
                nn.init.zeros_(weight)
        _favour_recent_context(model, examples)
        if config.autoregressive:
            _favour_own_row(model)
        if config.head:
            start_codes(model.markov_head.markov_w1, target.embedding[model.vocabulary])
    return model


def _favour_recent_context(model: DrafterWeights, examples: Examples) -> None:
    """Start two thirds of the heads off looking at the latest context, which is slow to learn.

    If queries and keys share a constant vector in RoPE's fast-turning components, their product
    falls with distance. The projections have no bias, so their mean input supplies the constant.
    """
    backbone, stack, device = model.backbone, model.config.stack, model.target.device
    sample = _sample(examples)
    features = torch.cat([example.features[1:] for example in sample]).to(device, torch.float32)
    embedded = model.target.embedding[torch.cat([example.tokens for example in sample]).to(device)]
    mean_query, mean_key = (
        F.rms_norm(x.float(), x.shape[-1:], eps=stack.rms_norm_eps).mean(0)
        for x in (embedded, backbone.fc(features))
    )
    if model.config.autoregressive:  # its queries and keys both read a token beside a state
        mean_query = mean_key = torch.cat([mean_query, mean_key])

    constant = (
        3.5 * (torch.arange(stack.head_dim, device=device) < stack.head_dim * 3 / 16)[:, None]
    )
    heads, kv_heads = stack.num_attention_heads, math.ceil(stack.num_key_value_heads * 2 / 3)
    for layer in backbone.layers:
        weight = layer.get_parameter("qkv_proj.weight").view(-1, stack.head_dim, len(mean_key))
        queries = weight[: kv_heads * heads // stack.num_key_value_heads]
        queries += constant * mean_query / mean_query.square().sum()
        weight[heads : heads + kv_heads] += constant * mean_key / mean_key.square().sum()
        for norm in ("q_norm", "k_norm"):
            layer.get_parameter(f"{norm}.weight").fill_(1.6)  # sharp enough for distance to tell


def _favour_own_row(model: DrafterWeights) -> None:
    """Start one query head of each group equal to its key head, so that it looks at its own row.

    That is the only way by which the latest token reaches Eagle3's residual stream.
    """
    stack, weight = model.config.stack, model.backbone.layers[0].qkv_proj.weight
    heads, kv_heads = stack.num_attention_heads, stack.num_key_value_heads
    weight = weight.view(-1, stack.head_dim, weight.shape[1])
    weight[: heads : heads // kv_heads] = weight[heads : heads + kv_heads]


def _sample(examples: Examples) -> list[Example]:
    return [examples[i] for i in range(0, len(examples), math.ceil(len(examples) / 32))]


@torch.no_grad()
def start_codes(codes: nn.Embedding, embedding: Tensor) -> None:
    """Start a Markov head's W1 at the leading singular vectors of ``embedding [S, D]``."""
    centred = embedding.float() - embedding.float().mean(0)
    vectors = torch.linalg.svd(centred, full_matrices=False).U[:, : codes.embedding_dim]
    codes.weight[: len(vectors), : vectors.shape[1]] = vectors * len(vectors) ** 0.5
