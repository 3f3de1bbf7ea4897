"""The requests that are being decoded right now, and the round that advances them all."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.errors import DSparkError
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.protocol import Scheduler
from dspark_mini.verify import Draft, verify

PREFILL_TOKENS = 512  #: The most prompt tokens in one pass, which bounds its memory.

Request = tuple[int, Completion]  #: A place in the input, and the response so far.


class RunningBatch:
    """Up to ``rows`` requests, each in its own cache row, that join and leave between rounds."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        scheduler: Scheduler,
        sampler: Sampler,
        rows: int,
        capacity: int,
    ) -> None:
        self.target, self.drafter, self.scheduler, self.sampler = (
            target,
            drafter,
            scheduler,
            sampler,
        )
        self.rows = rows
        self.cache = target.new_cache(capacity, rows)
        self.draft_cache = drafter.new_cache(capacity, rows) if drafter else None
        self.running: dict[int, Request] = {}

    @property
    def free_rows(self) -> list[int]:
        """The cache rows that a newcomer could take."""
        return [row for row in range(self.rows) if row not in self.running]

    @torch.inference_mode()
    def admit(self, requests: list[Request]) -> list[Request]:
        """Read the prompts of new requests and give each its first token."""
        newcomers = dict(zip(self.free_rows[: len(requests)], requests, strict=True))
        prompts = {row: completion.prompt_ids for row, (_, completion) in newcomers.items()}
        last_states = {}
        for chunk in _prefill_chunks(prompts):
            hidden = self._read(chunk).hidden
            ends = accumulate(len(tokens) for tokens in chunk.values())
            last_states.update({row: hidden[end - 1] for row, end in zip(chunk, ends, strict=True)})
        self.running = dict(sorted((self.running | newcomers).items()))
        self._commit_plain(list(last_states), torch.stack(list(last_states.values())))
        return requests

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run one round for every request, and return them all. Finished ones leave the batch."""
        requests = list(self.running.values())
        anchors = {row: completion.token_ids[-1:] for row, (_, completion) in self.running.items()}
        draft = self._draft()
        if draft is None:
            self._commit_plain(list(anchors), self._read(anchors).hidden)
            return requests

        guesses = [row[:n] for row, n in zip(draft.tokens.tolist(), draft.lengths, strict=True)]
        output = self._read(
            {row: anchors[row] + g for row, g in zip(anchors, guesses, strict=True)}
        )
        target_probs = self.sampler.probs(self.target.logits(output.hidden))
        accepted, next_tokens = torch.stack(verify(draft, target_probs, self.sampler)).tolist()
        for outcome in zip(anchors, guesses, accepted, next_tokens, strict=True):
            self._commit(*outcome)
        return requests

    def _draft(self) -> Draft | None:
        """Draft for every request and cut to the scheduled lengths. ``None`` if nothing is left."""
        if self.drafter is None:
            return None
        sequences = {row: completion.sequence for row, (_, completion) in self.running.items()}
        draft = self.drafter.draft(self.draft_cache, sequences, self.sampler)
        request_ids = [request_id for request_id, _ in self.running.values()]
        lengths = self.scheduler.choose(request_ids, draft.confidence())
        if len(lengths) != len(request_ids):
            raise DSparkError(f"The scheduler must give {len(request_ids)} lengths, got {lengths}.")
        draft = draft.cut(lengths)
        return draft if any(draft.lengths) else None

    def _read(self, tokens: dict[int, list[int]]) -> TargetOutput:
        if self.drafter is None:
            return self.target.read(tokens, self.cache)
        output = self.target.read(tokens, self.cache, self.drafter.feature_layers)
        self.drafter.observe(self.draft_cache, output)
        return output

    def _commit_plain(self, rows: list[int], hidden: Tensor) -> None:
        tokens = self.sampler.sample(self.target.logits(hidden)).tolist()
        for row, token in zip(rows, tokens, strict=True):
            self._commit(row, [], 0, token)

    def _commit(self, row: int, guesses: list[int], accepted: int, next_token: int) -> None:
        _, completion = self.running[row]
        completion.commit(guesses, accepted, next_token)
        if completion.finish_reason:
            del self.running[row]
            self.cache.rollback(0, row)
        else:
            self.cache.rollback(len(completion.prompt_ids) + len(completion.token_ids) - 1, row)


def _prefill_chunks(prompts: dict[int, list[int]]) -> Iterator[dict[int, list[int]]]:
    """Group short prompts in neighbouring rows into one pass, and split long ones."""
    chunk: dict[int, list[int]] = {}
    for row, prompt in prompts.items():
        for start in range(0, len(prompt), PREFILL_TOKENS):
            piece = prompt[start : start + PREFILL_TOKENS]
            grid = (len(chunk) + 1) * max(map(len, [piece, *chunk.values()]))
            if chunk and (row != max(chunk) + 1 or grid > PREFILL_TOKENS):
                yield chunk
                chunk = {}
            chunk[row] = piece
    yield chunk
