"""The batched engine: many requests, each starting as soon as another leaves room."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import torch

from dspark_mini.completion import Completion
from dspark_mini.decode import AnyPrompt, begin, finish
from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.engine.batch import Request, RunningBatch
from dspark_mini.engine.defaults import for_sampler, make_scheduler
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.graphs import power_of_two
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.protocol import Scheduler
from dspark_mini.verify import Verifier, verify

#: Fewer than ``max_batch`` requests run at once if the target's and the drafter's caches would be
#: larger than this or, on a GPU, than half of its free memory.
CACHE_BYTES = 2**30

Prompts = Iterable[AnyPrompt]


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
        overrun: Count rounds as DeepSpec does, which runs one more after a draft that lands exactly
            on the length limit. The tokens are the same.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        scheduler: str | Scheduler | None = None,
        max_batch: int = 32,
        graphs: bool = False,
        verifier: Verifier = verify,
        overrun: bool = False,
    ) -> None:
        require_integer("max_batch", max_batch, 1)
        if not callable(verifier):
            raise DSparkError(f"verifier must be a function like verify, got {verifier!r}.")
        drafter = None if drafter is None else checked_drafter(drafter, target)
        self.target, self.drafter, self.max_batch = target, drafter, max_batch
        self.scheduler = make_scheduler(scheduler, target, drafter, graphs)
        self.graphs, self.verifier, self.overrun = graphs, verifier, overrun
        self._spare: RunningBatch | None = None

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Complete every prompt.

        Args:
            prompts: A string, or a conversation as a list of ``{"role", "content"}`` messages, gets
                the chat template. A list of token ids is used as given.
            max_new_tokens: The longest response.
            temperature: 0 is greedy.
            top_k: Sample among this many most likely tokens.
            top_p: Sample among the most likely tokens that add up to this probability.
            seed: Left out, every call is an independent sample. The same call with the same seed
                and cost table gives the same result. Calls that share a seed share their random
                numbers, so give each call of a loop its own.
            stop_token_ids: Tokens that end a response. Left out, they are the target's own.

        Returns:
            One completion for each prompt, in the same order.
        """
        sampler = Sampler(temperature, top_k, top_p, seed, self.target.device)
        completions = self._begin(prompts, max_new_tokens, stop_token_ids)
        for _ in self._serve(completions, sampler):
            pass
        return [finish(self.target, completion) for completion in completions]

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> Iterator[Request]:
        """Like :meth:`generate`, but yield ``(index, completion)`` whenever a completion grows.

        Its ``text`` is then the text so far, without any character that is still incomplete.
        """
        sampler = Sampler(temperature, top_k, top_p, seed, self.target.device)
        served = self._serve(self._begin(prompts, max_new_tokens, stop_token_ids), sampler)
        return ((index, finish(self.target, completion)) for index, completion in served)

    def _begin(
        self, prompts: Prompts, max_new_tokens: int, stop_token_ids: Sequence[int] | None
    ) -> list[Completion]:
        """Check every request before any work is done."""
        require_integer("max_new_tokens", max_new_tokens, 1)
        listed, completions = _listed(prompts), []
        for number, prompt in enumerate(listed, 1):
            try:
                completions.append(begin(self.target, prompt, max_new_tokens, stop_token_ids))
            except DSparkError as error:
                where = f"Prompt {number} of {len(listed)}: " if len(listed) > 1 else ""
                raise DSparkError(f"{where}{error}") from None
            completions[-1].overrun = self.overrun
        return completions

    def _serve(self, completions: list[Completion], sampler: Sampler) -> Iterator[Request]:
        if not completions:
            return
        batch, waiting = self.new_batch(completions, sampler), deque(enumerate(completions))
        while waiting or batch.running:
            room = min(len(waiting), batch.rows - len(batch.running))
            step = batch.admit([waiting.popleft() for _ in range(room)]) if room else batch.step()
            yield from step.requests
        self._spare = batch if self.graphs else None

    def new_batch(self, completions: list[Completion], sampler: Sampler) -> RunningBatch:
        """An empty batch that can hold any of ``completions``, to be driven step by step."""
        sizes = [len(c.prompt_ids) + c.max_new_tokens for c in completions]
        sizes = [size + (self.drafter.block_size if self.drafter else 0) for size in sizes]
        capacity = max(sizes)
        if self.graphs:  # round up, so that the next call is likely to fit in the same cache
            capacity = max(512, power_of_two(capacity))
        rows = self._affordable_rows(sorted(sizes, reverse=True)[: self.max_batch], capacity)

        scheduler = for_sampler(self.scheduler, sampler)
        spare, self._spare = self._spare, None
        if spare and spare.rows == rows and spare.cache.capacity == capacity:
            spare.restart(scheduler, sampler)
            return spare
        batch = RunningBatch(
            self.target, self.drafter, scheduler, sampler, rows, capacity, self.verifier
        )
        if self.graphs:
            batch.use_graphs()
        return batch

    def _affordable_rows(self, longest: list[int], capacity: int) -> int:
        """How many of the ``longest`` requests fit in memory at once, and so of any."""
        if len(longest) == 1:
            return 1
        cache = self.target.new_cache(capacity)
        drafters = _bytes_in(self.drafter.new_cache(capacity, 1)) if self.drafter else 0
        on_demand = cache.store.on_demand and not self.graphs
        shares = [size / capacity if on_demand else 1 for size in longest]
        full_row, limit = _bytes_in(cache), self._cache_bytes()
        totals = accumulate(share * full_row + drafters for share in shares)
        return max(1, sum(total <= limit for total in totals))

    def _cache_bytes(self) -> int:
        device = self.target.device
        if device.type != "cuda":
            return CACHE_BYTES
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + idle) // 2


def _listed(prompts: Prompts) -> list[AnyPrompt]:
    """The prompts in order, unless going through them would give keys, names or characters."""
    unfit = isinstance(prompts, str | bytes | Mapping | set | frozenset)
    if unfit or hasattr(prompts, "columns") or not isinstance(prompts, Iterable):
        raise DSparkError(
            f"prompts must be a list, not {type(prompts).__name__}. Put a single prompt in "
            "brackets, and give one column of a table."
        )
    listed = list(prompts)
    if any(isinstance(prompt, Mapping) for prompt in listed):
        raise DSparkError(
            "A prompt cannot be a dict. A conversation is a list of messages, so a single "
            "conversation needs brackets of its own."
        )
    return listed


def _bytes_in(cache: object, depth: int = 5) -> int:
    """The size of the tensors in a cache, which may be any object."""
    if isinstance(cache, torch.Tensor):
        return cache.nbytes
    if not depth or isinstance(cache, torch.nn.Module | Target | Drafter):
        return 0
    fields = cache if isinstance(cache, dict) else getattr(cache, "__dict__", {})
    parts = cache if isinstance(cache, list | tuple) else fields.values()
    return sum(_bytes_in(part, depth - 1) for part in parts)
