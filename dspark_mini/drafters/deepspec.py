"""To and from the checkpoints of DeepSpec, DeepSeek's own code.

Its drafters carry copies of the target's embedding and output matrix, keep the mask as a row of
that embedding, and score the whole vocabulary.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.loading import TARGETS, split_revision
from dspark_mini.model.target import Target
from dspark_mini.model.weights import stored_weights

MASK_TOKEN = 151_669  #: The first id that Qwen3's tokenizer leaves unused.
W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj.weight"
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
EAGLE_TAPS = 5  #: The feature layers that DeepSpec's Eagle3 trainer insists on.
LEARNED_MASK = (
    "The learned mask is a row of the exported embedding. SGLang uses the target's embedding "
    "instead, so fewer guesses may pass there. For a Qwen3 target, --format sglang allows for that."
)

#: A checkpoint's config and tensors, and what its user should know about other programs.
Export = tuple[dict[str, Any], dict[str, Tensor], list[str]]


def is_copy(copy: Tensor, own: Tensor, mask_token: int = -1) -> bool:
    """Whether a matrix is the target's ``own``, but for rounding and a learned mask."""
    rows = torch.arange(0, len(own), 1 + len(own) // 1024)
    rows = rows[rows != mask_token]
    return copy.shape == own.shape and torch.allclose(
        copy[rows].float(), own[rows].float().cpu(), 0.02, 1e-6
    )


def fits_target(stored: Mapping[str, Tensor], raw: Mapping[str, Any], target: Target) -> bool:
    """Whether a checkpoint's copies of the embedding and the output matrix are the target's."""
    return (
        raw["num_target_layers"] == target.config.num_hidden_layers
        and is_copy(stored[EMBEDDING], target.embedding, raw.get("mask_token_id", -1))
        and is_copy(stored[OUTPUT], target.head)
    )


def from_deepspec(
    config: DraftConfig, stored: dict[str, Tensor], raw: Mapping[str, Any], target: Target
) -> dict[str, Tensor]:
    """A checkpoint's tensors as our format has them."""
    embedding, _ = stored.pop(EMBEDDING), stored.pop(OUTPUT)
    if not config.autoregressive:
        require_integer("mask_token_id", raw["mask_token_id"], 0, len(embedding) - 1)
        stored["mask_embedding"] = embedding[raw["mask_token_id"]]
    if "draft_token_ids" in raw and not config.head:
        token_ids = target.check_token_ids(raw["draft_token_ids"], "draft_token_ids")
        stored["vocabulary"] = torch.tensor(token_ids)
    return stored


def whole_weights(model: DrafterWeights, config: DraftConfig) -> dict[str, Tensor]:
    """A drafter's tensors, with the target's two matrices and a code for every token, by id."""
    tensors = {name: t.cpu() for name, t in stored_weights(model, config.stack).items()}
    tensors[EMBEDDING] = model.target.embedding.to("cpu", torch.bfloat16, copy=True)
    tensors[OUTPUT] = model.target.head.cpu()
    if isinstance(model, DraftModel) and config.head:
        tokens = torch.arange(len(model.index), device=model.index.device)
        tensors[W1] = tensors[W1][model.head_inputs(tokens).cpu()]
    return tensors


def embed_mask(tensors: dict[str, Tensor]) -> tuple[int, bool]:
    """Move the mask into the embedding. Returns its token, and whether that row had to change."""
    embedding, mask = tensors[EMBEDDING], tensors.pop("mask_embedding").bfloat16()
    if same := (embedding == mask).all(1).nonzero().flatten().tolist():
        return same[0], False
    token = min(MASK_TOKEN, len(embedding) - 1)
    embedding[token] = mask
    return token, True


def to_deepspec(model: DrafterWeights, config: DraftConfig, sglang: bool = False) -> Export:
    """A drafter as DeepSpec would have saved it.

    With ``sglang``, it has a Markov head and the target's own embedding, as SGLang needs.
    """
    target = model.target
    if target.config.model_type != "qwen3":
        raise DSparkError(f"DeepSpec's format is for Qwen3 targets, and {target.name} is not one.")
    if settings := config.unpackable():
        raise DSparkError(f"DeepSpec's format has no place for {settings}: use speculators'.")
    tensors, caveats = whole_weights(model, config), []
    extra: dict[str, Any] = {"num_target_layers": target.config.num_hidden_layers}
    extra |= {"layer_types": ["full_attention"] * config.stack.num_hidden_layers}

    if config.autoregressive:
        extra |= {"draft_num_hidden_layers": 1, "step_loss_decay": 0.8}
        extra |= {"target_model_name_or_path": source_of(target)}
        config = _five_taps(config, tensors, target.config.num_hidden_layers)
        if (count := len(config.feature_layers)) != EAGLE_TAPS:
            caveats.append(f"DeepSpec's Eagle3 trainer wants 5 feature layers, not these {count}.")
    elif sglang:
        mask_token, learned = _nearest_token(tensors)
        extra |= {"mask_token_id": mask_token, "num_anchors": 512}
        if learned:
            caveats.append(
                f"The learned mask became the nearest row of the target's embedding, {mask_token}. "
                "To see what that costs, run dspark compare on the drafter and this export."
            )
        config = config if config.head else _idle_head(config, tensors, len(model.vocabulary))
    else:
        mask_token, learned = embed_mask(tensors)
        extra |= {"mask_token_id": mask_token, "num_anchors": 512}
        if learned:
            caveats.append(LEARNED_MASK)
        if not config.head:
            caveats.append("SGLang refuses markov_rank=0, as DFlash has: use --format sglang.")
    if model.is_restricted:
        vocabulary = tensors.pop("vocabulary")
        if config.head:
            config = _whole_vocabulary(config, tensors, model.index.cpu())
        else:
            extra["draft_token_ids"] = vocabulary.tolist()
            caveats.append(
                "The format has no draft vocabulary, so other programs will let this drafter guess "
                "tokens that it was not trained on. To avoid that, train with --full-vocabulary."
            )
    config = replace(config, head_reads_all=False)
    return config.to_dict() | extra | {"dtype": "bfloat16"}, tensors, caveats


def source_of(target: Target) -> str:
    """The target's hub id, or its folder."""
    source = TARGETS.get(target.name, target.name)
    folder = Path(source).expanduser()
    return str(folder.resolve()) if folder.is_dir() else split_revision(source)[0]


def _nearest_token(tensors: dict[str, Tensor]) -> tuple[int, bool]:
    """Drop the mask. Returns the token whose row is nearest to it, and whether they differ."""
    mask = tensors.pop("mask_embedding").bfloat16().float()
    gaps = torch.cat([(rows.float() - mask).norm(dim=1) for rows in tensors[EMBEDDING].split(4096)])
    return int(gaps.argmin()), bool(gaps.min() > 0)


def _idle_head(config: DraftConfig, tensors: dict[str, Tensor], outputs: int) -> DraftConfig:
    """Add a Markov head whose bias is zero."""
    tensors[W1], tensors[W2] = torch.zeros(config.stack.vocab_size, 8), torch.zeros(outputs, 8)
    return replace(config, head="vanilla", rank=8, confidence_sees_token=False)


def _five_taps(config: DraftConfig, tensors: dict[str, Tensor], depth: int) -> DraftConfig:
    """Add feature layers with weights of zero, each as far as it can be from the others."""
    width, taps = config.stack.hidden_size, set(config.feature_layers)
    weights = dict(zip(config.feature_layers, tensors["fc.weight"].split(width, 1), strict=True))
    while len(taps) < min(EAGLE_TAPS, depth - 1):  # the last layer is never tapped
        taps.add(max(range(depth - 1), key=lambda i: min(abs(i - tap) for tap in taps)))
    zeros = torch.zeros(width, width)
    tensors["fc.weight"] = torch.cat([weights.get(tap, zeros) for tap in sorted(taps)], 1)
    return replace(config, feature_layers=tuple(sorted(taps)))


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
    tensors[W1], tensors[W2] = F.pad(tensors[W1], (0, 8), value=1), outputs[index]
    if config.confidence and config.confidence_sees_token:
        tensors[CONFIDENCE] = F.pad(tensors[CONFIDENCE], (0, 8))
    return replace(config, rank=config.rank + 8)
