"""The shape of a Qwen3, Qwen2 or Llama decoder, read from a Hugging Face ``config.json``."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dspark_mini.errors import DSparkError, require_integer

#: Each ``model_type`` that we implement, with its class in transformers.
ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "llama": "LlamaForCausalLM",
}
#: Settings that change the forward pass, each with the only value that we implement.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "quantization_config": None,
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_ORIGINAL = "original_max_position_embeddings"
#: The kinds of RoPE whose frequencies do not depend on the text's length, with their settings.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate")
    + ("mscale", "mscale_all_dim"),
}
_ROPE_ENTRIES = ("rope_parameters", "rope_scaling")


@dataclass(frozen=True)
class ModelConfig:
    """Sizes of a stack of decoder layers. Field names are those of transformers.

    ``rope_scaling`` holds RoPE's settings other than its base, as sorted (name, value) pairs.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    rope_scaling: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "ModelConfig":
        """Read a config as transformers does, refusing by name what the forward pass lacks."""
        _refuse_unsupported(raw)
        read = _transformers_config(raw)
        heads, rope = read.num_attention_heads, read.rope_parameters
        head_dim = getattr(read, "head_dim", None) or read.hidden_size // heads
        if head_dim % 2 or heads % read.num_key_value_heads:
            raise DSparkError(
                "In config.json, head_dim must be even, and num_key_value_heads must divide "
                "num_attention_heads."
            )
        _require_positive("rope_theta", rope["rope_theta"])
        names = ("rope_type", *_ROPE_TYPES[rope["rope_type"]])
        scaling = sorted((name, rope[name]) for name in names if rope.get(name) is not None)
        return ModelConfig(
            model_type=read.model_type,
            head_dim=head_dim,
            rms_norm_eps=read.rms_norm_eps,
            rope_theta=float(rope["rope_theta"]),
            tie_word_embeddings=read.tie_word_embeddings,
            rope_scaling=() if rope["rope_type"] == "default" else tuple(scaling),
            **{name: getattr(read, name) for name in _SIZES},
        )

    def to_dict(self) -> dict[str, Any]:
        """The entries of a ``config.json`` that :meth:`from_dict` and transformers both read."""
        raw = asdict(self)
        rope = {"rope_type": "default", "rope_theta": raw.pop("rope_theta")}
        raw["rope_parameters"] = rope | dict(raw.pop("rope_scaling"))
        return raw

    def to_transformers(self) -> Any:
        """The same as one of transformers' config objects."""
        return _transformers_config(self.to_dict())


def _transformers_config(raw: Mapping[str, Any]) -> Any:
    """Let transformers fill in its defaults and bring older layouts up to date."""
    from transformers import AutoConfig

    names = [*ModelConfig.__dataclass_fields__, *_ROPE_ENTRIES, _ORIGINAL]
    try:
        config = AutoConfig.for_model(**{n: copy.deepcopy(raw[n]) for n in names if n in raw})
        config.standardize_rope_params()
    except Exception as error:  # its validators' errors share no base class
        reason = " ".join(str(error).split())
        raise DSparkError(f"transformers cannot read config.json: {reason!r}") from None
    return config


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if raw.get("model_type") not in list(ARCHITECTURES):
        raise DSparkError(
            f"The architecture {raw.get('model_type')!r} is not supported: "
            f"use {', '.join(ARCHITECTURES)}."
        )
    for name in (*_SIZES, "head_dim", _ORIGINAL):
        if raw.get(name) is not None:
            most = 2**10 if name == "num_hidden_layers" else 2**24
            require_integer(f"{name} in config.json", raw[name], 1, most)
    if "rms_norm_eps" in raw:
        _require_positive("rms_norm_eps", raw["rms_norm_eps"])
    _refuse_changes(raw)
    newer, older = (_rope_settings(name, raw.get(name) or {}) for name in _ROPE_ENTRIES)
    if older and "rope_theta" in newer and "rope_theta" not in {**raw, **older}:
        raise DSparkError(
            "In config.json, rope_scaling replaces rope_parameters and loses its rope_theta. "
            "Put all of RoPE's settings in rope_parameters."
        )
    layers = raw.get("layer_types") or []
    sliding = raw["model_type"] == "llama" and raw.get("sliding_window")
    if sliding or not isinstance(layers, list) or any(kind != "full_attention" for kind in layers):
        raise DSparkError(
            "Sliding window attention (sliding_window, layer_types) is not supported."
        )


def _refuse_changes(settings: Mapping[str, Any]) -> None:
    for name, value in _FIXED.items():
        if settings.get(name) not in (value, None):
            raise DSparkError(f"The config sets {name}={settings[name]!r}, which is not supported.")


def _rope_settings(entry: str, rope: Any) -> Mapping[str, Any]:
    """Check the value of ``rope_parameters`` or ``rope_scaling``."""
    if not isinstance(rope, Mapping):
        raise DSparkError(f"{entry} in config.json must be an object, got {rope!r}.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in list(_ROPE_TYPES):
        raise DSparkError(
            f"RoPE scaling ({entry} of type {kind!r}) is not supported: "
            f"use {', '.join(_ROPE_TYPES)}."
        )
    _refuse_changes(rope)
    for name, value in rope.items():
        if name not in ("rope_type", "type", "rope_theta", *_ROPE_TYPES[kind], *_FIXED):
            raise DSparkError(f"{entry} sets {name!r}, which RoPE of type {kind!r} does not use.")
        if name in _ROPE_TYPES[kind] and value is not None and not isinstance(value, bool):
            _require_positive(name, value)
    if kind != "default":
        _require_positive(f"The factor of {entry}", rope.get("factor"))
    return rope


def _require_positive(name: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise DSparkError(f"{name} in config.json must be a number above 0, got {value!r}.")
