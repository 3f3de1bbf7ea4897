"""Serving under load: arrivals, and what each user and the whole server get."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Protocol

import numpy as np
import pandas as pd

from dspark_mini.completion import Completion
from dspark_mini.decode import begin
from dspark_mini.engine.batch import Request, RunningBatch, Step
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.evaluation.acceptance import resampled_ratio
from dspark_mini.evaluation.same_text import Script, ScriptedBatch
from dspark_mini.evaluation.speed import no_collections
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler


def poisson_arrivals(count: int, per_second: float, seed: int = 0) -> list[float]:
    """Arrival times of independent users."""
    _require_positive("The arrival rate", per_second)
    return np.random.default_rng(seed).exponential(1 / per_second, count).cumsum().tolist()


def burst_arrivals(count: int, size: int, every: float) -> list[float]:
    """Arrival times of ``size`` users at once, ``every`` so many seconds."""
    require_integer("The burst size", size, 1)
    _require_positive("The time between bursts", every)
    return [index // size * every for index in range(count)]


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < np.inf:
        raise DSparkError(f"{name} must be above 0, got {value!r}.")


class Server(Protocol):
    """A running batch, real or simulated."""

    rows: int

    @property
    def running(self) -> dict[int, Request]:
        """The requests in the batch."""

    def admit(self, requests: list[Request]) -> Step:
        """Start new requests."""

    def step(self) -> Step:
        """Run one round."""


@dataclass(frozen=True)
class LoadResult:
    """The log of a load test.

    Attributes:
        steps: For each pass: its ``end`` time, ``seconds``, ``schedule_seconds``, ``requests``,
            ``slots``, ``guesses``, new ``tokens``, and whether it was a ``prefill``.
        requests: For each request: the times at which it ``arrived``, got its ``first`` token and
            its ``last``; the ``tokens`` that it got; and its share of the server's ``seconds``.
        kept_full: Whether the concurrency was fixed.
    """

    steps: pd.DataFrame
    requests: pd.DataFrame
    kept_full: bool = False

    def resampled(self, seed: int = 1) -> np.ndarray:
        """Bootstrap samples of a full batch's throughput.

        Requests are redrawn alike for all results, so ratios are paired. The noise of the clock is
        each result's own: its rounds are redrawn by ``seed``.
        """
        rounds = self.steps.seconds[~self.steps.prefill]
        clock = resampled_ratio(rounds, [rounds.mean()] * len(rounds), seed)
        return resampled_ratio(self.requests.tokens, self.requests.seconds) / clock

    def summary(self) -> dict[str, float]:
        """Throughput, the mean user's speed after the first token, and the median wait for it."""
        rounds, served = self.steps[~self.steps.prefill], self.requests.query("tokens > 1")
        seconds = self.requests.seconds.sum() if self.kept_full else self.steps.end.max()
        return {
            "throughput": self.requests.tokens.sum() / seconds,
            "tokens_per_s_per_user": (served.tokens - 1).sum()
            / (served["last"] - served["first"]).sum(),
            "first_token_s": (self.requests["first"] - self.requests.arrived).median(),
            "requests_per_round": rounds.requests.mean(),
            "verified_per_request": 1 + rounds.guesses.sum() / rounds.requests.sum(),
            "drafted_per_request": (rounds.slots * rounds.requests).sum() / rounds.requests.sum(),
            "scheduling_share": rounds.schedule_seconds.sum() / rounds.seconds.sum(),
        }


