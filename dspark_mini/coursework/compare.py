"""Comparing an answer with what was expected, and saying where they part."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from scipy.stats import binom
from torch import Tensor, nn

from dspark_mini.coursework.forms import numbers

#: The chance that one count of a right answer looks wrong. A check makes hundreds of counts.
FLUKE = 1e-10


class Mismatch(Exception):
    """An answer is wrong. It is ``usable`` if the cells below could still run with it."""

    def __init__(self, why: str, shown: Mapping[str, Any], usable: bool = True) -> None:
        lines = [
            f"  {name}: {show(value)}".replace("\n", "\n    ") for name, value in shown.items()
        ]
        super().__init__("\n".join([why, *lines]))
        self.usable = usable


def show(value: Any) -> str:
    """A short, plain picture of a value."""
    if isinstance(value, Tensor | np.ndarray | np.generic | float):
        options: Any = {"formatter": {"all": "{:.5g}".format}, "threshold": 120, "edgeitems": 2}
        return np.array2string(numbers(value), 90, separator=", ", **options).replace("\n", "")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, nn.Module):
        small = {name: w for name, w in value.named_parameters() if w.numel() <= 24}
        return f"{type(value).__name__} with {show(small)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {show(part)}" for name, part in value.items()) + "}"
    if is_dataclass(value):
        return show({f.name: getattr(value, f.name) for f in fields(value) if f.repr})
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__name__} with {show(getattr(value, '__dict__', {}))}"
    return str(value)


def fault(got: Any, expected: Any, tolerance: float = 1e-4) -> tuple[str, bool] | None:
    """How ``got`` differs, whatever holds its numbers, and whether it has the right form."""
    if isinstance(expected, Mapping):
        if not isinstance(got, Mapping) or set(got) != set(expected):
            return f"It should have the keys {list(expected)}.", False
        faults = {key: fault(got[key], expected[key], tolerance) for key in expected}
        named = [(f"Under {key!r}: {found[0]}", found[1]) for key, found in faults.items() if found]
        return min(named, key=lambda found: found[1], default=None)
    try:
        wanted = numbers(expected)
    except (TypeError, ValueError):  # text, or parts of different shapes
        if not isinstance(expected, list | tuple):
            return (
                None if type(got) is type(expected) and got == expected else ("It differs.", True)
            )
        if not isinstance(got, list | tuple) or len(got) != len(expected):
            return f"It should have {len(expected)} parts.", False
        return fault(dict(enumerate(got)), dict(enumerate(expected)), tolerance)
    try:
        values = numbers(got)
    except (TypeError, ValueError):
        return "It should be a tensor, an array or a list of numbers.", False
    if values.shape != wanted.shape and not values.size == wanted.size == wanted.ndim + 1 == 1:
        return f"Its shape is {list(values.shape)}, and should be {list(wanted.shape)}.", False
    exact = (wanted == wanted.round()).all()  # a large count must not pass for its neighbour
    if np.allclose(values, wanted, rtol=0 if exact else tolerance, atol=tolerance):
        return None
    return "The values differ.", bool(np.isfinite(values).all())


def call(answer: Callable[..., Any], *arguments: Any, shown: Mapping[str, Any]) -> Any:
    """Run an answer. If it raises, say where, and on which inputs."""
    try:
        return answer(*arguments)
    except (NotImplementedError, Mismatch):
        raise
    except Exception as error:
        raise Mismatch(describe_error(error), shown, usable=False) from error


def describe_error(error: Exception) -> str:
    """An error, with the last line of the reader's own code that led to it."""
    frames = traceback.walk_tb(error.__traceback__)
    ours = ("dspark_mini", "torch", "numpy")
    own = [f for f in frames if not f[0].f_globals.get("__name__", "").startswith(ours)]
    lines = [frame.line for frame in traceback.StackSummary.extract(own[-1:]) if frame.line]
    return f"It raised {type(error).__name__}: {error}" + "".join(f"\n  at: {x}" for x in lines)


def agree(
    answer: Callable[..., Any],
    reference: Callable[..., Any],
    *arguments: Any,
    sane: Callable[[Any], Any] = lambda result: True,
    context: Mapping[str, Any] | None = None,
) -> None:
    """Require the reference's result from an answer, and that it leaves its inputs alone.

    Args:
        answer: The reader's function.
        reference: A right one.
        arguments: What both are called with.
        sane: Whether a wrong result of the right shape could still be used.
        context: What else a failure should show, beside the arguments.
    """
    names = inspect.signature(reference).parameters
    shown = {**(context or {}), **dict(zip(names, arguments, strict=False))}
    expected, given = reference(*deepcopy(arguments)), deepcopy(arguments)
    got = call(answer, *given, shown=shown)
    if found := fault(got, expected):
        usable = found[1] and sane(got)
        if found[1] and isinstance(expected, Mapping):  # show just the entries that differ
            got = {key: got[key] for key in expected if fault(got[key], expected[key])}
            expected = {key: expected[key] for key in got}
        raise Mismatch(found[0], shown | {"expected": expected, "got": got}, usable)
    for name, before, after in zip(names, arguments, given, strict=False):
        if isinstance(before, Tensor | np.ndarray) and fault(after, before):
            why = f"It changed its argument `{name}`, which the caller still needs."
            raise Mismatch(why, shown | {"afterwards": after}, usable=False)


def implausible(counts: np.ndarray, chances: np.ndarray) -> bool:
    """Whether chance cannot explain these ``counts`` of outcomes that have these ``chances``."""
    draws, chances = counts.sum(), chances.clip(0, 1)
    tails = np.minimum(binom.cdf(counts, draws, chances), binom.sf(counts - 1, draws, chances))
    return bool(tails.min() < FLUKE)


def tenths(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Distributions along the last axis, in tenths, so that a reader can check them by hand."""
    return rng.multinomial(10, rng.dirichlet(np.full(shape[-1], 2), shape[:-1])) / 10
