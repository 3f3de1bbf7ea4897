"""What every experiment is given, and how it keeps the parts that it has finished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dspark_mini.drafters.loading import load_drafter
from dspark_mini.drafters.trained import TrainedDrafter
from dspark_mini.model.device import describe_hardware
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.storage import atomic, digest, home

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
        self._weights: dict[str, list[float]] = {}

    @property
    def folder(self) -> Path:
        """Where finished parts wait until the whole experiment is done."""
        target = self.target
        machine = [target.fingerprint, str(target.dtype), describe_hardware(target.device)]
        sizes = [self.max_new_tokens, self.steps, self.seed]
        key = digest([machine, sizes, [(p.text, p.domain) for p in self.prompts]])
        return home() / "experiments" / f"{self.name}-{key}"

    def drafter(self, name: str) -> Any:
        """Load a drafter once. Parts that follow are not reused if its weights change."""
        if name not in self._drafters:
            drafter: Any = load_drafter(name, self.target)
            self._drafters[name] = drafter
            if isinstance(drafter, TrainedDrafter):
                self._weights[name] = drafter.model.backbone.fc.weight[0].tolist()
        return self._drafters[name]

    def part(self, key: object, compute: Callable[..., pd.DataFrame], *args: Any) -> pd.DataFrame:
        """``compute(*args)``, unless a run that was killed had already finished it."""
        path = self.folder / f"{digest([key, self._weights])}.json"
        if not path.exists():
            table = compute(*args)
            with atomic(path) as scratch:
                table.to_json(scratch, orient="split", index=False, double_precision=15)
        return pd.read_json(path, orient="split", dtype=False, convert_dates=False)
