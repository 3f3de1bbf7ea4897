"""The exception that the library raises for bad input, and checks that raise it."""

import re
from numbers import Integral


class DSparkError(ValueError):
    """A problem that the user can fix. The message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file


class WriteError(DSparkError, OSError):
    """A place is full or cannot be written to."""


def printable(text: str) -> str:
    """Spell out control characters, so that prompt or model text cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def require_integer(name: str, value: object, low: int, high: int | None = None) -> None:
    """Raise unless ``value`` is a whole number from ``low`` to ``high``, both included."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):  # type: ignore[operator]
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise DSparkError(f"{name} must be a whole number {bounds}, got {value!r}.")
