"""The lookup head on the CPU's kernels: one call for each slot. Importing this needs Numba."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dspark_mini.drafters.lookup import LONGEST, TEMPERATURE, LookupDrafter, LookupHead
from dspark_mini.errors import DSparkError
from dspark_mini.model.kernels.sampler import softmax
from dspark_mini.model.kernels.simd import as_array, kernel, largest, widen
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft


@kernel
def _match(tokens: Any, clues: Any) -> Any:
    """As :meth:`.Matches.best`: the candidate and its length. The counts go into ``clues``."""
    lengths, last = np.zeros(len(tokens) - 1, np.int64), len(tokens) - 1
    candidate, longest = tokens[last], 0
    for end in range(last):
        n = 0
        while n < min(LONGEST, end + 1) and tokens[end - n] == tokens[last - n]:
            n += 1
        lengths[end] = n
        if n >= longest:
            candidate, longest = tokens[end + 1], n
    clues[:4] = 0
    for end in range(last):
        if lengths[end]:
            best, agrees = lengths[end] == longest, tokens[end + 1] == candidate
            clues[0], clues[1] = clues[0] + best, clues[1] + 1
            clues[2], clues[3] = clues[2] + (best and agrees), clues[3] + agrees
    return candidate, longest


@kernel
def _judge(head: Any, length: int, clues: Any, hidden: Any) -> Any:
    """As :class:`.LookupHead`, but λ is left as a logit."""
    by_length, by_clues, clue_bias, by_state, out, out_bias = head
    squares, weight, confidence = np.float32(1e-24), out_bias[0], out_bias[1]
    for i in range(len(hidden)):
        squares += widen(hidden[i]) * widen(hidden[i])
    for i in range(len(clues)):
        clues[i] = np.log(clues[i] + 0.02)
    for u in range(len(by_state)):
        unit = np.float32(0)
        for i in range(len(hidden)):
            unit += by_state[u, i] * widen(hidden[i])
        unit = unit / np.sqrt(squares) + by_length[length, u] + clue_bias[u]
        for i in range(len(clues)):
            unit += by_clues[u, i] * clues[i]
        unit /= np.float32(1) + np.exp(-unit)
        weight, confidence = weight + out[0, u] * unit, confidence + out[1, u] * unit
    return weight, confidence


@kernel
def mix(logits: Any, hidden: Any, text: Any, sizes: Any, slot: int, index: Any, head: Any) -> Any:
    """Logits ``[B, S + 1]`` of q', candidates and confidences, after ``text[b, :sizes[b]]``.

    q' is q with one entry raised by λ / (1 - λ), and then normalised. So only one logit changes.
    """
    count, size = logits.shape
    mixed, clues = np.empty((count, size + 1), np.float32), np.empty(7, np.float32)
    candidates, confidences = np.empty(count, np.int64), np.empty(count, np.float32)
    q = np.zeros(size + 1, np.float32)
    for b in range(count):
        candidates[b], length = _match(text[b, : sizes[b]], clues)
        softmax(logits[b], TEMPERATURE, 0, q)
        column, peak = index[candidates[b]], largest(q)
        clues[4], clues[5], clues[6] = slot, q[column], peak
        weight, confidences[b] = _judge(head, length, clues, hidden[b])
        for i in range(size):
            mixed[b, i] = widen(logits[b, i])
        mixed[b, size] = -np.inf
        raised = np.logaddexp(np.log(q[column]), weight) - np.log(peak)
        mixed[b, column] = largest(logits[b]) + TEMPERATURE * raised
    return mixed, candidates, confidences


class FusedLookupDrafter(LookupDrafter):
    """Drafts as a :class:`.LookupDrafter` does, in a fraction of the time."""

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Guess a block. Each confidence is worked out before its slot's guess is drawn."""
        if type(self.head) is not LookupHead:
            return super().draft(cache, sequences, sampler)
        head = tuple(weight.detach().float().numpy() for weight in self.head.parameters())
        index, vocabulary = self.base.frozen.index.numpy(), self.base.frozen.vocabulary.numpy()
        step, guess = self.base.stepper(cache, sequences), self.base.anchors(sequences)
        sizes, rows = np.array([len(s) for s in sequences.values()]), np.arange(len(sequences))
        text = np.empty((len(rows), sizes.max() + self.block_size), np.int64)
        for row, tokens in enumerate(sequences.values()):
            text[row, : len(tokens)] = tokens
        support, slots = np.tile(np.append(vocabulary, 0), (len(rows), self.block_size, 1)), []
        shapes = (len(rows), len(vocabulary)), (len(rows), self.head.by_state.in_features)
        for k in range(self.block_size):
            logits, hidden = map(as_array, step(guess))
            if (logits.shape, hidden.shape) != shapes:  # a kernel checks nothing
                raise DSparkError(f"The lookup head needs logits and states of {shapes}.")
            found = mix(logits, hidden, text, sizes + k, k + 1, index, head)
            mixed, support[:, k, -1], confidence = found
            probs = sampler.probs(torch.from_numpy(mixed))
            text[rows, sizes + k] = drawn = support[rows, k, sampler.draw(probs).numpy()]
            guess = torch.from_numpy(drawn)
            slots.append((guess, probs, torch.from_numpy(confidence)))
        guesses, probs, confidence = (torch.stack(x, 1) for x in zip(*slots, strict=True))
        lengths = [self.block_size] * len(rows)
        return Draft(guesses, probs, torch.from_numpy(support), lengths, confidence)
