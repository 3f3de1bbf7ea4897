"""Serving under load: arrivals, and what each user and the whole server get."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from dspark_mini.decode import begin
from dspark_mini.engine.batch import Request, Step
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError, require_integer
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
    running: dict[int, Request]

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
            its ``last``; the ``tokens`` that it got; and ``unused``, the seconds of prefill that
            belong to tokens which the end of the test cut off.
    """

    steps: pd.DataFrame
    requests: pd.DataFrame

    def summary(self) -> dict[str, float]:
        """Throughput, the mean user's speed after the first token, and the median wait for it."""
        rounds, served = self.steps[~self.steps.prefill], self.requests.query("tokens > 1")
        return {
            "throughput": self.steps.tokens.sum()
            / (self.steps.end.max() - self.requests.unused.sum()),
            "tokens_per_s_per_user": (served.tokens - 1).sum()
            / (served["last"] - served["first"]).sum(),
            "first_token_s": (self.requests["first"] - self.requests.arrived).median(),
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
        arrivals: When each arrives. Left out, the concurrency is fixed: a request arrives as soon
            as there is room, and the test ends when there is room but no request left.
    """

    def __init__(
        self, server: Server, requests: Sequence[Request], arrivals: Sequence[float] | None = None
    ) -> None:
        if arrivals is not None and (len(arrivals) != len(requests) or any(np.diff(arrivals) < 0)):
            raise DSparkError(f"arrivals must be {len(requests)} times in rising order.")
        self.server, self.waiting, self.arrivals, self.now = server, deque(requests), arrivals, 0.0
        self.steps: list[dict[str, float]] = []
        self.users: dict[int, dict[str, float]] = {}

    def advance(self) -> bool:
        """Run one pass, or return false if the test is over."""
        server, room = self.server, self.server.rows - len(self.server.running)
        if not self.waiting and (room if self.arrivals is None else not server.running):
            return False
        if not server.running:
            self.now = max(self.now, self._arrival(self.waiting[0]))
        newcomers: list[Request] = []
        while self.waiting and len(newcomers) < room and self._arrival(self.waiting[0]) <= self.now:
            newcomers.append(self.waiting.popleft())
            self.users[newcomers[-1][0]] = {"arrived": self._arrival(newcomers[-1]), "tokens": 0}
        self._log(server.admit(newcomers) if newcomers else server.step())
        return True

    def result(self) -> LoadResult:
        """Run what is left of the test."""
        while self.advance():
            pass
        return LoadResult(pd.DataFrame(self.steps), pd.DataFrame(self.users.values()))

    def _arrival(self, request: Request) -> float:
        return self.now if self.arrivals is None else self.arrivals[request[0]]

    def _log(self, step: Step) -> None:
        self.now += step.seconds
        tokens = 0.0
        for index, completion in step.requests:
            user = self.users[index]
            tokens += len(completion.token_ids) - user["tokens"]
            user.setdefault("first", self.now)
            user.setdefault("prefill", step.seconds / len(step.requests))
            user.update(last=self.now, tokens=len(completion.token_ids))
            # Charging a whole prefill for half a response would punish ragged finishes.
            done = 1 if completion.finish_reason else user["tokens"] / completion.max_new_tokens
            user["unused"] = user["prefill"] * (1 - done)
        self.steps.append(
            vars(step) | {"requests": len(step.requests), "tokens": tokens, "end": self.now}
        )


def load_test(
    engines: Mapping[str, Engine],
    prompts: Sequence[Prompt],
    arrivals: Sequence[float] | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
) -> dict[str, LoadResult]:
    """Serve the same prompts on each engine, at up to its ``max_batch`` at once.

    The engines take turns, and the one whose clock is furthest behind goes next, so that a slow
    spell of the machine hits them all alike.
    """
    tests = {}
    for name, engine in engines.items():
        completions = [begin(engine.target, prompt, max_new_tokens) for prompt in prompts]
        batch = engine.new_batch(
            completions, Sampler(temperature, seed=seed, device=engine.target.device)
        )
        tests[name] = LoadTest(batch, list(enumerate(completions)), arrivals)
    active = list(tests.values())
    while active:
        test = min(active, key=lambda test: test.now)
        if not all(test.advance() for _ in range(8)):
            active.remove(test)
    return {name: test.result() for name, test in tests.items()}
