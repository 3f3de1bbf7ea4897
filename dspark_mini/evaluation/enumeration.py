"""A scheduler's exact output distribution, by following every random outcome in a tiny world."""

import math
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from dspark_mini.errors import DSparkError
from dspark_mini.scheduling.protocol import (
    Scheduler,
    fresh,
    report_time,
    scheduled_lengths,
    slots_to_draft,
)

Tokens = tuple[int, ...]
Texts = tuple[Tokens, ...]  #: One response for each request.
Calls = tuple[tuple[Tokens, tuple[tuple[float, ...], ...]], ...]  #: All that a scheduler has seen.


@dataclass(frozen=True)
class ToyRequest:
    """A request over the tokens 0 and 1, where everything depends on the previous token only.

    Attributes:
        p: The target's probability of token 0, after a 0 and after a 1.
        q: The same for the drafter.
        confidence: For each slot, its confidence after a 0 and after a 1.
        length: It leaves after this many tokens. Its anchor at the start is a 0.
        arrival: The round in which it joins.
        one_round: Whether plain decoding finishes it after its first round. A long block has too
            many outcomes to follow further.
    """

    p: tuple[float, float]
    q: tuple[float, float]
    confidence: tuple[tuple[float, float], ...]
    length: int = 1
    arrival: int = 0
    one_round: bool = False


def chance(zero_after: tuple[float, float], before: Tokens, tokens: Tokens) -> float:
    """The probability that ``tokens`` follow ``before``, in a chain that starts from a 0."""
    previous = (0, *before, *tokens)[len(before) :]
    pairs = zip(previous, tokens, strict=False)
    return math.prod(1 - zero_after[a] if b else zero_after[a] for a, b in pairs)


@cache
def _outcomes(request: ToyRequest, text: Tokens, draft: Tokens, length: int) -> dict[Tokens, float]:
    """The text after verifying ``length`` guesses. Those not in ``draft`` are yet to be drawn."""
    after: dict[Tokens, float] = defaultdict(float)
    for rest in product((0, 1), repeat=max(0, length - len(draft))):
        reached, now = chance(request.q, text + draft, rest), text
        for guess in (draft + rest)[:length]:
            passes = min(1, chance(request.p, now, (guess,)) / chance(request.q, now, (guess,)))
            after[(*now, 1 - guess)[: request.length]] += reached * (1 - passes)  # the residual
            reached, now = reached * passes, (*now, guess)
        for bonus in (0, 1):
            after[(*now, bonus)[: request.length]] += reached * chance(request.p, now, (bonus,))
    if request.one_round:
        after = _finished(request, after)
    return {tokens: mass for tokens, mass in after.items() if mass}


def _finished(request: ToyRequest, texts: dict[Tokens, float]) -> dict[Tokens, float]:
    """What plain decoding makes of a distribution over ``texts``."""
    whole: dict[Tokens, float] = defaultdict(float)
    for text, mass in texts.items():
        for rest in product((0, 1), repeat=request.length - len(text)):
            whole[text + rest] += mass * chance(request.p, text, rest)
    return whole


