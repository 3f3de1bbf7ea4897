"""Accepted length without decoding: scoring drafters on text that the target has already written.

Speculative decoding writes exactly the target's text. So we can draw the text first, and ask
afterwards how many rounds it would have taken. Every drafter then meets the same text, which makes
small differences between them visible.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.errors import DSparkError
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.target import Target, TargetOutput
from dspark_mini.progress import progress_bar
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler

ROWS = 24  #: Responses that are replayed at once.


def expected_rounds(passes: np.ndarray) -> float:
    """The mean number of rounds that it takes to cross a text.

    Args:
        passes: ``[A, K]`` for an anchor at each token but the last, the chance that each slot's
            guess is the token that really came next, given that the earlier guesses were.
    """
    visits = np.zeros(len(passes) + passes.shape[1] + 1)  # the chance that a round starts here
    visits[0] = 1
    for anchor, row in enumerate(passes):
        survival = np.concatenate([[1], row.cumprod(), [0]])
        visits[anchor + 1 : anchor + len(survival)] -= visits[anchor] * np.diff(survival)
    return float(visits[: len(passes)].sum())


@dataclass(frozen=True)
class Text:
    """A prompt and its response, ``T`` tokens in all, as the target read them.

    Attributes:
        domain: The prompt's domain.
        tokens: The token ids.
        start: Where the response starts.
        chances: ``[T]`` p(y), the chance that each response token had of being written.
        hidden: ``[T, D]`` the target's final states.
        features: ``[T, f, D]`` the output of each feature layer.
    """

    domain: str
    tokens: list[int]
    start: int
    chances: Tensor
    hidden: Tensor
    features: Tensor


@dataclass(frozen=True)
class Moment:
    """Some texts, each stopped at an anchor, with a drafter's cache as it would be there.

    Attributes:
        cache: The drafter's.
        sequences: ``{row: tokens up to the anchor}``.
        texts: Which text each of those ``B`` rows is.
        following: ``[B, K]`` the tokens y that really came next.
        chances: ``[B, K]`` p(y), and infinity past the end, so that no guess passes there.
    """

    cache: Any
    sequences: dict[int, list[int]]
    texts: list[int]
    following: Tensor
    chances: Tensor


class Replay:
    """Responses that a target wrote at ``temperature``, to be shown to drafters.

    Args:
        target: The model that wrote them.
        responses: Each prompt with its response's ids. One with a single token has no round, and
            is dropped.
        feature_layers: Every layer that one of the drafters reads.
        temperature: What they were sampled at.
    """

    def __init__(
        self,
        target: Target,
        responses: Sequence[tuple[Prompt, list[int]]],
        feature_layers: Sequence[int],
        temperature: float = 0.7,
    ) -> None:
        self.target, self.feature_layers = target, sorted(set(feature_layers))
        self.temperature = temperature
        self.texts = [self._read(prompt, ids) for prompt, ids in responses if len(ids) > 1]

    @staticmethod
    def record(
        target: Target,
        prompts: Sequence[Prompt],
        feature_layers: Sequence[int],
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        seed: int | None = None,
    ) -> "Replay":
        """Have the target answer ``prompts`` plainly, with no filter but the temperature."""
        contents = [prompt.content for prompt in prompts]
        run = Engine(target, max_batch=64).generate(
            contents, max_new_tokens, temperature, seed=seed
        )
        responses = [(p, c.token_ids) for p, c in zip(prompts, run, strict=True)]
        return Replay(target, responses, feature_layers, temperature)

    def moments(self, drafter: Drafter, stride: int = 1, rows: int = ROWS) -> Iterator[Moment]:
        """Take ``drafter`` through the texts, stopping at every ``stride``-th anchor."""
        if missing := set(drafter.feature_layers) - set(self.feature_layers):
            raise DSparkError(f"The drafter reads layer {min(missing)}, which was not recorded.")
        layers, size = (
            [self.feature_layers.index(i) for i in drafter.feature_layers],
            drafter.block_size,
        )
        for first in range(0, len(self.texts), rows):
            texts, seen = self.texts[first : first + rows], [0] * rows
            cache = drafter.new_cache(max(len(t.tokens) for t in texts) + size, len(texts))
            for offset in range(0, max(len(t.tokens) - t.start for t in texts) - 1, stride):
                anchors = {row: t.start + offset for row, t in enumerate(texts)}
                anchors = {row: n for row, n in anchors.items() if n < len(texts[row].tokens) - 1}
                spans = [Span(row, seen[row], n - seen[row]) for row, n in anchors.items()]
                drafter.observe(cache, self._output(texts, spans, layers))
                sequences, following, chances = {}, [], []
                for row, n in anchors.items():
                    text, seen[row] = texts[row], n
                    sequences[row] = text.tokens[: n + 1]
                    following.append((text.tokens[n + 1 : n + 1 + size] + [0] * size)[:size])
                    chances.append(F.pad(text.chances[n + 1 :], (0, size), value=torch.inf)[:size])
                tokens = torch.tensor(following, device=self.target.device)
                indices = [first + row for row in anchors]
                yield Moment(cache, sequences, indices, tokens, torch.stack(chances))

    @torch.inference_mode()
    def pass_chances(self, drafter: Drafter, progress: bool = False) -> list[np.ndarray]:
        """``[A, K]`` for each text, the input of :func:`expected_rounds`.

        A token y is written with probability p(y), of which min(p(y), q(y)) is by acceptance. So
        given that y was written, it was an accepted guess with probability min(1, q(y) / p(y)).
        """
        drafter = checked_drafter(drafter, self.target)
        try:
            return self._pass_chances(drafter, ROWS, progress)
        except _CannotSteer:  # it may be drawing for one request at a time
            return self._pass_chances(drafter, 1, progress)

    def score(self, drafter: Drafter, progress: bool = False) -> list[tuple[str, int, float]]:
        """Each response's domain, tokens gained and expected rounds.

        The last round counts only the tokens that fit, so this is a little below ``dspark eval``.
        """
        pairs = zip(self.texts, self.pass_chances(drafter, progress), strict=True)
        return [(text.domain, len(passes), expected_rounds(passes)) for text, passes in pairs]

    def _pass_chances(self, drafter: Drafter, rows: int, progress: bool) -> list[np.ndarray]:
        found: list[list[np.ndarray]] = [[] for _ in self.texts]
        sampler = _Steered(self.temperature, seed=0, device=self.target.device)
        total = sum(len(text.tokens) - text.start - 1 for text in self.texts)
        with progress_bar("replaying", total, "token", progress) as bar:
            for moment in self.moments(drafter, rows=rows):
                sampler.ahead = drafter.columns(moment.following)
                draft = drafter.draft(moment.cache, moment.sequences, sampler)
                width = draft.tokens.shape[1]
                true = moment.following[:, :width]
                q = (draft.probs * (draft.support == true[..., None])).sum(-1)
                passes = (q / moment.chances[:, :width]).clamp(max=1).cpu().numpy()
                passes *= np.arange(width) < np.array(draft.lengths)[:, None]
                if (passes.cumprod(1) * (draft.tokens != true).cpu().numpy())[:, :-1].any():
                    raise _CannotSteer
                passes = np.pad(passes, [(0, 0), (0, drafter.block_size - width)])
                for index, row in zip(moment.texts, passes, strict=True):
                    found[index].append(row)
                bar.update(len(passes))
        return [np.array(rows) for rows in found]

    def _read(self, prompt: Prompt, response: list[int]) -> Text:
        target, sampler = self.target, Sampler(self.temperature, seed=0)
        tokens = target.encode(prompt.content) + response
        output, start = target.read(tokens, None, self.feature_layers), len(tokens) - len(response)
        probs = sampler.probs(target.logits(output.hidden[start - 1 : -1]))
        chances = F.pad(probs[range(len(response)), response].clamp(min=1e-30), (start, 0))
        features = output.features.view(
            len(tokens), len(self.feature_layers), output.hidden.shape[1]
        )
        return Text(prompt.domain, tokens, start, chances, output.hidden, features)

    def _output(self, texts: list[Text], spans: list[Span], layers: list[int]) -> TargetOutput:
        """What a target pass over ``spans`` would have given."""
        parts = [(texts[row], slice(start, start + count)) for row, start, count in spans]
        hidden = torch.cat([text.hidden[part] for text, part in parts])
        features = torch.cat([text.features[part] for text, part in parts])[:, layers]
        return TargetOutput(hidden, features.flatten(1), Layout(spans, self.target.device))


class _CannotSteer(DSparkError):
    def __init__(self) -> None:
        super().__init__(
            "To be replayed, a drafter must draw its slots in order with sampler.draw, and its "
            "columns method must say where each token is in the distributions that it draws from."
        )


class _Steered(Sampler):
    """Draws what it is told to, so that a drafter reports q given the true earlier tokens."""

    ahead: Tensor  #: ``[B, slots left]``

    def draw(self, weights: Tensor) -> Tensor:
        shape, requests = weights.shape[:-1], len(self.ahead)
        slots = shape.numel() // requests
        if slots > self.ahead.shape[1] or (requests > 1 and shape[:1] != (requests,)):
            raise _CannotSteer
        choices, self.ahead = self.ahead[:, :slots], self.ahead[:, slots:]
        return choices.reshape(shape).clamp(max=weights.shape[-1] - 1)

    def sample(self, logits: Tensor) -> Tensor:
        return self.draw(logits)
