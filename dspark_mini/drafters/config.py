"""The shape of a DSpark, DFlash or Eagle3 drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dspark_mini.drafters.heads import HEADS
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.transformer import check_feature_layers

PARALLEL, AUTOREGRESSIVE = "Qwen3DSparkModel", "Qwen3Eagle3Model"  #: DeepSpec's names.
#: Settings that DeepSpec's models lack. A config holds them only where they are not the default.
EXTRAS = ("causal_layers", "unwindowed_layers", "anchor_predicts", "head_reads_all")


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
        causal_layers: Its layers in which a slot does not see the later slots.
        unwindowed_layers: Its layers that see the whole context, whatever the ``window``.
        anchor_predicts: Whether the anchor's slot gives the first guess. If not, there is one more
            slot, and each mask predicts its own position.
        head_reads_all: Whether the sequential head has a code for each token outside the draft
            vocabulary, instead of one for them all.
        fits_float16: Whether its states are taken to stay in float16's range. If not, it decodes
            in float32 beside a float16 target.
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
    causal_layers: tuple[int, ...] = ()
    unwindowed_layers: tuple[int, ...] = ()
    anchor_predicts: bool = True
    head_reads_all: bool = False
    fits_float16: bool = True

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

    def extras(self) -> dict[str, Any]:
        """The settings that make this a model which DeepSpec does not have."""
        settings = {name: getattr(self, name) for name in EXTRAS}
        return {k: v for k, v in settings.items() if v != getattr(DraftConfig, k)}

    def unpackable(self) -> str:
        """The settings, in words, that the blocks of anchor packing cannot follow."""
        settings = {
            "causal blocks": self.causal_layers,
            "an anchor that predicts nothing": not self.anchor_predicts,
        }
        return " and ".join(words for words, is_set in settings.items() if is_set)

    def require_trainable(self) -> None:
        """Refuse a drafter that training would run in another way than decoding does."""
        if settings := self.unpackable():
            raise DSparkError(
                f"A drafter with {settings} decodes here, but only speculators can train it."
            )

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
            causal_layers=tuple(raw.get("causal_layers", ())),
            unwindowed_layers=tuple(raw.get("unwindowed_layers", ())),
            anchor_predicts=raw.get("anchor_predicts", True),
            head_reads_all=raw.get("head_reads_all", False),
            fits_float16=raw.get("fits_float16", True),
        )

    def to_dict(self) -> dict[str, Any]:
        """The inverse of :meth:`from_dict`."""
        shared = self.stack.to_dict() | {
            "tie_word_embeddings": False,
            "target_layer_ids": list(self.feature_layers),
            "context_window": self.window,
        }
        shared |= self.extras() | ({} if self.fits_float16 else {"fits_float16": False})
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
