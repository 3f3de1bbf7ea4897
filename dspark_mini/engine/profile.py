"""Measuring what rounds cost on this machine, and remembering it if it can be trusted."""

import time
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.stopwatch import Stopwatch, processor_share
from dspark_mini.errors import DSparkError
from dspark_mini.model import kernels
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.target import Target
from dspark_mini.progress import say
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.costs import CostTable
from dspark_mini.scheduling.fitting import fit_table
from dspark_mini.storage import caching, digest, home, read_json, require_room, write_json

FORMAT = 2
SECONDS = 10  #: Profiling leaves out batch sizes and sweeps that would take it beyond this.
SWEEPS = 4  #: The most times that each point is timed after its warm-up.
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
FILTERS: dict[str, dict[str, Any]] = {"top_k": {"top_k": 20}, "top_p": {"top_p": 0.9}}
LEAST_SHARE = 0.85  #: With less of the processor than this, a profile counts as disturbed.
MOST_SCATTER = 0.1  #: So it does if the typical point is further from its repeat, or from the line.

_unsaved: dict[Path, CostTable] = {}  # what was disturbed, or what DSPARK_HOME could not take


class Profile(NamedTuple):
    """A new cost table, and why it cannot be trusted, or ``""`` if it can."""

    table: CostTable
    doubt: str


def cost_table(
    target: Target, drafter: Drafter, remeasure: bool = False, graphs: bool = False
) -> CostTable:
    """The saved table for this hardware, target, drafter and precision, measured if need be.

    A disturbed measurement serves this process and is not saved. With ``remeasure`` it is an error.
    """
    path = table_path(target, drafter, graphs)
    if remeasure:
        return replace_table(target, drafter, graphs)
    if path.exists():
        return read_table(path, _identity(target, drafter, graphs))
    if path not in _unsaved:
        say(f"Timing this machine for the scheduler: once, for about {SECONDS} s at most.")
        table, doubt = profile(target, drafter, graphs=graphs)
        _unsaved[path] = table
        if doubt:
            say(f"The timing was disturbed, so it is not kept: {doubt}. See `dspark profile`.")
        else:
            with caching():
                _save(table, _identity(target, drafter, graphs))
                return _unsaved.pop(path)
    return _unsaved[path]


def replace_table(
    target: Target, drafter: Drafter, graphs: bool = False, even_if_busy: bool = False
) -> CostTable:
    """Measure again and save, unless the measurement was disturbed."""
    require_room(home() / "costs")
    table, doubt = profile(target, drafter, graphs=graphs)
    if doubt and not even_if_busy:
        raise DSparkError(
            f"The timing was disturbed, so nothing was saved: {doubt}. Try again on an idle "
            "machine or, if it is always this busy, run `dspark profile --even-if-busy`."
        )
    _save(table, _identity(target, drafter, graphs))
    return table


def read_table(path: Path, identity: dict[str, Any] | None = None) -> CostTable:
    """The table in a file of any release. Given an ``identity``, it must have been made for it."""
    try:
        saved = read_json(path)
        if saved["format"] not in (1, FORMAT):
            raise DSparkError(f"It has format {saved['format']}, from a newer release.")
        if identity not in (None, saved["measured_on"]):
            raise DSparkError(f"It was measured on {saved['measured_on']}, not on {identity}.")
        return CostTable(**saved["table"])
    except (ValueError, KeyError, TypeError) as error:
        raise DSparkError(
            f"Cannot use {path}: {error} Run `dspark profile` to replace it."
        ) from None


def table_path(target: Target, drafter: Drafter, graphs: bool = False) -> Path:
    """Where :func:`cost_table` keeps its table."""
    return _path(_identity(target, drafter, graphs))


def _path(identity: dict[str, Any]) -> Path:
    return home() / "costs" / f"{digest(identity)}.json"


def _save(table: CostTable, identity: dict[str, Any]) -> None:
    write_json(_path(identity), {"format": FORMAT, "measured_on": identity, "table": asdict(table)})


def _identity(target: Target, drafter: Drafter, graphs: bool) -> dict[str, Any]:
    """All that the time depends on. A drafter's shape matters, and its values do not.

    Tables of format 1 timed other code. They do not name their attention, so none matches.
    """
    return {
        "hardware": describe_hardware(target.device) + ", graphs" * graphs,
        "attention": "padded" if _pads(target, graphs) else "kernel",
        "dtype": dtype_name(target.dtype),
        "target": target.identity,
        "drafter": digest([type(drafter).__name__, drafter.block_size, drafter.shapes()]),
    }


def _pads(target: Target, graphs: bool) -> bool:
    return graphs or not kernels.usable(target.device, target.dtype)


