"""To and from the DSpark and DFlash checkpoints of ``speculators``, vLLM's training library.

The tensors have DeepSpec's names, but the target's two matrices may be left out. A draft vocabulary
is stored as ``d2t``, each token's id less its index. Taps are numbered one higher than ours, and
``block_size`` counts slots, of which the anchor's may predict nothing. Layers with a sliding window
are causal within the block, unless the config says otherwise.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.deepspec import (
    EMBEDDING,
    LEARNED_MASK,
    OUTPUT,
    W1,
    W2,
    Export,
    embed_mask,
    is_copy,
    source_of,
    whole_weights,
)
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.config import ARCHITECTURES, ModelConfig
from dspark_mini.model.target import Target

KIND, LAYERS, TAPS = (
    "speculators_model_type",
    "transformer_layer_config",
    "aux_hidden_state_layer_ids",
)
FULL, SLIDING = "full_attention", "sliding_attention"
_DFLASH = {
    "block_size": 8,
    "sample_from_anchor": False,
    "sliding_window_non_causal": False,
    "markov_rank": 0,
    "markov_head_type": "vanilla",
    "enable_confidence_head": False,
    "confidence_head_with_markov": True,
}
#: What speculators takes a setting to be when a config leaves it out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": _DFLASH,
    "dspark": _DFLASH
    | {"sample_from_anchor": True, "markov_rank": 256, "enable_confidence_head": True},
}
_READ = {KIND, LAYERS, TAPS, *_DFLASH, "speculators_config", "draft_vocab_size", "mask_token_id"}
_READ |= {"target_hidden_size", "target_layer_ids", "num_target_layers", "causal", "is_causal"}
#: Keys that do not change the draft. ``auto_map`` names code, which is never fetched or run.
_INERT = {"architectures", "auto_map", "model_type", "dtype", "torch_dtype", "tie_word_embeddings"}
_INERT |= {"speculators_version", "transformers_version", "_name_or_path", "use_cache"}
_INERT |= {"max_anchors", "num_anchors", "bos_token_id", "eos_token_id", "pad_token_id"}


def mismatch(stored: Mapping[str, Tensor], raw: Mapping[str, Any], target: Target) -> str | None:
    """Why a checkpoint is not for ``target``, or ``None`` if it is.

    Its copies of the target's matrices decide. If it has none, the name of its verifier must.
    """
    raw, own = _settings(raw), target.config
    for name, size, expected in (
        ("hidden_size", raw[LAYERS]["hidden_size"], own.hidden_size),
        ("vocab_size", raw[LAYERS]["vocab_size"], own.vocab_size),
        ("target_hidden_size", raw.get("target_hidden_size"), own.hidden_size),
        ("num_target_layers", raw.get("num_target_layers"), own.num_hidden_layers),
    ):
        if size not in (None, expected):
            return f"its {name} is {size!r}, not {expected}"
    vocabulary = _vocabulary(stored, raw, target)
    head = target.head if vocabulary is None else target.head[vocabulary]
    for name, matrix in (EMBEDDING, target.embedding), (OUTPUT, head):
        if name in stored and not is_copy(stored[name], matrix, raw["mask_token_id"]):
            return f"its {name} is not the target's"
    verifier = raw["speculators_config"]["verifier"]["name_or_path"]
    names = re.split(r"[/\\]|--", str(verifier).lower())  # it may be a path in the hub's cache
    if {EMBEDDING, OUTPUT} & set(stored) or Path(source_of(target)).name.lower() in names:
        return None
    return (
        f"its verifier's name_or_path is {verifier!r}. If that is this model, correct config.json"
    )


def from_speculators(
    stored: Mapping[str, Tensor], raw: Mapping[str, Any], target: Target
) -> tuple[DraftConfig, dict[str, Tensor]]:
    """A checkpoint's config and tensors, as our format has them."""
    raw = _settings(raw)
    config, vocabulary = _config(raw, target), _vocabulary(stored, raw, target)
    borrowed = (EMBEDDING, OUTPUT, "d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")
    tensors = {name: tensor for name, tensor in stored.items() if name not in borrowed}
    tensors["mask_embedding"] = stored.get(EMBEDDING, target.embedding)[raw["mask_token_id"]]
    if vocabulary is not None:
        tensors["vocabulary"], tokens = vocabulary, torch.arange(target.config.vocab_size)
        if config.head and tensors[W1].shape[:1] == tokens.shape:
            others = tokens[~torch.isin(tokens, vocabulary)]
            tensors[W1] = tensors[W1][torch.cat([vocabulary, others])]
    return replace(config, head_reads_all=bool(config.head) and vocabulary is not None), tensors


