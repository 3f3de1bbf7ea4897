"""The trials of chapters 4 to 6: KV injection, packing, the losses and the Markov head."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dspark_mini.coursework import forms
from dspark_mini.coursework.compare import Mismatch, agree, call, fault, implausible, tenths
from dspark_mini.coursework.task import assignment
from dspark_mini.drafters.backbone import Backbone
from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.heads import MarkovHead, RNNHead, sample_in_order, teacher_forced_bias
from dspark_mini.model.config import ModelConfig
from dspark_mini.sampling import Sampler
from dspark_mini.training.anchors import packing_mask
from dspark_mini.training.losses import draft_losses

COPIES = 1500  #: How many blocks are drawn for each request.


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    """Normal numbers with one decimal."""
    return torch.tensor(rng.normal(size=shape).round(1), dtype=torch.float32)


def randomised[M: nn.Module](module: M, rng: np.random.Generator) -> M:
    """The module, frozen, with weights that are neither the zeros nor the ones that hide errors."""
    for weight in module.requires_grad_(False).parameters():
        weight.copy_(normal(rng, *weight.shape) + 0.05)
    return module


@assignment(Backbone, {"inject": forms.each(forms.pair(forms.floats, forms.floats))}, cases=8)
def try_backbone(answer: Any, rng: np.random.Generator, size: int) -> None:
    """With and without a batch axis, at positions that do not start from 0."""
    config = DraftConfig(ModelConfig("qwen3", 8, 4, 4, min(size, 2), 2, 1, 4, 64), (0, 1))
    reference, theirs = randomised(Backbone(config), rng), answer(config).requires_grad_(False)
    theirs.load_state_dict(reference.state_dict())
    features = normal(rng, *[[1], [3], [1, 2], [2, 3]][size - 1], 8)
    positions = torch.arange(features.shape[-2]) + int(rng.integers(1, 9))
    context = {"the result's axes": "layer, keys or values, the positions' own, head, head_dim"}
    agree(theirs.inject, reference.inject, features, positions, context=context)


@assignment(packing_mask, forms.booleans)
def try_packing_mask(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Anchors are in no order, and the dummies of a short sequence may repeat one."""
    length = 2 + size
    anchors = torch.tensor(rng.integers(0, length, ((size + 1) // 2, 2 + size // 4)))
    block_size = 2 if size == 1 else int(rng.integers(1, 4))
    agree(answer, packing_mask, anchors, length, block_size, sane=lambda m: m.any(-1).all())


def _scalars(losses: Any, like: Tensor) -> dict[str, Tensor]:
    return {name: forms.float32(loss, like).squeeze() for name, loss in losses.items()}


@assignment(draft_losses, _scalars, cases=12)
def try_draft_losses(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Values, then gradients. Part of p, and some labels, lie outside the draft vocabulary."""
    shape, width = [(1,), (3,), (2, 3), (2, 2, 3)][size - 1], 3
    logits = normal(rng, *shape, width) + torch.tensor([0, 0.01, 0.03])  # so that q never equals p
    target_probs = torch.tensor(tenths(rng, *shape, width + 1)[..., :width]).float()
    labels = torch.tensor(rng.integers(0, width + 1, shape))
    weights = torch.tensor(rng.integers(size == 1, 5, shape) / 4).float()
    confidence = normal(rng, *shape) if rng.random() < 0.7 else None
    arguments = logits, target_probs, labels, confidence, weights

    def known_terms(*arguments: Any) -> dict[str, Tensor]:  # a reader may add terms of their own
        terms = answer(*arguments)
        return {
            name: terms[name] for name in ("ce", "soft_ce", "l1", "confidence") if name in terms
        }

    def gradients(losses: Any, logits: Tensor, confidence_logits: Tensor | None) -> Any:
        inputs = {"logits": logits, "confidence_logits": confidence_logits}
        leaves = {name: x.requires_grad_() for name, x in inputs.items() if x is not None}
        found: dict[str, Tensor] = {}
        for term, loss in losses(logits, target_probs, labels, confidence_logits, weights).items():
            if not loss.requires_grad:
                raise Mismatch(
                    f"Nothing can be trained on {term!r}: it has no gradient.", {}, False
                )
            slopes = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
            found |= {f"the gradient of {term} in {name}": slopes[name] for name in leaves}
        return found

    context = {"target_probs": target_probs, "labels": labels, "weights": weights}
    slopes = partial(gradients, known_terms), partial(gradients, draft_losses)
    agree(known_terms, draft_losses, *arguments)
    agree(*slopes, logits, confidence, context=context)


@assignment(MarkovHead, {"embed": forms.unchanged, "step": forms.unchanged}, cases=8)
def try_markov_head(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Its weights' names, its start, its values and that it can learn."""
    sizes = {"inputs": size + 3, "outputs": size + 2, "rank": size + 1, "width": 1}
    reference, theirs = MarkovHead(**sizes), call(partial(answer, **sizes), shown=sizes)
    wanted, got = ({n: list(w.shape) for n, w in h.named_parameters()} for h in (reference, theirs))
    if got != wanted:
        why = "Its weights need these names and shapes, so that a trained head can be loaded."
        raise Mismatch(why, sizes | {"expected": wanted, "got": got}, usable=False)

    def bias(head: Any, previous: Tensor) -> Tensor:
        result = head.step(head.embed(previous), torch.ones(*previous.shape, 1), None)
        if not isinstance(result, tuple) or len(result) != 2 or result[1] is not None:
            raise Mismatch("`step` should return the bias and None.", {"got": result}, False)
        if not getattr(result[0], "requires_grad", False) and head is theirs:
            raise Mismatch("The head cannot be trained: its bias has no gradient.", {}, False)
        return result[0]

    previous = torch.tensor(rng.integers(0, size + 3, [(2,), (), (2, 2), (2, 1, 3)][size - 1]))
    both = partial(bias, theirs), partial(bias, reference)
    agree(*both, previous, context={"head": "a new one, which should change nothing"})
    start = theirs.markov_w1.weight.detach().clone()
    theirs.load_state_dict(randomised(reference, rng).state_dict())
    agree(theirs.embed, reference.embed, previous, context={"head": reference})
    agree(*both, previous, context={"head": reference})
    bias(theirs, previous).sum().backward()
    if not start.any() or any(weight.grad is None for weight in theirs.parameters()):
        raise Mismatch("W1 or W2 would never learn: W1 starts at zero, or one has no gradient.", {})


@assignment(sample_in_order, forms.pair(forms.integers, forms.float32), cases=8)
def try_sample_in_order(answer: Any, rng: np.random.Generator, size: int) -> None:
    """Each q must follow from the answer's own choices, and the choices must follow q."""
    requests, slots, width = (size + 1) // 2, 2 + size // 4, 3
    head = randomised((MarkovHead if size < 3 else RNNHead)(width + 1, width, 2, 1), rng)
    base_logits, hidden = normal(rng, requests, slots, width) / 2, normal(rng, requests, slots, 1)
    anchor = torch.tensor(rng.permutation(width + 1)[:requests])
    sampler = Sampler(0.8, seed=int(rng.integers(2**31)))
    shown = {"head": head, "base_logits": base_logits, "hidden": hidden, "anchor": anchor}
    shown |= {"temperature": sampler.temperature}

    def true_probs(rows: Tensor, choices: Tensor) -> Tensor:
        codes = head.embed(torch.cat([anchor[rows, None], choices[:, :-1]], 1))
        return sampler.probs(base_logits[rows] + teacher_forced_bias(head, codes, hidden[rows]))

    rows = torch.arange(requests).repeat(COPIES)
    tiled = base_logits[rows], hidden[rows], anchor[rows]
    choices, probs = call(answer, head, *tiled, sampler, shown=shown)
    shapes = {"expected": [[len(rows), slots], [len(rows), slots, width]]}
    shapes["got"] = [list(choices.shape), list(probs.shape)]
    if shapes["got"] != shapes["expected"] or not 0 <= choices.min() <= choices.max() < width:
        raise Mismatch(f"It needs these shapes, and choices below {width}.", shapes, usable=False)
    expected = true_probs(rows, choices)
    if fault(probs, expected):
        worst = int((probs - expected).abs().sum((1, 2)).argmax())
        both = {"its choices": choices[worst], "expected": expected[worst], "got": probs[worst]}
        usable = bool((probs >= 0).all()) and not fault(probs.sum(-1), expected.sum(-1))
        raise Mismatch(f"The q of request {rows[worst]} is wrong.", shown | both, usable)

    blocks = torch.tensor(list(product(range(width), repeat=slots)))
    for request in range(requests):
        q = true_probs(torch.full((len(blocks),), request), blocks)
        chances = q.gather(-1, blocks[..., None]).prod(1)[:, 0].double().numpy()
        counts = (choices[rows == request, None] == blocks).all(-1).sum(0).numpy()
        if implausible(counts, chances):
            why = f"q is right, but {COPIES} blocks of request {request} were not drawn from it."
            shares = {"expected": chances.round(2), "got": (counts / COPIES).round(2)}
            raise Mismatch(why, shown | {"blocks": blocks} | shares)
