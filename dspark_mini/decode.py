"""Decoding one request, plainly and speculatively. These loops are the engine's reference."""

from collections.abc import Sequence

import torch

from dspark_mini.completion import Completion
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model.target import Target
from dspark_mini.prompts import Content, Prompt
from dspark_mini.sampling import Sampler
from dspark_mini.verify import verify

#: Text, a list of messages, a :class:`.Prompt` or token ids.
AnyPrompt = Prompt | Content | Sequence[int]


def begin(
    target: Target,
    prompt: AnyPrompt,
    max_new_tokens: int,
    stop_token_ids: Sequence[int] | None = None,
) -> Completion:
    """Check a request, and return its empty completion."""
    require_integer("max_new_tokens", max_new_tokens, 1)
    prompt_ids, limit = target.encode(prompt), target.config.max_position_embeddings
    if len(prompt_ids) + max_new_tokens > limit:
        raise DSparkError(
            f"The request is too long: {len(prompt_ids)} prompt tokens and {max_new_tokens} new "
            f"tokens exceed the {limit} that {target.name} can hold."
        )
    stops = target.stop_token_ids if stop_token_ids is None else stop_token_ids
    stops = target.check_token_ids(stops, "stop_token_ids")
    return Completion(prompt_ids, max_new_tokens, frozenset(stops))


def finish(target: Target, completion: Completion) -> Completion:
    """Fill in the text of a completion: all of it if it is finished, or else the text so far."""
    if (tokenizer := target.tokenizer).exists:
        decode = tokenizer.decode if completion.finish_reason else tokenizer.text_so_far
        completion.text = decode(completion.token_ids)
    return completion


@torch.inference_mode()
def plain_decode(
    target: Target, prompt: str | Sequence[int], sampler: Sampler, max_new_tokens: int = 128
) -> Completion:
    """Generate one token per target pass."""
    completion = begin(target, prompt, max_new_tokens)
    cache = target.new_cache(len(completion.prompt_ids) + max_new_tokens)
    unread = completion.prompt_ids
    while not completion.finish_reason:
        output = target.read(unread, cache)
        token = int(sampler.sample(target.logits(output.hidden[-1:])))
        completion.commit(guesses=[], accepted=0, next_token=token)
        unread = [token]
    return finish(target, completion)


@torch.inference_mode()
def speculative_decode(
    target: Target,
    drafter: Drafter,
    prompt: str | Sequence[int],
    sampler: Sampler,
    max_new_tokens: int = 128,
) -> Completion:
    """Generate one or more tokens per target pass, distributed exactly as in plain decoding."""
    completion = begin(target, prompt, max_new_tokens)
    capacity = len(completion.prompt_ids) + max_new_tokens + drafter.block_size
    cache, draft_cache = target.new_cache(capacity), drafter.new_cache(capacity, rows=1)

    # Prefill: read the prompt and sample the first anchor.
    output = target.read(completion.prompt_ids, cache, drafter.feature_layers)
    anchor = int(sampler.sample(target.logits(output.hidden[-1:])))
    completion.commit(guesses=[], accepted=0, next_token=anchor)

    while not completion.finish_reason:
        # Draft: guess what follows the anchor, which the target has not read yet.
        drafter.observe(draft_cache, output)
        draft = drafter.draft(draft_cache, {0: completion.sequence}, sampler)
        guesses = draft.tokens[0, : draft.lengths[0]].tolist()

        # Verify: one pass gives p for every guess, and for the token after them.
        output = target.read([anchor, *guesses], cache, drafter.feature_layers)
        target_probs = sampler.probs(target.logits(output.hidden))
        accepted, anchor = map(int, verify(draft, target_probs, sampler))

        # Commit: keep what passed, and drop the rejected guesses from the cache.
        completion.commit(guesses, accepted, anchor)
        cache.rollback(len(completion.sequence) - 1)
    return finish(target, completion)
