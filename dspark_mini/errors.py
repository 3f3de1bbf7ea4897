"""The one exception that the library raises for bad input, and checks that raise it."""

from numbers import Integral


class DSparkError(ValueError):
    """A problem that the user can fix. The message names the cause."""


def require_integer(name: str, value: object, low: int, high: int | None = None) -> None:
    """Raise unless ``value`` is a whole number from ``low`` to ``high``, both included."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):  # type: ignore[operator]
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise DSparkError(f"{name} must be a whole number {bounds}, got {value!r}.")
