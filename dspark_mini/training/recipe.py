"""Training recipes: the paper's, and one for a budget of minutes."""

import math
from dataclasses import dataclass, replace

from dspark_mini.drafters.kinds import named_kind
from dspark_mini.errors import DSparkError, require_integer

TERMS = ("ce", "soft_ce", "warm_ce", "l1", "confidence")  #: The losses that a recipe weighs.


@dataclass(frozen=True)
class Recipe:
    """Every choice in a training run but the data. The defaults are the small-budget recipe.

    Attributes:
        layers: The backbone's depth.
        feature_depths: Where to tap the target, as fractions of its depth.
        rank: The sequential head's width.
        draft_vocabulary: How many of the most frequent tokens can be drafted. ``None`` is all.
        informed_start: Whether the weights start from informed guesses, or at random.
        batch_size: Sequences per step.
        anchors: Blocks per sequence.
        epochs: Passes over the sequences, unless the number of steps is given.
        muon: Whether the backbone's matrices use Muon. All else uses AdamW.
        learning_rate: The peak rate.
        weight_decay: Applied to Muon's matrices only.
        warmup: The share of steps over which the rate rises.
        cosine: Whether it then falls as a cosine, or stays flat and falls over the last 60%.
        temperature: Divides both models' logits in the losses.
        soft_share: The share of steps, at the start, that use the soft cross-entropy.
        l1_weight: After those, the draft loss is this much L1, and the rest cross-entropy.
        short_share: The share of steps, at the start, that train more blocks of only three slots.
        warm: Whether the soft cross-entropy is taken at temperature 1.5, with weight 2.
        muon_strips: Into how many strips Muon cuts a matrix on a CPU, where it is dear. With more
            strips a step is quicker, and teaches a little less.
    """

    layers: int = 2
    feature_depths: tuple[float, ...] = (0.25, 0.65, 0.92)
    rank: int = 128
    draft_vocabulary: int | None = 8192
    informed_start: bool = True
    batch_size: int = 16
    anchors: int = 32
    epochs: float = 2.5
    muon: bool = True
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    warmup: float = 0.02
    cosine: bool = False
    temperature: float = 0.7
    soft_share: float = 0.7
    l1_weight: float = 0.9
    short_share: float = 0.5
    warm: bool = True
    muon_strips: int = 3

    def __post_init__(self) -> None:
        for name in ("layers", "rank", "batch_size", "anchors", "muon_strips"):
            require_integer(name, getattr(self, name), 1)
        if self.draft_vocabulary is not None:
            require_integer("draft_vocabulary", self.draft_vocabulary, 2)
        for name in ("epochs", "learning_rate", "temperature"):
            if not getattr(self, name) > 0:
                raise DSparkError(f"{name} must be above 0, got {getattr(self, name)!r}.")

    def steps_for(self, examples: int) -> int:
        """How many steps make ``epochs`` passes over ``examples`` sequences."""
        return math.ceil(self.epochs * examples / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate: a function of the step alone, so that resuming cannot disturb it."""
        warmup_steps = math.ceil(self.warmup * steps)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        if self.cosine:
            done = (step - warmup_steps) / (steps - warmup_steps)
            return self.learning_rate * (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * min(1, (1 - step / steps) / 0.6)

    def blocks_at(self, step: int, steps: int, block_size: int) -> tuple[int, int]:
        """Blocks per sequence, and slots per block. The total number of slots stays the same."""
        size = min(3, block_size) if step < self.short_share * steps else block_size
        return self.anchors * block_size // size, size

    def loss_weights_at(self, step: int, steps: int) -> dict[str, float]:
        """The coefficient of each term of :func:`~dspark_mini.training.loop.batch_losses`."""
        if step < self.soft_share * steps:
            return ({"warm_ce": 2.0} if self.warm else {"soft_ce": 1.0}) | {"confidence": 1.0}
        return {"ce": 1 - self.l1_weight, "l1": self.l1_weight, "confidence": 1.0}


SMALL_BUDGET = Recipe()
PAPER = Recipe(
    layers=5,
    feature_depths=(0.03, 0.25, 0.48, 0.7, 0.92),  # layers 1, 9, 17, 25 and 33 of Qwen3-4B's 36
    rank=256,
    draft_vocabulary=None,
    informed_start=False,
    batch_size=512,
    anchors=512,
    epochs=10,
    muon=False,
    learning_rate=6e-4,
    weight_decay=0,
    warmup=0.04,
    cosine=True,
    temperature=1,
    soft_share=0,
    short_share=0,
    warm=False,
)


def named_recipe(name: str, kind: str) -> Recipe:
    """The ``"small"`` or ``"paper"`` recipe for a kind of drafter."""
    if name not in ("small", "paper"):
        raise DSparkError(f"The recipe must be small or paper, got {name!r}.")
    recipe = SMALL_BUDGET if name == "small" else PAPER
    return replace(recipe, **named_kind(kind).recipes.get(name, {}))
