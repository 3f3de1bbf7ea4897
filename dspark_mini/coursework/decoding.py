"""The trials of chapter 2's assignments: accepting, correcting and the decode loop."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from dspark_mini.completion import Completion
from dspark_mini.coursework import forms
from dspark_mini.coursework.compare import Mismatch, agree, call, implausible, tenths
from dspark_mini.coursework.task import assignment
from dspark_mini.decode import plain_decode, speculative_decode
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.synthetic import random_target
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft, accept_prefix, residual, verify

WORDS = 4  #: The size of the vocabulary in which the verifier is tried.
COPIES = 800  #: How many times each request is verified.


@assignment(accept_prefix, forms.integers)
def try_accept_prefix(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Zeros are included, but no u is so near p / q that rounding could decide."""
    p, q = torch.tensor(rng.integers(0, 10, (2, size, size + 2)) / 10, dtype=torch.float32)
    uniforms = torch.tensor(rng.integers(0, 100, p.shape) / 100 + 0.003) * (p > 0)
    agree(answer, accept_prefix, p, q, uniforms, sane=lambda n: 0 <= n.min() <= n.max() <= size + 2)


@assignment(residual, forms.floats)
def try_residual(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Supports are shuffled. Some rows have q = p, and some have q = 0."""
    width = int(rng.integers(1, WORDS + 1))
    p, q = tenths(rng, size, WORDS), tenths(rng, size, width)
    support = np.argsort(rng.random((size, WORDS)))[:, :width]
    if size > 2:
        q[0], p[-1] = 0, np.bincount(support[-1], q[-1], WORDS)
    arguments = torch.tensor(p).float(), torch.tensor(q).float(), torch.tensor(support)
    agree(answer, residual, *arguments, sane=lambda w: w.min() >= 0 and w.sum(-1).min() > 0)


@assignment(verify, forms.pair(forms.integers, forms.integers), cases=12)
def try_verify(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Count outcomes over many copies of a batch, so that any use of randomness can pass."""
    slots, width = min(size, 3), rng.integers(2, WORDS + 1)
    lengths = [[1], [2], [1, 3], [3, 0, 2]][size - 1]
    support = np.argsort(rng.random((len(lengths), slots, WORDS)))[..., :width]
    q, p = tenths(rng, *support.shape), [tenths(rng, length + 1, WORDS) for length in lengths]
    full_q = np.zeros((len(lengths), slots, WORDS))
    np.put_along_axis(full_q, support, q, -1)
    tokens = full_q.argmax(-1)  # the guesses that are likeliest to be in doubt

    tiled = [torch.tensor(np.concatenate([x] * COPIES)) for x in (tokens, q, support, np.vstack(p))]
    draft = Draft(tiled[0], tiled[1].float(), tiled[2], lengths * COPIES)
    shown: dict[str, Any] = {"draft.tokens": tokens, "draft.probs": q, "draft.support": support}
    shown |= {"draft.lengths": lengths, "target_probs": np.vstack(p)}
    sampler = Sampler(0.5, seed=int(rng.integers(2**31)))
    accepted, following = call(answer, draft, tiled[3].float(), sampler, shown=shown)

    shaped = accepted.shape == following.shape == (len(draft.lengths),)
    limits = [(accepted, torch.tensor(draft.lengths)), (following, WORDS - 1)]
    if not shaped or any(((x < 0) | (x > limit)).any() for x, limit in limits):
        why = "Each request needs a count from 0 to its length, and a token of the vocabulary."
        got = [x.flatten()[: len(lengths)] for x in (accepted, following)]
        raise Mismatch(why, shown | {"got": got}, usable=False)
    outcomes = (WORDS * accepted + following).view(COPIES, -1).numpy()
    for request, target_probs in enumerate(p):
        chances = _outcome_chances(target_probs, full_q[request], tokens[request])
        counts = np.bincount(outcomes[:, request], minlength=chances.size).reshape(chances.shape)
        if implausible(counts, chances):
            why = (
                f"Request {request} has the wrong shares of outcomes in {COPIES} runs. Below, "
                "row n is for n accepted guesses, and column x for the next token x."
            )
            shares = {"expected": chances.round(2), "got": (counts / COPIES).round(2)}
            raise Mismatch(why, shown | shares)


def _outcome_chances(p: np.ndarray, q: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """``[length + 1, V]`` the chance of each number of accepted guesses and each next token."""
    chances, reached = np.zeros_like(p), 1.0
    for slot, guess in enumerate(guesses[: len(p) - 1]):
        passes, owed = min(1, p[slot, guess] / q[slot, guess]), (p[slot] - q[slot]).clip(min=0)
        chances[slot] = reached * (1 - passes) * owed / (owed.sum() or 1)
        reached *= passes
    chances[-1] = reached * p[-1]
    return chances


@cache
def _tiny_target() -> Target:
    return random_target(ModelConfig("qwen3", 32, 64, 64, 2, 2, 1, 32, 64), "cpu", "float32")


class _ScriptedDrafter(NgramDrafter):
    """Guesses from a script, and objects if the loop does not keep it informed."""

    def __init__(self, script: list[int], block_size: int) -> None:
        super().__init__(block_size)
        self.script, self.feature_layers, self.rounds = script, (0,), 0

    def new_cache(self, capacity: int, rows: int) -> Any:
        return [False] * capacity

    def observe(self, cache: Any, output: TargetOutput) -> None:
        for position in output.layout.positions.tolist():
            cache[position] = output.features.numel() > 0

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        self.rounds += 1
        length = len(sequences[0])
        if self.rounds > len(self.script):
            raise RuntimeError("the loop does not finish")
        if not all(cache[: length - 1]):
            raise RuntimeError("the drafter was not shown the features of every committed token")
        return Draft.certain([self.script[length : length + self.block_size]])


@assignment(speculative_decode, forms.unchanged, cases=4)
def try_speculative_decode(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Greedy output must equal plain decoding's in as few rounds, and sampling must sample."""
    target, prompt, limit = _tiny_target(), rng.integers(32, size=2).tolist(), 3 + 4 * size
    script = plain_decode(target, prompt, Sampler(0), limit).sequence
    for position in range(4, len(script), 2 + size):
        script[position] = (script[position] + 1) % 32
    shown = {"prompt": prompt, "the drafter guesses from": script, "block size": size + 1}

    def run(decode: Any, sampler: Sampler, limit: int) -> Completion:
        drafter = _ScriptedDrafter(script + [0] * 8, size + 1)
        result = call(decode, target, drafter, prompt, sampler, limit, shown=shown)
        if not isinstance(result, Completion) or not result.finish_reason:
            raise Mismatch("It should return a finished Completion.", {"got": result}, False)
        return result

    expected, got = (run(decode, Sampler(0), limit) for decode in (speculative_decode, answer))
    for field in ("token_ids", "round_lengths"):
        if getattr(got, field) != getattr(expected, field):
            both = {"expected": getattr(expected, field), "got": getattr(got, field)}
            raise Mismatch(f"At temperature 0, its `{field}` differ.", shown | both)
    if size == 4:  # this target is near uniform, so samples seldom hit its likeliest token
        sampler = Sampler(1, seed=int(rng.integers(2**31)))
        texts = [run(answer, sampler, 2).sequence for _ in range(12)]
        logits = [target.logits(target.read(text[:-1]).hidden[-2:]) for text in texts]
        hits = (torch.stack(logits).argmax(-1) == torch.tensor(texts)[:, -2:]).sum(0)
        if hits.max() > 9:
            why = "At temperature 1, the first or second token is nearly always the likeliest."
            raise Mismatch(why, shown | {"expected": "about 1 in 12 each", "got": hits})
