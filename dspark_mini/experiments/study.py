"""What every experiment is given, and how it keeps the parts that it has finished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from dspark_mini.drafters.loading import load_drafter
from dspark_mini.evaluation.records import weights_of
from dspark_mini.model.device import describe_hardware
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.storage import atomic, caching, digest, home
from dspark_mini.training.responses import target_key

Tables = dict[str, pd.DataFrame]


@dataclass
class Study:
    """The settings of one run of an experiment.

    Attributes:
        name: The experiment.
        target: The target.
        prompts: What to measure on.
        max_new_tokens: The longest response.
        steps: The length of each training run, if the experiment's own is not wanted.
        seed: Fixes sampling and training.
    """

    name: str
    target: Target
    prompts: Sequence[Prompt]
    max_new_tokens: int = 128
    steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._drafters: dict[str, Any] = {}
        self._weights = "none"

    @property
    def folder(self) -> Path:
        """Where finished parts wait until the whole experiment is done."""
        machine = [target_key(self.target), describe_hardware(self.target.device)]
        sizes = [self.max_new_tokens, self.steps, self.seed]
        key = digest([machine, sizes, [(p.content, p.domain) for p in self.prompts]])
        return home() / "experiments" / f"{self.name}-{key}"

    @property
    def drafters(self) -> list[str]:
        """The names of those that have been loaded."""
        return list(self._drafters)

    def drafter(self, name: str) -> Any:
        """Load a drafter once. Parts that follow are not reused if any of its files changes."""
        if name not in self._drafters:
            self._drafters[name] = load_drafter(name, self.target)
            self._weights = weights_of(self._drafters, self.target)
        return self._drafters[name]

    def part(self, key: object, compute: Callable[..., pd.DataFrame], *args: Any) -> pd.DataFrame:
        """``compute(*args)``, unless a run that was killed had already finished it."""
        path = self.folder / f"{digest([key, self._weights])}.json"
        if path.exists():
            text = path.read_text(encoding="utf-8")
        else:
            text = compute(*args).to_json(orient="split", index=False, double_precision=15)
            with caching(), atomic(path) as scratch:
                scratch.write_text(text, encoding="utf-8")
        return pd.read_json(StringIO(text), orient="split", dtype=False)
