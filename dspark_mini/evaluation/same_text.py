"""Timing policies on the same text, so that the luck of sampling hits them all alike.

The text is drawn first, as for a :class:`.Replay`. Then the real engine drafts, schedules and
verifies, but each round is decided as it would have been given that this text came out. Only the
times are of interest: this is no way to generate.
"""

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dspark_mini.completion import Completion
from dspark_mini.engine.batch import Request, RunningBatch, Step
from dspark_mini.engine.engine import Engine
from dspark_mini.engine.replay import Replay
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


@dataclass
class Script(Completion):
    """A response whose tokens are known beforehand.

    A token y that was written with probability p(y) was an accepted guess with probability
    min(1, q(y) / p(y)). So it gets one uniform u, and is guessed by any drafter with q(y) > u p(y).

    Attributes:
        written: The whole response.
        bars: u p(y) for each of its tokens.
    """

    written: Sequence[int] = field(default=(), repr=False)
    bars: Sequence[float] = field(default=(), repr=False)

    def ahead(self, count: int) -> tuple[list[int], list[float]]:
        """The next ``count`` tokens and their bars. Past the end, no q clears the bar."""
        part = slice(len(self.token_ids), len(self.token_ids) + count)
        return [*self.written[part], *[0] * count][:count], [*self.bars[part], *[2] * count][:count]

    def commit(self, guesses: Sequence[int], accepted: int, next_token: int, *more: Any) -> None:
        """Accept the guesses that agree with the text, whatever the verifier said."""
        tokens, _ = self.ahead(len(guesses) + 1)
        accepted = next((k for k, guess in enumerate(guesses) if guess != tokens[k]), len(guesses))
        super().commit(guesses, accepted, tokens[accepted], *more)


def write_scripts(
    target: Target,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
) -> list[Script]:
    """Have the target answer ``prompts``. A response of one token has no round, and is dropped."""
    generator, scripts = torch.Generator().manual_seed(seed + 1), []
    for text in Replay.record(target, prompts, (), max_new_tokens, temperature, seed).texts:
        chances = text.chances[text.start :].cpu()
        bars = (chances * torch.rand(len(chances), generator=generator)).tolist()
        prompt_ids, written = text.tokens[: text.start], text.tokens[text.start :]
        limits = max_new_tokens, target.stop_token_ids
        scripts.append(Script(prompt_ids, *limits, written=written, bars=bars))
    return scripts


class ScriptedBatch:
    """Runs :class:`Script` requests on a real batch. The time spent on steering is not counted."""

    def __init__(self, engine: Engine, scripts: list[Completion], sampler: Sampler) -> None:
        self.sampler = _Steered(sampler.temperature, seed=0, device=sampler.device)
        steered: Any = copy(engine)
        steered.drafter = engine.drafter and _Steering(engine.drafter, self.sampler)
        self.batch: RunningBatch = steered.new_batch(scripts, sampler)
        self.rows, self.sampler.real = self.batch.rows, self.batch.sampler

    @property
    def running(self) -> dict[int, Request]:
        """The requests in the batch."""
        return self.batch.running

    def admit(self, requests: list[Request]) -> Step:
        """Start new requests."""
        return self.batch.admit(requests)

    def step(self) -> Step:
        """Run one round."""
        self.sampler.scripts = [script for _, script in self.running.values()]
        self.sampler.seconds = 0
        step, steering = self.batch.step(), self.sampler.seconds
        return replace(
            step, seconds=step.seconds - steering, draft_seconds=step.draft_seconds - steering
        )


class _Steered(Sampler):
    """Draws the text's own token if q clears its bar, and otherwise any other token from q."""

    real: Sampler
    scripts: list[Any]
    columns: Tensor  #: ``[B, slots left]``
    bars: Tensor  #: ``[B, slots left]``
    seconds: float  #: What steering has cost in this round.

    def probs(self, logits: Tensor) -> Tensor:
        return self.real.probs(logits)

    def draw(self, weights: Tensor) -> Tensor:
        start, shape, size = time.perf_counter(), (*weights.shape[:-1], 1), weights.shape[-1]
        slots = weights.numel() // size // len(self.columns)
        column, bar = (x[:, :slots].reshape(shape) for x in (self.columns, self.bars))
        self.columns, self.bars = self.columns[:, slots:], self.bars[:, slots:]
        outside, column = column >= size, column.clamp(max=size - 1)
        q = weights.gather(-1, column)
        others = weights.scatter(-1, column, q.where(outside, 1e-20 * q))
        passes, column = ((q > bar) & ~outside)[..., 0], column[..., 0]
        self.seconds += time.perf_counter() - start
        return column.where(passes, self.real.draw(others))

    def sample(self, logits: Tensor) -> Tensor:
        return self.draw(self.probs(logits))


@dataclass
class _Steering:
    """A drafter that draws with a :class:`_Steered` sampler."""

    drafter: Any
    sampler: _Steered

    def __getattr__(self, name: str) -> Any:
        return getattr(self.drafter, name)

    def shortened(self, slots: int) -> "_Steering":
        return _Steering(self.drafter.shortened(slots), self.sampler)

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], _: Sampler) -> Draft:
        start, sampler = time.perf_counter(), self.sampler
        tokens, bars = zip(*(s.ahead(self.block_size) for s in sampler.scripts), strict=True)
        sampler.columns = self.columns(torch.tensor(tokens, device=sampler.device))
        sampler.bars = torch.tensor(bars, dtype=torch.float32, device=sampler.device)
        sampler.seconds += time.perf_counter() - start
        return self.drafter.draft(cache, sequences, sampler)
