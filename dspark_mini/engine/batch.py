"""The requests that are being decoded right now, and the round that advances them all."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.backlog import Backlog
from dspark_mini.errors import DSparkError
from dspark_mini.model.cache import KVCache
from dspark_mini.model.frozen import quick_sampler
from dspark_mini.model.padded import PaddedStore
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.protocol import (
    Scheduler,
    fresh,
    report_time,
    scheduled_lengths,
    slots_to_draft,
)
from dspark_mini.verify import Draft, Verifier, verify

PREFILL_TOKENS = 512  #: The most prompt tokens in one pass, which bounds its memory.

Request = tuple[int, Completion]  #: A place in the input, and the response so far.
Verdict = tuple[list[int], int, int, Sequence[float]]  #: The arguments of ``Completion.commit``.


@dataclass
class Step:
    """One round of a batch, or the prefill of its newcomers.

    Attributes:
        requests: Those who took part.
        prefill: Whether they were newcomers.
        slots: Guesses drafted for each.
        guesses: Guesses verified in all.
        seconds: The whole time. ``draft_seconds``, ``schedule_seconds`` and ``verify_seconds`` are
            parts of it; the last runs from the target's pass to the verdicts.
    """

    requests: list[Request]
    prefill: bool = False
    slots: int = 0
    guesses: int = 0
    seconds: float = 0
    draft_seconds: float = 0
    schedule_seconds: float = 0
    verify_seconds: float = 0


class RunningBatch:
    """Up to ``rows`` requests, each in its own cache row, that join and leave between rounds.

    A round reads from the device twice: for the draft, and for the verdicts.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        scheduler: Scheduler,
        sampler: Sampler,
        rows: int,
        capacity: int,
        verifier: Verifier = verify,
    ) -> None:
        self.target, self.drafter, self.rows, self.verifier = target, drafter, rows, verifier
        self.restart(scheduler, sampler)
        self.cache = target.new_cache(capacity, rows)
        self.draft_cache = drafter.new_cache(capacity, rows) if drafter else None
        self.shortened = cache((drafter or Drafter()).shortened)
        self.running: dict[int, Request] = {}
        self.backlog = Backlog()
        # A CPU is fastest on a few distributions at a time, which stay in its cache.
        values = 2**20 if target.device.type == "cpu" else 2**26
        self.rows_at_once = max(1, values // target.config.vocab_size)

    def use_graphs(self) -> None:
        """Replay the passes of the target and the drafter as CUDA graphs."""
        for kept in (self.cache, self.draft_cache):
            if isinstance(kept, KVCache):
                kept.use_graphs()

    def restart(self, scheduler: Scheduler, sampler: Sampler) -> None:
        """Begin a run. A batch whose requests have all finished can begin another."""
        sampler.lazy |= self.target.device.type == "cuda"
        self.scheduler, self.sampler = fresh(scheduler), quick_sampler(sampler, self.target.dtype)

    @torch.inference_mode()
    def admit(self, requests: list[Request]) -> Step:
        """Read the prompts of new requests and give each its first token."""
        start = time.perf_counter()
        free_rows = [row for row in range(self.rows) if row not in self.running]
        newcomers = dict(zip(free_rows[: len(requests)], requests, strict=True))
        prompts = {row: completion.prompt_ids for row, (_, completion) in newcomers.items()}
        last_states = {}
        for chunk in prefill_chunks(prompts, isinstance(self.cache.store, PaddedStore)):
            hidden = self._read(chunk, observe=False).hidden
            ends = accumulate(len(tokens) for tokens in chunk.values())
            last_states.update({row: hidden[end - 1] for row, end in zip(chunk, ends, strict=True)})
        self.running = dict(sorted((self.running | newcomers).items()))
        self._commit(list(last_states), self._sample(torch.stack(list(last_states.values()))))
        return Step(requests, prefill=True, seconds=time.perf_counter() - start)

    @torch.inference_mode()
    def step(self) -> Step:
        """Run one round for every request. Those that finish leave the batch."""
        start, step = time.perf_counter(), Step(list(self.running.values()))
        anchors = {row: completion.token_ids[-1:] for row, (_, completion) in self.running.items()}
        if self.drafter is not None:
            step.slots = slots_to_draft(self.scheduler, len(anchors), self.drafter.block_size)
        planned = time.perf_counter()
        if self.drafter is not None and step.slots:
            for output in self.backlog.take():
                self.drafter.observe(self.draft_cache, output)
        caught_up = time.perf_counter()
        draft = self._draft(step)
        step.schedule_seconds += planned - start
        verifying = time.perf_counter()
        if draft is None or not step.guesses:
            verdicts = self._sample(self._read(anchors, observe=step.slots > 0).hidden)
        else:
            verdicts = self._verify(anchors, draft)
        step.verify_seconds = time.perf_counter() - verifying
        self._commit(list(anchors), verdicts)
        step.seconds = time.perf_counter() - start
        own_seconds = step.seconds - (caught_up - planned)
        report_time(self.scheduler, len(anchors), step.slots, step.guesses, own_seconds)
        return step

    def _draft(self, step: Step) -> Draft | None:
        """Draft for every request, cut to the scheduled lengths, and note it all in ``step``."""
        drafter, start = self.drafter, time.perf_counter()
        if drafter is None or not step.slots:
            return None
        if step.slots < drafter.block_size:
            drafter = self.shortened(step.slots)
        sequences = {row: completion.sequence for row, (_, completion) in self.running.items()}
        draft = drafter.draft(self.draft_cache, sequences, self.sampler)
        if drafter.calibration is not None:
            logits = drafter.calibration.logits(draft.confidence_logits, draft.probs, self.sampler)
            draft = replace(draft, confidence_logits=logits)
        draft = draft.fetched(self.sampler)
        step.draft_seconds = time.perf_counter() - start

        if drafter.ends_at_stop:
            pairs = zip(step.requests, draft.tokens.tolist(), strict=True)
            draft = draft.cut([completion.up_to_stop(row) for (_, completion), row in pairs])
        request_ids = [request_id for request_id, _ in step.requests]
        draft = draft.cut(scheduled_lengths(self.scheduler, request_ids, draft.confidence()))
        step.guesses = sum(draft.lengths)
        step.schedule_seconds = time.perf_counter() - start - step.draft_seconds
        return draft

    def _verify(self, anchors: dict[int, list[int]], draft: Draft) -> list[Verdict]:
        """Send the target the anchors and the scheduled guesses, and nothing else."""
        guesses = [row[:n] for row, n in zip(draft.tokens.tolist(), draft.lengths, strict=True)]
        output = self._read(
            {row: anchors[row] + g for row, g in zip(anchors, guesses, strict=True)}, observe=True
        )
        target_logits, verdicts = self.target.logits(output.hidden), []
        first_row = [0, *accumulate(length + 1 for length in draft.lengths)]
        size = max(1, self.rows_at_once * len(anchors) // len(target_logits))
        for low in range(0, len(anchors), size):
            high = min(low + size, len(anchors))
            target_probs = self.sampler.probs(target_logits[first_row[low] : first_row[high]])
            verdict = self.verifier(draft.part(slice(low, high)), target_probs, self.sampler)
            verdicts.append(torch.stack([torch.as_tensor(part).long() for part in verdict]))
        accepted, next_tokens = self.sampler.fetch(torch.cat(verdicts, 1))[0].tolist()
        if not all(0 <= n <= length for n, length in zip(accepted, draft.lengths, strict=True)):
            raise DSparkError(f"The verifier accepted {accepted} of {draft.lengths} guesses.")
        logits = [] if draft.confidence_logits is None else draft.confidence_logits.tolist()
        return list(zip(guesses, accepted, next_tokens, logits or [()] * len(guesses), strict=True))

    def _read(self, tokens: dict[int, list[int]], observe: bool) -> TargetOutput:
        """A target pass. Unless ``observe``, the drafter sees it only when it next has to draft."""
        if self.drafter is None:
            return self.target.read(tokens, self.cache)
        output = self.target.read(tokens, self.cache, self.drafter.feature_layers)
        if observe:
            self.drafter.observe(self.draft_cache, output)
        else:
            self.backlog.add(output)
        return output

    def _sample(self, hidden: Tensor) -> list[Verdict]:
        """One token for each request, with no guesses."""
        parts = self.target.logits(hidden).split(self.rows_at_once)
        [tokens] = self.sampler.fetch(torch.cat([self.sampler.sample(part) for part in parts]))
        return [([], 0, token, ()) for token in tokens.tolist()]

    def _commit(self, rows: list[int], verdicts: list[Verdict]) -> None:
        """Extend each response. Trim its cache to match, or free its row if it is finished."""
        for row, verdict in zip(rows, verdicts, strict=True):
            _, completion = self.running[row]
            completion.commit(*verdict)
            if completion.finish_reason:
                del self.running[row]
                self.backlog.drop(row)
                self.cache.rollback(0, row)
                if self.drafter is not None:
                    self.drafter.forget(self.draft_cache, row)
            else:
                self.cache.rollback(len(completion.prompt_ids) + len(completion.token_ids) - 1, row)


def prefill_chunks(prompts: dict[int, list[int]], padded: bool) -> Iterator[dict[int, list[int]]]:
    """Group short prompts into one pass, and split long ones.

    If attention is ``padded``, a pass counts as the rectangle from its first row to its last.
    """
    chunk: dict[int, list[int]] = {}
    for row, prompt in prompts.items():
        for start in range(0, len(prompt), PREFILL_TOKENS):
            piece = prompt[start : start + PREFILL_TOKENS]
            sizes = [*map(len, chunk.values()), len(piece)]
            lines = row + 1 - min(chunk, default=row)
            if row in chunk or (lines * max(sizes) if padded else sum(sizes)) > PREFILL_TOKENS:
                yield chunk
                chunk = {}
            chunk[row] = piece
    yield chunk
