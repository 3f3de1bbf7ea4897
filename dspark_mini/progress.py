"""Text progress bars, which work alike in a terminal, a log and a notebook."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from dspark_mini.errors import printable


class PatientBar(tqdm):
    """A bar for hub downloads that appears only if there is something to wait for."""

    def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 3})

    def refresh(self, *args: Any, **options: Any) -> None:
        """Redraw, unless the bar is still hidden."""
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            super().refresh(*args, **options)


def progress_bar(label: str, total: int, unit: str, show: bool, done: int = 0) -> Any:
    """A bar on standard error with the time left. ``done`` counts work from an earlier run."""
    return tqdm(
        desc=label, total=total, unit=unit, initial=done, disable=not show, mininterval=1, ncols=88
    )


def each[T](items: Sequence[T], label: str) -> Iterable[T]:
    """Go through ``items`` behind a bar."""
    return tqdm(items, label, unit="part", ncols=88)


def say(text: str) -> None:
    """Tell the user something on standard error, clear of any bar."""
    tqdm.write(printable(text), file=sys.stderr)
