"""Accepted length without decoding: scoring drafters on text that the target has already written.

Speculative decoding writes exactly the target's text. So we can draw the text first, and ask
afterwards how many rounds it would have taken. Every drafter then meets the same text, which makes
small differences between them visible.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.engine.engine import Engine
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.training.anchors import at, label_slots
from dspark_mini.training.features import Example, collate, make_example
from dspark_mini.training.forward import draft_logits, packed_hidden
from dspark_mini.training.responses import Response
from dspark_mini.training.unroll import unrolled_hidden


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


@torch.no_grad()
def pass_chances(model: DraftModel | EagleModel, example: Example, temperature: float) -> Tensor:
    """``[A, K]`` the input of :func:`expected_rounds` for one response.

    A token y is written with probability p(y), of which min(p(y), q(y)) is by acceptance. So given
    that y was written, it was an accepted guess with probability min(1, q(y) / p(y)).
    """
    target = model.target
    batch = collate([example], target.device)
    anchors = batch.loss_mask[0].nonzero().T[:, :-1]
    slots = label_slots(
        batch.tokens, batch.loss_mask, anchors, anchors > 0, model.config.block_size
    )
    with torch.autocast(target.device.type, target.dtype, target.dtype != torch.float32):
        if isinstance(model, EagleModel):
            logits = F.linear(unrolled_hidden(model, batch, slots), model.output_matrix())
        else:
            logits, _ = draft_logits(model, packed_hidden(model, batch.features, slots), slots)
    index, size = model.index[slots.labels][..., None], logits.shape[-1]
    log_q = (logits.float() / temperature).log_softmax(-1).gather(-1, index.clamp(max=size - 1))

    written = (batch.hidden.float() * target.head[batch.tokens.roll(-1, 1)]).sum(-1)
    log_p = at(written / temperature - batch.log_normaliser, slots.positions)
    possible = (index[..., 0] < size) & (slots.weights > 0)
    return ((log_q[..., 0] - log_p).clamp(max=0).exp() * possible)[0].cpu()


@dataclass(frozen=True)
class Replay:
    """Responses that were sampled with no filter but the temperature, with their features."""

    prompts: list[Prompt]
    examples: list[Example]
    temperature: float

    @staticmethod
    def record(
        target: Target,
        prompts: Sequence[Prompt],
        feature_layers: Sequence[int],
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        seed: int = 0,
    ) -> "Replay":
        """Decode plainly. A response that ends at its first token has no round, and is dropped."""
        texts = [prompt.text for prompt in prompts]
        run = Engine(target, max_batch=64).generate(texts, max_new_tokens, temperature, seed=seed)
        kept = [Response(p, c.token_ids) for p, c in zip(prompts, run, strict=True) if c.rounds]
        examples = [make_example(target, r, feature_layers, temperature) for r in kept]
        return Replay([response.prompt for response in kept], examples, temperature)

    def score(self, model: DraftModel | EagleModel) -> list[tuple[str, int, float]]:
        """Each response's domain, tokens gained and expected rounds.

        The last round counts only the tokens that fit, so this is a little below ``dspark eval``.
        """
        chances = (pass_chances(model, example, self.temperature) for example in self.examples)
        return [
            (prompt.domain, len(passes), expected_rounds(passes.numpy()))
            for prompt, passes in zip(self.prompts, chances, strict=True)
        ]
