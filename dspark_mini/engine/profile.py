"""Measuring what rounds cost on this machine, and remembering it."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.batch import RunningBatch, Step
from dspark_mini.errors import DSparkError
from dspark_mini.model.device import describe_hardware, dtype_name
from dspark_mini.model.target import Target
from dspark_mini.progress import say
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.costs import CostTable
from dspark_mini.storage import caching, digest, home, read_json, require_room, write_json

FORMAT = 1
SECONDS = 13  #: Profiling starts nothing that it expects to end later than this.
SWEEPS = 5
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
CONTEXT = 160  #: Tokens already in each request.
PROMPT = 64  #: Tokens in the prompt whose prefill is timed.

_unsaved: dict[Path, CostTable] = {}  # what a full or read-only DSPARK_HOME could not take


def cost_table(
    target: Target, drafter: Drafter, remeasure: bool = False, graphs: bool = False
) -> CostTable:
    """The saved table for this hardware, target, drafter and precision, measured if need be."""
    identity = _identity(target, drafter, graphs, fresh=remeasure)
    path = _path(identity)
    if remeasure:
        require_room(path.parent)
    if remeasure or not path.exists():
        if remeasure or path not in _unsaved:
            if not remeasure:
                say("Timing this machine for the scheduler: once, up to 15 s.")
            _unsaved[path] = profile(target, drafter, graphs=graphs)
        table = _unsaved[path]
        with nullcontext() if remeasure else caching():
            write_json(path, {"format": FORMAT, "measured_on": identity, "table": asdict(table)})
            del _unsaved[path]
        return table
    try:
        saved = read_json(path)
        if saved["format"] != FORMAT:
            raise DSparkError(f"It has format {saved['format']}, from a newer release.")
        if saved["measured_on"] != identity:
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


def _identity(
    target: Target, drafter: Drafter, graphs: bool, fresh: bool = False
) -> dict[str, Any]:
    """All that the time depends on. A drafter's shape matters, and its values do not."""
    identity = {
        "hardware": describe_hardware(target.device) + ", graphs" * graphs,
        "dtype": dtype_name(target.dtype),
        "target": target.identity,
        "drafter": digest([type(drafter).__name__, drafter.block_size, drafter.shapes()]),
    }
    older = identity | {"target": target.fingerprint}  # as releases up to 0.2 saved it
    only_older = _path(older).exists() and not _path(identity).exists()
    return older if only_older and not fresh else identity


def profile(
    target: Target, drafter: Drafter, seconds: float = SECONDS, graphs: bool = False
) -> CostTable:
    """Time real rounds of the engine over a grid of batch sizes and lengths.

    The grid is swept several times and each point keeps its best time, since a disturbance only
    ever adds time and seldom hits the same point twice. On a slow machine, large batches are left
    out to leave time for that.
    """
    start, bench, took = time.perf_counter(), _Bench(target, drafter, graphs), 0.0
    sizes: list[int] = []
    for size in BATCH_SIZES:
        if sizes and time.perf_counter() - start + 2 * took > seconds / 4:
            break
        took = bench.measure(size)
        sizes.append(size)
    sweep = time.perf_counter() - start
    for _ in range(SWEEPS - 1):
        if time.perf_counter() - start + sweep > seconds:
            break
        sweep = sum(bench.measure(size) for size in sizes)

    def rising(part: str, lengths: list[int]) -> list[list[float]]:
        """More work is never faster, so a point that is slower than a later one was disturbed."""
        times = np.array([[bench.best[part, size, n] for n in lengths] for size in sizes])
        return np.minimum.accumulate(times[:, ::-1], 1)[:, ::-1].tolist()

    draft, verify = rising("draft", bench.lengths[1:]), rising("verify", bench.lengths)
    ragged = [
        min(bench.best["ragged", n, 0], row[-1]) for n, row in zip(sizes, verify, strict=True)
    ]
    ragged[0] = verify[0][-1]  # a single request is never padded
    return CostTable(
        sizes, bench.lengths, draft, verify, ragged, bench.best["prefill", 1, 0] / PROMPT
    )


@dataclass
class _Scripted:
    """A scheduler that does as it is told."""

    lengths: list[int]

    def slots(self, requests: int, block_size: int) -> int:
        return max(self.lengths)

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        return self.lengths


class _Bench:
    """Runs single rounds on made-up requests, and keeps the best time of each kind."""

    def __init__(self, target: Target, drafter: Drafter, graphs: bool) -> None:
        self.target, self.drafter, block_size = target, drafter, drafter.block_size
        self.graphs = graphs
        self.batches: dict[int, RunningBatch] = {}
        self.lengths = sorted({n for n in (0, 1, 2, 3, 5, 7, 11) if n < block_size} | {block_size})
        self.best: dict[tuple[str, int, int], float] = defaultdict(lambda: math.inf)

    def measure(self, size: int) -> float:
        """Time every length at one batch size, and return how long that took."""
        start, sampler = time.perf_counter(), Sampler(seed=size, device=self.target.device)
        block_size = self.drafter.block_size
        capacity = CONTEXT + block_size + 1
        batch = self.batches.get(size) or RunningBatch(
            self.target, self.drafter, _Scripted([]), sampler, size, capacity
        )
        if self.graphs and size not in self.batches:  # keep it, so that later sweeps only replay
            self.batches[size] = batch
            batch.use_graphs()

        def keep(part: str, length: int, seconds: float) -> None:
            self.best[part, size, length] = min(self.best[part, size, length], seconds)

        if size == 1:
            batch.running, batch.cache.lengths = {}, [0]
            keep("prefill", 0, batch.admit([(0, Completion([0] * PROMPT, 1, ()))]).seconds)
        step = self._round(batch, [block_size] + [0] * (size - 1))
        keep("ragged", 0, step.seconds - step.draft_seconds)
        for length in self.lengths * max(1, 3 // size):  # one request is cheap, and matters most
            step = self._round(batch, [length] * size)
            keep("draft", length, step.draft_seconds)
            keep("verify", length, step.seconds - step.draft_seconds)
        return time.perf_counter() - start

    def _round(self, batch: RunningBatch, lengths: list[int]) -> Step:
        batch.scheduler, batch.cache.lengths = _Scripted(lengths), [CONTEXT] * len(lengths)
        batch.running = {
            row: (row, Completion([0] * CONTEXT, 99, (), token_ids=[0]))
            for row in range(len(lengths))
        }
        return batch.step()
