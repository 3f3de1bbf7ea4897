"""The batched engine: many requests, each starting as soon as another leaves room."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from dspark_mini.completion import Completion
from dspark_mini.decode import begin, finish
from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.engine.batch import Request, RunningBatch
from dspark_mini.engine.defaults import make_scheduler
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.graphs import power_of_two
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.protocol import Scheduler
from dspark_mini.verify import Verifier, verify

#: Fewer than ``max_batch`` requests run at once if their cache would be larger than this or, on a
#: GPU, than half of its free memory.
CACHE_BYTES = 2**30

Prompts = Sequence[str | Sequence[int]]


class Engine:
    """Lossless decoding of many prompts, with continuous batching.

    Args:
        target: The model whose output is wanted.
        drafter: Who guesses. ``None`` decodes plainly.
        scheduler: How much of each draft to verify: ``"fixed"`` for the whole block,
            ``"prefix"`` for Algorithm 1, ``"async"``, ``"online"``, or any :class:`.Scheduler`.
            Left out, it is the fastest lossless choice for the drafter.
        max_batch: The most requests that are decoded at once.
        graphs: Pad each pass to one of a few sizes and, on a GPU, replay it as a CUDA graph. The
            engine then keeps its cache between calls. Check it first with ``dspark check-cuda``.
        verifier: Accepts and corrects each draft. With one of your own, the output is only as exact
            as it is.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        scheduler: str | Scheduler | None = None,
        max_batch: int = 32,
        graphs: bool = False,
        verifier: Verifier = verify,
    ) -> None:
        require_integer("max_batch", max_batch, 1)
        if not callable(verifier):
            raise DSparkError(f"verifier must be a function like verify, got {verifier!r}.")
        drafter = None if drafter is None else checked_drafter(drafter, target)
        self.target, self.drafter, self.max_batch = target, drafter, max_batch
        self.scheduler = make_scheduler(scheduler, target, drafter, graphs)
        self.graphs, self.verifier = graphs, verifier
        self._spare: RunningBatch | None = None

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = 0,
        stop_token_ids: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Complete every prompt.

        Args:
            prompts: Strings get the chat template; lists of token ids are used as given.
            max_new_tokens: The longest response.
            temperature: 0 is greedy.
            top_k: Sample among this many most likely tokens.
            top_p: Sample among the most likely tokens that add up to this probability.
            seed: The same call with the same seed and cost table gives the same result. Another
                table gives another sample from the same distribution. ``None`` picks a new seed.
            stop_token_ids: Tokens that end a response. Left out, they are the target's own.

        Returns:
            One completion for each prompt, in the same order.
        """
        options = (max_new_tokens, temperature, top_k, top_p, seed, stop_token_ids)
        completions = dict(self.stream(prompts, *options))
        return [completions[index] for index in range(len(completions))]

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = 0,
        stop_token_ids: Sequence[int] | None = None,
    ) -> Iterator[Request]:
        """Like :meth:`generate`, but yield ``(index, completion)`` whenever a completion grows."""
        if isinstance(prompts, str):
            raise DSparkError("prompts must be a list: put a single prompt in brackets.")
        sampler = Sampler(temperature, top_k, top_p, seed, self.target.device)
        require_integer("max_new_tokens", max_new_tokens, 1)
        waiting: deque[Request] = deque()
        for index, prompt in enumerate(prompts):
            try:
                waiting.append((index, begin(self.target, prompt, max_new_tokens, stop_token_ids)))
            except DSparkError as error:
                where = f"Prompt {index + 1} of {len(prompts)}: " if len(prompts) > 1 else ""
                raise DSparkError(f"{where}{error}") from None
        return self._serve(waiting, sampler) if waiting else iter(())

    def _serve(self, waiting: deque[Request], sampler: Sampler) -> Iterator[Request]:
        batch = self.new_batch([completion for _, completion in waiting], sampler)
        while waiting or batch.running:
            room = min(len(waiting), batch.rows - len(batch.running))
            step = batch.admit([waiting.popleft() for _ in range(room)]) if room else batch.step()
            for index, completion in step.requests:
                if completion.finish_reason:
                    finish(self.target, completion)
                yield index, completion
        self._spare = batch if self.graphs else None

    def new_batch(self, completions: list[Completion], sampler: Sampler) -> RunningBatch:
        """An empty batch that can hold any of ``completions``, to be driven step by step."""
        config = self.target.config
        capacity = max(len(c.prompt_ids) + c.max_new_tokens for c in completions)
        capacity += self.drafter.block_size if self.drafter else 0
        if self.graphs:  # round up, so that the next call is likely to fit in the same cache
            capacity = max(512, power_of_two(capacity))
        token_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        affordable = self._cache_bytes() // (capacity * token_values * self.target.dtype.itemsize)
        rows = min(self.max_batch, len(completions), max(1, affordable))

        spare, self._spare = self._spare, None
        if spare and spare.rows == rows and spare.cache.capacity == capacity:
            spare.restart(self.scheduler, sampler)
            return spare
        batch = RunningBatch(
            self.target, self.drafter, self.scheduler, sampler, rows, capacity, self.verifier
        )
        if self.graphs:
            batch.use_graphs()
        return batch

    def _cache_bytes(self) -> int:
        device = self.target.device
        if device.type != "cuda":
            return CACHE_BYTES
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2