def to_speculators(model: DrafterWeights, config: DraftConfig) -> Export:
    """A drafter as speculators would have saved it, but with the target's two matrices."""
    if config.autoregressive:
        raise DSparkError("Only DSpark and DFlash export to speculators' format, not Eagle3.")
    tensors, target, caveats = whole_weights(model, config), model.target, []
    mask_token, learned = embed_mask(tensors)
    if model.is_restricted:
        vocabulary, order = tensors.pop("vocabulary").sort()
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(target.config.vocab_size), vocabulary)
        tensors[OUTPUT] = tensors[OUTPUT][vocabulary]
        if config.head:
            tensors[W2] = tensors[W2][order]
    if learned:
        caveats += [
            LEARNED_MASK,
            "So does speculators if the config names a verifier, so it names none. To train it "
            f"further there, set speculators_config.verifier.name_or_path to {source_of(target)}.",
        ]

    kind = "dspark" if config.head or config.confidence else "dflash"
    slots = config.block_size + (not config.anchor_predicts)
    raw = {
        KIND: kind,
        "architectures": [{"dspark": "DSparkDraftModel", "dflash": "DFlashDraftModel"}[kind]],
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": config.block_size}
            ],
            "default_proposal_method": "greedy",
            "verifier": {
                "name_or_path": None if learned else source_of(target),
                "architectures": [ARCHITECTURES[target.config.model_type]],
            },
        },
        LAYERS: _exported_layers(config, slots),
        TAPS: [layer + 1 for layer in config.feature_layers],
        "block_size": slots,
        "sample_from_anchor": config.anchor_predicts,
        "sliding_window_non_causal": not config.causal_layers,
        "draft_vocab_size": len(model.vocabulary),
        "mask_token_id": mask_token,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
    if kind == "dspark":
        raw |= {
            "markov_rank": config.rank if config.head else 0,
            "markov_head_type": config.head or "vanilla",
            "enable_confidence_head": config.confidence,
            "confidence_head_with_markov": bool(config.head) and config.confidence_sees_token,
        }
    return raw, tensors, caveats


