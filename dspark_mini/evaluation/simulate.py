"""A simulated server: recorded rounds, replayed through real schedulers against any cost curve."""

from collections.abc import Sequence

import numpy as np

from dspark_mini.completion import Completion
from dspark_mini.engine.batch import Request, Step
from dspark_mini.errors import require_integer
from dspark_mini.evaluation.load import LoadResult, LoadTest
from dspark_mini.scheduling.costs import Costs
from dspark_mini.scheduling.protocol import (
    Scheduler,
    fresh,
    report_time,
    scheduled_lengths,
    slots_to_draft,
)


class SimulatedBatch:
    """Stands in for the engine's batch. Each request replays the recording from a random point.

    A round that accepted m guesses of a whole block would have accepted min(m, l) of the first l.
    What follows is approximate: the next recorded round began after all m.

    Args:
        confidence: ``[rounds, K]`` the confidence in each recorded round.
        accepted: ``[rounds]`` how many of its guesses were accepted.
        scheduler: The scheduler, or ``None`` for plain decoding.
        costs: The time of a round, and of a prompt token if it has a ``prefill``.
        rows: The most requests at once.
        seed: Fixes the starting points.
    """

    def __init__(
        self,
        confidence: np.ndarray,
        accepted: np.ndarray,
        scheduler: Scheduler | None,
        costs: Costs,
        rows: int,
        seed: int = 0,
    ) -> None:
        self.confidence, self.accepted = np.asarray(confidence, dtype=float), np.asarray(accepted)
        self.scheduler, self.costs, self.rows = scheduler and fresh(scheduler), costs, rows
        self.rng = np.random.default_rng(seed)
        self.running: dict[int, Request] = {}
        self.starts: dict[int, int] = {}

    def admit(self, requests: list[Request]) -> Step:
        """Give each newcomer its first token."""
        for index, completion in requests:
            self.running[index] = index, completion
            self.starts[index] = int(self.rng.integers(len(self.accepted)))
            self._commit(index, 0, 0)
        tokens = sum(len(completion.prompt_ids) for _, completion in requests)
        return Step(requests, prefill=True, seconds=tokens * getattr(self.costs, "prefill", 0))

    def step(self) -> Step:
        """Replay one round for every request."""
        step, lengths = Step(list(self.running.values())), [0] * len(self.running)
        places = [(self.starts[i] + len(c.rounds)) % len(self.accepted) for i, c in step.requests]
        if self.scheduler is not None:
            step.slots = slots_to_draft(self.scheduler, len(places), self.confidence.shape[1])
            if step.slots:
                confidence = self.confidence[places, : step.slots]
                lengths = scheduled_lengths(self.scheduler, list(self.running), confidence)
        for (index, _), place, length in zip(step.requests, places, lengths, strict=True):
            self._commit(index, length, min(length, int(self.accepted[place])))
        step.guesses = sum(lengths)
        step.seconds = float(self.costs.seconds(len(places), step.slots, step.guesses))
        if self.scheduler is not None:
            report_time(self.scheduler, len(places), step.slots, step.guesses, step.seconds)
        return step

    def _commit(self, index: int, length: int, accepted: int) -> None:
        _, completion = self.running[index]
        completion.commit([0] * length, accepted, 0)
        if completion.finish_reason:
            del self.running[index]


def simulate(
    confidence: np.ndarray,
    accepted: np.ndarray,
    scheduler: Scheduler | None,
    costs: Costs,
    concurrency: int,
    requests: int | None = None,
    arrivals: Sequence[float] | None = None,
    prompt_tokens: int = 64,
    response_tokens: int = 128,
    seed: int = 0,
) -> LoadResult:
    """A load test of a :class:`SimulatedBatch`. Label what it gives as simulated.

    There are ``requests`` requests: by default one for each arrival or, at a fixed concurrency,
    three times that and at least 48.
    """
    require_integer("concurrency", concurrency, 1)
    count = requests or (max(48, 3 * concurrency) if arrivals is None else len(arrivals))
    completions = [Completion([0] * prompt_tokens, response_tokens, ()) for _ in range(count)]
    batch = SimulatedBatch(confidence, accepted, scheduler, costs, concurrency, seed)
    return LoadTest(batch, list(enumerate(completions)), arrivals).result()