class LoadTest:
    """Feeds requests to a server, one pass at a time.

    The clock adds up the server's own times and jumps over idle spells, so a test never sleeps,
    and several tests can take turns.

    Args:
        server: An empty batch.
        requests: What to serve, in order.
        arrivals: When each arrives. Left out, the batch is kept full until the last request has
            finished, at the end by copies of the first ones. The copies are not scored, and each
            request is charged its share of every pass that it was in. So all servers are compared
            on the same whole responses.
    """

    def __init__(
        self, server: Server, requests: Sequence[Request], arrivals: Sequence[float] | None = None
    ) -> None:
        if arrivals is not None and (len(arrivals) != len(requests) or any(np.diff(arrivals) < 0)):
            raise DSparkError(f"arrivals must be {len(requests)} times in rising order.")
        self.server, self.waiting, self.arrivals, self.now = server, deque(requests), arrivals, 0.0
        self.steps: list[dict[str, float]] = []
        self.users: dict[int, dict[str, float]] = {}
        self.scored = [completion for _, completion in requests]
        self.copies = enumerate(map(_unstarted, cycle(self.scored)), len(requests))

    def advance(self) -> bool:
        """Run one pass, or return false if the test is over."""
        server, room = self.server, self.server.rows - len(self.server.running)
        if not self.waiting and all(completion.finish_reason for completion in self.scored):
            return False
        while self.arrivals is None and len(self.waiting) < room:
            self.waiting.append(next(self.copies))
        if not server.running:
            self.now = max(self.now, self._arrival(self.waiting[0]))
        newcomers: list[Request] = []
        while self.waiting and len(newcomers) < room and self._arrival(self.waiting[0]) <= self.now:
            newcomers.append(self.waiting.popleft())
            arrived = self._arrival(newcomers[-1])
            self.users[newcomers[-1][0]] = {"arrived": arrived, "tokens": 0, "seconds": 0}
        self._log(server.admit(newcomers) if newcomers else server.step())
        return True

    def result(self) -> LoadResult:
        """Run what is left of the test."""
        while self.advance():
            pass
        users = pd.DataFrame(self.users.values())[: len(self.scored)]
        return LoadResult(pd.DataFrame(self.steps), users, kept_full=self.arrivals is None)

    def progress(self) -> float:
        """How many of the requests are done, counting those under way by their tokens."""
        return sum(
            bool(c.finish_reason) or len(c.token_ids) / c.max_new_tokens for c in self.scored
        )

    def _arrival(self, request: Request) -> float:
        return self.now if self.arrivals is None else self.arrivals[request[0]]

    def _log(self, step: Step) -> None:
        self.now += step.seconds
        tokens, sizes = 0.0, [len(c.prompt_ids) if step.prefill else 1 for _, c in step.requests]
        for (index, completion), size in zip(step.requests, sizes, strict=True):
            user = self.users[index]
            tokens += len(completion.token_ids) - user["tokens"]
            user.setdefault("first", self.now)
            user["seconds"] += step.seconds * size / sum(sizes)
            user.update(last=self.now, tokens=len(completion.token_ids))
        self.steps.append(
            vars(step) | {"requests": len(step.requests), "tokens": tokens, "end": self.now}
        )


def _unstarted(completion: Completion) -> Completion:
    return replace(completion, token_ids=[], fates=[], rounds=[], finish_reason=None)


@no_collections()
def load_test[Name](
    engines: Mapping[Name, Engine],
    prompts: Sequence[Prompt] | Sequence[Script],
    arrivals: Sequence[float] | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
) -> dict[Name, LoadResult]:
    """Serve the same prompts on each engine, at up to its ``max_batch`` at once.

    The engines take turns, and the one that has done least goes next, so that a slow spell of the
    machine hits them all alike. In place of prompts, scripts from :func:`.write_scripts` make all
    of them write the same text. Give the ``temperature`` that those were written at.
    """
    tests = {}
    for name, engine in engines.items():
        completions = [
            _unstarted(p) if isinstance(p, Script) else begin(engine.target, p, max_new_tokens)
            for p in prompts
        ]
        sampler = Sampler(temperature, seed=seed, device=engine.target.device)
        server: ScriptedBatch | RunningBatch
        if isinstance(prompts[0], Script):
            server = ScriptedBatch(engine, completions, sampler)
        else:
            server = engine.new_batch(completions, sampler)
        # Fresh memory is slower for some of the engines than for others.
        (server.batch if isinstance(server, ScriptedBatch) else server).cache.occupy()
        tests[name] = LoadTest(server, list(enumerate(completions)), arrivals)
    active = list(tests.values())
    while active:
        test = min(active, key=LoadTest.progress)
        if not all(test.advance() for _ in range(4)):
            active.remove(test)
    return {name: test.result() for name, test in tests.items()}
