"""The shape of a Qwen3 or Llama decoder, read from a Hugging Face ``config.json``."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dspark_mini.errors import DSparkError, require_integer

#: Settings that change the forward pass, each with the only value that we implement.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)


@dataclass(frozen=True)
class ModelConfig:
    """Sizes of a stack of decoder layers. Field names are those of transformers."""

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

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "ModelConfig":
        """Read a config, refusing by name every feature that the forward pass lacks."""
        _refuse_unsupported(raw)
        heads = raw["num_attention_heads"]
        qwen = raw["model_type"] == "qwen3"
        rope = {**raw, **(raw.get("rope_parameters") or {})}  # older files keep it at the top
        return ModelConfig(
            model_type=raw["model_type"],
            num_key_value_heads=raw.get("num_key_value_heads") or heads,
            head_dim=raw.get("head_dim") or (128 if qwen else raw["hidden_size"] // heads),
            rms_norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", 10_000.0)),
            tie_word_embeddings=raw.get("tie_word_embeddings", False),
            **{name: raw[name] for name in _SIZES},
        )

    def to_dict(self) -> dict[str, Any]:
        """The entries of a ``config.json`` that :meth:`from_dict` and transformers both read."""
        raw = asdict(self)
        raw["rope_parameters"] = {"rope_type": "default", "rope_theta": raw.pop("rope_theta")}
        return raw


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if raw.get("model_type") not in ("qwen3", "llama"):
        raise DSparkError(
            f"The architecture {raw.get('model_type')!r} is not supported: use qwen3 or llama."
        )
    for name in _SIZES:
        require_integer(f"{name} in config.json", raw.get(name), 1)
    for name in ("rope_scaling", "rope_parameters"):
        rope = raw.get(name) or {}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind != "default":
            raise DSparkError(f"RoPE scaling ({name} of type {kind!r}) is not supported.")
    settings = {**raw, **(raw.get("rope_parameters") or {})}
    for name, value in _FIXED.items():
        if settings.get(name) not in (value, None):
            raise DSparkError(f"The config sets {name}={settings[name]!r}, which is not supported.")
    sliding = raw["model_type"] == "llama" and raw.get("sliding_window")
    if sliding or set(raw.get("layer_types") or []) - {"full_attention"}:
        raise DSparkError(
            "Sliding window attention (sliding_window, layer_types) is not supported."
        )
