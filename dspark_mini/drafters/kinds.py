"""The kinds of drafter that have weights. All that tells one from another by name is here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dspark_mini.errors import DSparkError


@dataclass(frozen=True)
class Kind:
    """A named way to make a drafter.

    Attributes:
        options: What it sets in a :class:`.DraftConfig`.
        recipes: What it changes in each named recipe.
        released: The end of the name of DeepSeek's released checkpoints.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    recipes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    released: str = "block7"


KINDS = {
    "dspark": Kind({"head": "vanilla", "confidence": True}),
    # The paper trains DFlash on cross-entropy alone, and Eagle3 on the soft one throughout.
    "dflash": Kind(recipes={"paper": {"l1_weight": 0}}),
    "eagle3": Kind(
        {"autoregressive": True},
        {"small": {"layers": 1}, "paper": {"layers": 1, "soft_share": 1}},
        released="ttt7",
    ),
}


def named_kind(name: str) -> Kind:
    """The kind with this name."""
    if name not in KINDS:
        raise DSparkError(f"Only {', '.join(KINDS)} can be trained, not {name!r}.")
    return KINDS[name]
