"""The shape of a DSpark, DFlash or Eagle3 drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dspark_mini.drafters.heads import HEADS
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.transformer import check_feature_layers

PARALLEL, AUTOREGRESSIVE = "Qwen3DSparkModel", "Qwen3Eagle3Model"  #: DeepSpec's names.


@dataclass(frozen=True)
class DraftConfig:
    """What a drafter is made of. DFlash is the case with neither head.

    Attributes:
        stack: Its decoder layers: the target's widths, but its own depth.
        feature_layers: The target layers that it reads.
        block_size: Guesses per round.
        head: The sequential head: ``"vanilla"`` (Markov), ``"gated"``, ``"rnn"`` or ``None``.
        rank: The width of the sequential head.
        confidence: Whether it has a confidence head.
        confidence_sees_token: Whether that head also reads the previous token.
        autoregressive: Whether it is Eagle3, which has one layer and neither head.
        window: How far back it looks when it decodes. Distances that training never showed it
            would only distract it. ``None`` is the whole context.
    """

    stack: ModelConfig
    feature_layers: tuple[int, ...]
    block_size: int = 7
    head: str | None = None
    rank: int = 128
    confidence: bool = False
    confidence_sees_token: bool = True
    autoregressive: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        require_integer("block_size", self.block_size, 1, 64)
        require_integer("The number of layers", self.stack.num_hidden_layers, 1, 64)
        if self.window is not None:
            require_integer("context_window", self.window, self.block_size)
        if self.autoregressive and self.stack.num_hidden_layers != 1:
            raise DSparkError(f"Eagle3 has one layer, not {self.stack.num_hidden_layers}.")
        if self.head is not None:
            require_integer("The head's rank", self.rank, 1)
            if self.head not in HEADS:
                raise DSparkError(f"The head must be one of {', '.join(HEADS)}, not {self.head!r}.")

    @staticmethod
    def for_target(
        target: ModelConfig,
        layers: int = 2,
        feature_depths: Sequence[float] = (0.25, 0.65, 0.92),
        **options: Any,
    ) -> "DraftConfig":
        """A drafter of ``layers`` Qwen3 layers that taps the target at fractions of its depth."""
        depth = target.num_hidden_layers
        taps = {min(int(depth * fraction), depth - 2) for fraction in feature_depths}
        stack = replace(target, model_type="qwen3", num_hidden_layers=layers)
        config = DraftConfig(stack, **{"feature_layers": tuple(sorted(taps)), **options})
        check_feature_layers(config.feature_layers, depth)
        return config

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "DraftConfig":
        """Read the keys of DeepSpec's ``config.json``."""
        rank, autoregressive = raw.get("markov_rank", 0), raw["architectures"] == [AUTOREGRESSIVE]
        return DraftConfig(
            stack=ModelConfig.from_dict(raw),
            feature_layers=tuple(raw["target_layer_ids"]),
            block_size=raw["ttt_length" if autoregressive else "block_size"],
            head=raw.get("markov_head_type", "vanilla") if rank else None,
            rank=rank,
            confidence=raw.get("enable_confidence_head", False),
            confidence_sees_token=raw.get("confidence_head_with_markov", False),
            autoregressive=autoregressive,
            window=raw.get("context_window"),
        )

    def to_dict(self) -> dict[str, Any]:
        """The inverse of :meth:`from_dict`."""
        shared = self.stack.to_dict() | {
            "tie_word_embeddings": False,
            "target_layer_ids": list(self.feature_layers),
            "context_window": self.window,
        }
        if self.autoregressive:
            return shared | {"architectures": [AUTOREGRESSIVE], "ttt_length": self.block_size}
        return shared | {
            "architectures": [PARALLEL],
            "block_size": self.block_size,
            "markov_rank": self.rank if self.head else 0,
            "markov_head_type": self.head,
            "enable_confidence_head": self.confidence,
            "confidence_head_with_markov": self.confidence_sees_token,
        }