def _settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A config with its defaults filled in. What we would not apply is refused."""
    if raw[KIND] not in list(_DEFAULTS):
        raise DSparkError(f"{KIND} must be dspark or dflash, not {raw[KIND]!r}.")
    settings = _DEFAULTS[raw[KIND]] | {k: v for k, v in raw.items() if v is not None}
    if unknown := set(settings) - _READ - _INERT:
        raise DSparkError(f"The drafter's config sets {min(unknown)!r}, which is not supported.")
    for name, like in (_DFLASH | {LAYERS: {}, "causal": True, "is_causal": True}).items():
        if type(value := settings.get(name, like)) is not type(like):
            raise DSparkError(f"{name} must be of type {type(like).__name__}, got {value!r}.")
    return settings


def _vocabulary(
    stored: Mapping[str, Tensor], raw: Mapping[str, Any], target: Target
) -> Tensor | None:
    everything = target.config.vocab_size
    require_integer("mask_token_id", raw.get("mask_token_id"), 0, everything - 1)
    size = raw.get("draft_vocab_size", len(stored.get("d2t", range(everything))))
    if size == everything:
        return None
    offsets = stored["d2t"]
    if offsets.shape == (size,) and not offsets.is_floating_point():
        tokens = offsets + torch.arange(size)
        if len(tokens[(tokens >= 0) & (tokens < everything)].unique()) == size > 0:
            return tokens
    raise DSparkError(f"d2t must give draft_vocab_size={size!r} different tokens of the target.")


def _config(raw: Mapping[str, Any], target: Target) -> DraftConfig:
    layers, slots, rank = dict(raw[LAYERS]), raw["block_size"], raw["markov_rank"]
    kinds, reach = layers.pop("layer_types", None), layers.pop("sliding_window", None)
    stated = (layers.pop("is_causal", None), raw.get("is_causal"), raw.get("causal"))
    layers["use_sliding_window"] = False
    layers["head_dim"] = ModelConfig.from_dict(layers).head_dim
    stack = ModelConfig.from_dict(layers | {"model_type": "qwen3"})  # whatever they are called

    every = range(stack.num_hidden_layers)
    kinds = kinds or [FULL] * len(every)
    if not isinstance(kinds, list) or kinds.count(FULL) + kinds.count(SLIDING) != len(every):
        raise DSparkError(f"layer_types must be {FULL} or {SLIDING} for each layer, got {kinds!r}.")
    sliding = tuple(i for i in every if kinds[i] == SLIDING)
    if sliding:
        require_integer("sliding_window", reach, 0)
    causal = () if raw["sliding_window_non_causal"] else sliding
    if (is_causal := next((x for x in stated if x is not None), None)) is not None:
        causal = tuple(every) if is_causal else ()
    if rank and raw["markov_head_type"] == "rnn" and not raw["sample_from_anchor"]:
        raise DSparkError("The rnn head is not supported with sample_from_anchor=False.")
    return DraftConfig(
        stack,
        _feature_layers(raw, target.config.num_hidden_layers),
        block_size=slots - (not raw["sample_from_anchor"]),
        head=raw["markov_head_type"] if rank else None,
        rank=rank,
        confidence=raw["enable_confidence_head"],
        confidence_sees_token=raw["confidence_head_with_markov"],
        window=reach + slots
        if sliding
        else None,  # theirs ends at the anchor, ours after the block
        causal_layers=causal,
        unwindowed_layers=tuple(i for i in every if sliding and i not in sliding),
        anchor_predicts=raw["sample_from_anchor"],
    )


def _feature_layers(raw: Mapping[str, Any], depth: int) -> tuple[int, ...]:
    """The taps, in our numbering. Some configs have DeepSpec's key, which is in it already."""
    name, shift = ("target_layer_ids", 0) if "target_layer_ids" in raw else (TAPS, 1)
    taps = raw[name]
    if not isinstance(taps, list) or not taps:
        raise DSparkError(f"{name} must be a list of layers, got {taps!r}.")
    for tap in taps:
        require_integer(f"Each of {name}", tap, shift - 1, depth - 2 + shift)
    if raw.get(TAPS, taps) not in (taps, [tap + 1 for tap in taps]):
        raise DSparkError(f"target_layer_ids and {TAPS} name different layers.")
    return tuple(tap - shift for tap in taps)


def _exported_layers(config: DraftConfig, slots: int) -> dict[str, Any]:
    """Only sliding layers can be causal, so one with no window gets one that is never reached."""
    every, stack = range(config.stack.num_hidden_layers), config.stack
    sliding, reach = config.causal_layers, stack.max_position_embeddings
    if config.window is not None:
        sliding = tuple(i for i in every if i not in config.unwindowed_layers)
        reach = max(config.window - slots, 0)
    if config.causal_layers not in ((), sliding):
        raise DSparkError("In speculators' format, the causal layers must be the windowed ones.")
    layers = stack.to_dict() | {
        "tie_word_embeddings": False,
        "layer_types": [SLIDING if i in sliding else FULL for i in every],
        "use_sliding_window": bool(sliding),
        "sliding_window": reach if sliding else None,
    }
    # vLLM takes a DSpark's sliding layers to be causal unless this key says that they are not.
    return layers if config.causal_layers else layers | {"is_causal": False}