def profile(
    target: Target, drafter: Drafter, seconds: float = SECONDS, graphs: bool = False
) -> Profile:
    """Time real rounds of the engine over a grid of batch sizes and lengths, and fit a table.

    The grid is swept several times and each point keeps its best time, since a disturbance only
    ever adds time and seldom hits the same point twice. The first run of a point loads or builds
    its kernels, so the size of the grid is decided on the second.
    """
    grid = _Grid(Stopwatch(target, drafter, graphs), _pads(target, graphs))
    grid.time(("even", 1, 1))  # compiling, or starting CUDA, is not charged to the budget
    deadline, shares = time.perf_counter() + seconds, [processor_share(target.device)]
    took = 0.0
    for count, size in enumerate(BATCH_SIZES):
        if count > 1 and grid.sweep_seconds() + 2 * took > seconds / 4:
            break
        took = grid.add(size)
    for sweep in range(SWEEPS - 1):
        shares.append(processor_share(target.device))
        if sweep and time.perf_counter() + grid.sweep_seconds() > deadline:
            break
        for key in list(grid.runs):
            grid.time(key)
    table = replace(grid.table(), tile=getattr(target.network.lm_head, "tile", 1))
    if (share := np.median(shares)) < LEAST_SHARE:
        return Profile(table, f"this process got {share:.0%} of the processor")
    if (scatter := grid.scatter(table)) > MOST_SCATTER:
        return Profile(table, f"its times disagree by {scatter:.0%}")
    return Profile(table, "")


#: ``"even"``, ``"ragged"`` or a filter's name; the requests; and the longest draft.
_Key = tuple[str, int, int]


class _Grid:
    """The rounds that have been timed: for each, every run's seconds of drafting and of all."""

    def __init__(self, stopwatch: Stopwatch, pads: bool) -> None:
        self.stopwatch, self.pads, self.block_size = stopwatch, pads, stopwatch.drafter.block_size
        self.runs: dict[_Key, list[tuple[float, float]]] = defaultdict(list)

    def time(self, key: _Key) -> None:
        """Run a point once more."""
        kind, size, length = key
        lengths = [length] + [0 if kind == "ragged" else length] * (size - 1)
        sampler = Sampler(seed=0, device=self.stopwatch.target.device, **FILTERS.get(kind, {}))
        step = self.stopwatch.round(lengths, sampler)
        self.runs[key].append((step.draft_seconds, step.seconds))

    def add(self, size: int) -> float:
        """Warm up and time the points of one batch size. Returns what they add to a sweep."""
        before, block = self.sweep_seconds(), self.block_size

        def seconds(*key: Any) -> float:
            self.time(key)
            self.time(key)
            return self.best(key)

        usual = (0, 1, 2, 3, 5, 7) if size == 1 else (0, 1, 3, 7)  # one request matters most
        for length in sorted({n for n in usual if n < block} | {block}):
            if seconds("even", size, length) > 5 * self.best(("even", 1, 0)) and length:
                break  # the machine is saturated, and the line goes straight on
        if self.pads and size > 1:
            seconds("ragged", size, block)
        if size == 4:
            for name in FILTERS:
                seconds(name, size, min(3, block))
        return self.sweep_seconds() - before

    def best(self, key: _Key) -> float:
        """The seconds of a point's fastest run."""
        return min(whole for _, whole in self.runs[key])

    def sweep_seconds(self) -> float:
        """How long it takes to run every point once."""
        return sum(map(self.best, self.runs))

    def table(self) -> CostTable:
        """The line through the best times."""
        draft = {key: min(drafting for drafting, _ in runs) for key, runs in self.runs.items()}
        rest = {key: min(whole - part for part, whole in runs) for key, runs in self.runs.items()}
        table = fit_table(
            {(r, n): t for (kind, r, n), t in draft.items() if kind == "even" and n},
            {(r, n): t for (kind, r, n), t in rest.items() if kind == "even"},
            self.block_size,
            min(self.stopwatch.prefill() for _ in range(3)),
            {r: t for (kind, r, _), t in rest.items() if kind == "ragged"},
        )
        for kind, r, n in [key for key in self.runs if key[0] in FILTERS]:
            extra = self.best((kind, r, n)) - float(table.seconds(r, n, r * n))
            if extra > 0.1 * self.best((kind, r, n)):  # any less may be noise
                table.filters[kind] = extra / (r * (n + 1))
        return table

    def scatter(self, table: CostTable) -> float:
        """How far the median point's best run is from its next best or, if more, from the line."""
        even = {key: sorted(t for _, t in runs) for key, runs in self.runs.items() if "even" in key}
        gaps = [
            (second / best - 1, abs(table.seconds(r, n, r * n) / best - 1))
            for (_, r, n), (best, second, *_) in even.items()
        ]
        return float(np.median(gaps, 0).max())
