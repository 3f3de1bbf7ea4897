"""To and from the checkpoints of DeepSpec, DeepSeek's own code.

Its drafters carry copies of the target's embedding and output matrix, keep the mask as a row of
that embedding, and score the whole vocabulary.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.loading import TARGETS
from dspark_mini.model.target import Target
from dspark_mini.model.weights import stored_weights

MASK_TOKEN = 151_669  #: The first id that Qwen3's tokenizer leaves unused.
W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj.weight"


def fits_target(stored: Mapping[str, Tensor], raw: Mapping[str, Any], target: Target) -> bool:
    """Whether a checkpoint's copies of the embedding and the output matrix are the target's."""
    pairs = (
        (stored["embed_tokens.weight"], target.embedding),
        (stored["lm_head.weight"], target.head),
    )
    rows = torch.arange(0, len(target.head), 1 + len(target.head) // 1024)
    rows = rows[rows != raw.get("mask_token_id", -1)]  # that row may hold a learned mask
    return raw["num_target_layers"] == target.config.num_hidden_layers and all(
        copy.shape == own.shape
        and torch.allclose(copy[rows].float(), own[rows].float().cpu(), 0.02, 1e-6)
        for copy, own in pairs
    )


def from_deepspec(
    config: DraftConfig, stored: dict[str, Tensor], raw: Mapping[str, Any], target: Target
) -> dict[str, Tensor]:
    """A checkpoint's tensors as our format has them."""
    embedding, _ = stored.pop("embed_tokens.weight"), stored.pop("lm_head.weight")
    if not config.autoregressive:
        require_integer("mask_token_id", raw["mask_token_id"], 0, len(embedding) - 1)
        stored["mask_embedding"] = embedding[raw["mask_token_id"]]
    if "draft_token_ids" in raw and not config.head:
        token_ids = target.check_token_ids(raw["draft_token_ids"], "draft_token_ids")
        stored["vocabulary"] = torch.tensor(token_ids)
    return stored


def to_deepspec(
    model: DrafterWeights, config: DraftConfig
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors of a drafter, as DeepSpec would have saved them."""
    target = model.target
    if target.config.model_type != "qwen3":
        raise DSparkError(f"DeepSpec's format is for Qwen3 targets, and {target.name} is not one.")
    tensors = {name: t.cpu() for name, t in stored_weights(model, config.stack).items()}
    tensors["embed_tokens.weight"] = target.embedding.to("cpu", torch.bfloat16, copy=True)
    tensors["lm_head.weight"] = target.head.cpu()
    extra: dict[str, Any] = {"num_target_layers": target.config.num_hidden_layers}
    extra |= {"layer_types": ["full_attention"] * config.stack.num_hidden_layers}

    if config.autoregressive:
        extra |= {"draft_num_hidden_layers": 1, "step_loss_decay": 0.8}
        extra |= {"target_model_name_or_path": TARGETS.get(target.name, target.name)}
    else:
        mask_token = min(MASK_TOKEN, config.stack.vocab_size - 1)
        tensors["embed_tokens.weight"][mask_token] = tensors.pop("mask_embedding")
        extra |= {"mask_token_id": mask_token, "num_anchors": 512}
    if model.is_restricted:
        vocabulary = tensors.pop("vocabulary")
        if config.head:
            config = _whole_vocabulary(config, tensors, model.index.cpu())
        else:
            extra["draft_token_ids"] = vocabulary.tolist()
    return config.to_dict() | extra | {"dtype": "bfloat16"}, tensors


def _whole_vocabulary(
    config: DraftConfig, tensors: dict[str, Tensor], index: Tensor
) -> DraftConfig:
    """Give the Markov head a row for every token, and let it rule out those that we never guess.

    Eight more dimensions keep the rank a round number. Each token's code is 1 in all of them, so
    W2's entries there are a constant bias.
    """
    if config.head != "vanilla":
        raise DSparkError(f"To export the {config.head} head, train it with --full-vocabulary.")
    outputs = F.pad(tensors[W2], (0, 8, 0, 1))
    outputs[-1, -8:] = -1024
    tensors[W1], tensors[W2] = F.pad(tensors[W1], (0, 8), value=1)[index], outputs[index]
    if config.confidence and config.confidence_sees_token:
        tensors[CONFIDENCE] = F.pad(tensors[CONFIDENCE], (0, 8))
    return replace(config, rank=config.rank + 8)