def output_distribution(scheduler: Scheduler, world: Sequence[ToyRequest]) -> dict[Texts, float]:
    """The exact joint distribution of all responses. The scheduler must not be random."""
    block_size = len(world[0].confidence)

    @cache
    def after(calls: Calls) -> tuple[Scheduler, list[int]]:
        """The scheduler once it has seen ``calls``, and its answer to the last."""
        if not calls:
            return fresh(scheduler), []
        ids, confidence = calls[-1]
        state, _ = deepcopy(planned(calls[:-1], len(ids)))
        if not confidence[0]:  # nothing was drafted
            return state, [0] * len(ids)
        lengths = scheduled_lengths(state, ids, np.array(confidence))
        report_time(state, len(ids), len(confidence[0]), sum(lengths), seconds=1 + sum(lengths))
        return state, lengths

    @cache
    def planned(calls: Calls, requests: int) -> tuple[Scheduler, int]:
        """The scheduler once it has also said how many slots to draft next, and that number."""
        state = deepcopy(after(calls)[0])
        return state, slots_to_draft(state, requests, block_size)

    done: dict[Texts, float] = defaultdict(float)
    states: dict[tuple[Texts, Calls], float] = {(((),) * len(world), ()): 1.0}
    round_number = 0
    while states:
        following: dict[tuple[Texts, Calls], float] = defaultdict(float)
        for (texts, calls), mass in states.items():
            unfinished = [i for i, request in enumerate(world) if len(texts[i]) < request.length]
            ids = tuple(i for i in unfinished if world[i].arrival <= round_number)
            if not unfinished:
                done[texts] += mass
                continue
            if not ids:
                following[texts, calls] += mass
                continue
            slots = planned(calls, len(ids))[1]
            # No confidence depends on a draft's last guess, so _outcomes can draw that one.
            for drafts in product(product((0, 1), repeat=max(0, slots - 1)), repeat=len(ids)):
                parts = [(world[i], texts[i], draft) for i, draft in zip(ids, drafts, strict=True)]
                seen = (*calls, (ids, tuple(_confidence(*part)[:slots] for part in parts)))
                drawn = mass * math.prod(
                    chance(request.q, text, draft) for request, text, draft in parts
                )
                branches = [
                    _outcomes(*p, n).items() for p, n in zip(parts, after(seen)[1], strict=True)
                ]
                for branch in product(*branches):
                    new = dict(enumerate(texts)) | {
                        i: b[0] for i, b in zip(ids, branch, strict=True)
                    }
                    following[tuple(new.values()), seen] += drawn * math.prod(b[1] for b in branch)
        states, round_number = following, round_number + 1
    return dict(done)


def _confidence(request: ToyRequest, text: Tokens, draft: Tokens) -> tuple[float, ...]:
    previous = (0, *text, *draft)[len(text) :]
    return tuple(slot[token] for slot, token in zip(request.confidence, previous, strict=False))


def _refuses(scheduler: Scheduler, world: Sequence[ToyRequest]) -> bool:
    trial, requests = deepcopy(scheduler), len(world)
    try:
        slots = slots_to_draft(trial, requests, len(world[0].confidence))
        trial.choose(range(requests), np.ones((requests, max(slots, 1))))
    except DSparkError:
        return True
    return False


def exact_bias(scheduler: Scheduler, world: Sequence[ToyRequest]) -> float:
    """The total variation between the scheduler's output and the target's. Lossless means 0.

    A scheduler whose costs or prior are for a shorter block is tried on the longest that it takes.
    """
    while len(world[0].confidence) > 2 and _refuses(scheduler, world):
        world = [replace(request, confidence=request.confidence[:-1]) for request in world]
    output, distance = output_distribution(scheduler, world), 0.0
    for texts in product(*(product((0, 1), repeat=request.length) for request in world)):
        wanted = math.prod(chance(r.p, (), text) for r, text in zip(world, texts, strict=True))
        distance += abs(output.get(texts, 0) - wanted) / 2
    return distance


_P, _Q = (0.7, 0.7), (0.5, 0.5)
#: Worlds in which the known ways of leaking do leak.
WORLDS = {
    "one request": [ToyRequest(_P, _Q, ((0.8, 0.8), (0.9, 0.0)))],
    "ties": [
        ToyRequest(_P, _Q, ((0.8, 0.8), (0.5, 0.5))),
        ToyRequest(_P, _Q, ((0.8, 0.8), (1.0, 0.0))),
    ],
    "joins and departures": [
        ToyRequest((0.7, 0.2), (0.5, 0.6), ((0.8, 1.0), (1.0, 0.1)), length=4),
        ToyRequest((0.4, 0.9), (0.7, 0.3), ((0.8, 0.3), (0.0, 1.0)), length=1),
        ToyRequest((0.8, 0.3), (0.4, 0.5), ((0.8, 0.8), (1.0, 0.2)), length=2, arrival=1),
    ],
    # This drafter tends to repeat itself, so a confidence hints at every guess before it. Sharp
    # confidences cross any threshold, and mild ones keep a product of them in play.
    "seven slots": [ToyRequest((0.6, 0.3), (0.85, 0.15), ((1.0, 0.0),) * 7, 7, one_round=True)],
    "seven mild slots": [
        ToyRequest((0.6, 0.3), (0.85, 0.15), ((0.6, 0.9),) * 7, 7, one_round=True)
    ],
}
