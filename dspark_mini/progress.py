"""Text progress bars, which work alike in a terminal, a log and a notebook."""

from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str, show: bool, done: int = 0) -> Any:
    """A bar on standard error with the time left. ``done`` counts work from an earlier run."""
    return tqdm(
        desc=label, total=total, unit=unit, initial=done, disable=not show, mininterval=1, ncols=88
    )
