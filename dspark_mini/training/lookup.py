"""Fitting a lookup head. The drafter under it stays frozen, so its q is computed only once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspark_mini.drafters.lookup import TEMPERATURE, LookupDrafter, LookupHead
from dspark_mini.drafters.trained import TrainedDrafter, seeded_weights
from dspark_mini.engine.replay import ROWS, Replay
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.progress import progress_bar
from dspark_mini.training.responses import Response

STRIDE = 3  #: Blocks start at every third token. Their neighbours would say much the same.
STEPS, BATCH = 600, 256
MIN_BLOCKS = 64


@dataclass(frozen=True)
class Blocks:
    """What a frozen drafter made of ``A`` blocks of real text. Tensors start with ``[A, K]``.

    Attributes:
        evidence: The inputs of the head.
        copied: Whether the true token y was the candidate.
        q: The drafter's q(y), before any mixing.
        p: The target's p(y), and infinity past the end of a text.
    """

    evidence: tuple[Tensor, ...]
    copied: Tensor
    q: Tensor
    p: Tensor


@torch.no_grad()
def gather_blocks(drafter: LookupDrafter, replays: Iterable[Replay]) -> Blocks:
    """Walk the drafter through real text, giving each slot the true tokens before it."""
    blocks = []
    for moment in (m for replay in replays for m in replay.moments(drafter, STRIDE)):
        look, slots = drafter.looker(moment.cache, moment.sequences), []
        previous = drafter.base.anchors(moment.sequences)
        for true in moment.following.unbind(1):
            q, candidate, evidence = look(previous)
            chance, previous = q.gather(1, drafter.columns(true)[:, None])[:, 0], true
            slots.append((*evidence, candidate == true, chance))
        blocks.append([*(torch.stack(x, 1) for x in zip(*slots, strict=True)), moment.chances])
    if sum(len(block[0]) for block in blocks) < MIN_BLOCKS:
        raise DSparkError(
            f"That is too little text: it needs {MIN_BLOCKS * STRIDE} tokens or more."
        )
    *evidence, copied, q, p = (torch.cat(x) for x in zip(*blocks, strict=True))
    return Blocks(tuple(evidence), copied, q, p)


def lookup_losses(head: nn.Module, blocks: Blocks, chosen: Tensor) -> dict[str, Tensor]:
    """Cross-entropy of q', tokens lost in a round, and the error of the confidence."""
    weight, confidence = head(*(inputs[chosen] for inputs in blocks.evidence))
    mixed = (1 - weight) * blocks.q[chosen] + weight * blocks.copied[chosen]
    passes, real = (mixed / blocks.p[chosen]).clamp(max=1), blocks.p[chosen].isfinite()
    reached = F.pad(passes.detach().cumprod(1), (1, -1), value=1) * real
    error = F.binary_cross_entropy_with_logits(confidence, passes.detach(), reduction="none")
    return {
        "ce": -(reached * (mixed + 1e-6).log()).sum(1).mean(),
        "lost": (real * (1 - passes.cumprod(1))).sum(1).mean(),
        "confidence": (reached * error).sum(1).mean(),
    }


def fit_head(head: nn.Module, blocks: Blocks, steps: int = STEPS, seed: int = 0) -> list[float]:
    """Train ``head`` in place, and return the tokens lost per round at each step.

    It starts on cross-entropy, whose gradient never vanishes, and ends on what is wanted.
    """
    require_integer("steps", steps, 3)
    optimizer = torch.optim.AdamW(head.requires_grad_().parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps, pct_start=0.1)
    generator, history = torch.Generator().manual_seed(seed), []
    for step in range(steps):
        chosen = torch.randint(len(blocks.q), (BATCH,), generator=generator).to(blocks.q.device)
        losses = lookup_losses(head, blocks, chosen)
        (losses["ce" if step < steps / 3 else "lost"] + losses["confidence"] / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        history.append(losses["lost"].item())
    head.requires_grad_(False)
    return history


def fit_lookup(
    base: TrainedDrafter,
    responses: Sequence[Response],
    steps: int = STEPS,
    seed: int = 0,
    progress: bool = False,
) -> LookupDrafter:
    """``base`` with a new lookup head, fitted on responses that ``base`` was not trained on."""
    with seeded_weights(seed):
        drafter = LookupDrafter(base, LookupHead(base.target.config.hidden_size))

    def replays() -> Iterator[Replay]:  # a few at a time, since their features are large
        with progress_bar("reading", len(responses), "response", progress) as bar:
            for start in range(0, len(responses), ROWS):
                pairs = [(r.prompt, r.token_ids) for r in responses[start : start + ROWS]]
                yield Replay(base.target, pairs, base.feature_layers, TEMPERATURE)
                bar.update(len(pairs))

    fit_head(drafter.head, gather_blocks(drafter, replays()), steps, seed)
    return drafter
