"""Timing single rounds of the engine, and telling whether the machine was left alone meanwhile."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.backlog import Backlog
from dspark_mini.engine.batch import RunningBatch, Step
from dspark_mini.model.cache import KVCache
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler

CONTEXT = 160  #: Tokens already in each request.
PROMPT = 64  #: Tokens in the prompt whose prefill is timed.


def processor_share(device: torch.device) -> float:
    """The share of the clock for which our threads run when all have work: 1 on an idle machine."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    block = torch.ones(128 * threads if threads > 1 else 1, 512, dtype=torch.float32)
    weights = block.new_ones(512, 512 if threads > 1 else 8)
    start, used = time.perf_counter(), time.process_time()
    while time.perf_counter() - start < 0.06:  # several ticks of the coarsest processor clock
        block @ weights
    return (time.process_time() - used) / (time.perf_counter() - start) / threads


@dataclass
class _Scripted:
    """A scheduler that does as it is told."""

    lengths: list[int]

    def slots(self, requests: int, block_size: int) -> int:
        return max(self.lengths)

    def choose(self, request_ids: Sequence[int], confidence: np.ndarray) -> list[int]:
        return self.lengths


class Stopwatch:
    """Runs single rounds on made-up requests."""

    def __init__(self, target: Target, drafter: Drafter, graphs: bool = False) -> None:
        self.target, self.drafter, self.graphs = target, drafter, graphs
        self.batches: dict[int, RunningBatch] = {}
        self.text = np.random.default_rng(0).integers(min(64, target.config.vocab_size), size=999)

    def round(self, lengths: list[int], sampler: Sampler) -> Step:
        """One round in which each request submits its length's worth of guesses."""
        batch = self._batch(len(lengths))
        batch.restart(_Scripted(lengths), sampler)
        batch.cache.lengths, batch.backlog = [CONTEXT] * batch.rows, Backlog()
        if isinstance(batch.draft_cache, KVCache):  # some drafters catch up on what they lack
            batch.draft_cache.lengths = [CONTEXT - 1] * batch.rows
        batch.running = {
            row: (row, Completion(self.text[row:][:CONTEXT].tolist(), 99, (), token_ids=[0]))
            for row in range(len(lengths))
        }
        return batch.step()

    def prefill(self) -> float:
        """The seconds for each token of a prompt."""
        batch = self._batch(1)
        batch.running, batch.cache.lengths = {}, [0] * batch.rows
        return batch.admit([(0, Completion([0] * PROMPT, 1, ()))]).seconds / PROMPT

    def _batch(self, rows: int) -> RunningBatch:
        """The largest batch so far serves all, except that graphs are recorded for one size."""
        if not self.graphs:
            rows = max([rows, *self.batches])
            self.batches = {rows: self.batches[rows]} if rows in self.batches else {}
        if rows not in self.batches:
            capacity = CONTEXT + self.drafter.block_size + 1
            sampler = Sampler(seed=0, device=self.target.device)
            batch = RunningBatch(self.target, self.drafter, _Scripted([]), sampler, rows, capacity)
            if self.graphs:
                batch.use_graphs()
            batch.cache.occupy()
            self.batches[rows] = batch
        return self.batches[rows]
