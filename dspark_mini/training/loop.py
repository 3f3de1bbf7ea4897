"""The training loop of a drafter."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.training.anchors import Slots, label_slots, sample_anchors
from dspark_mini.training.features import Example, Examples, collate
from dspark_mini.training.forward import draft_logits, packed_hidden, target_probs
from dspark_mini.training.losses import draft_losses
from dspark_mini.training.optimizer import Optimizer, batch_indices, seeded
from dspark_mini.training.recipe import TERMS, Recipe
from dspark_mini.training.start import feature_scale
from dspark_mini.training.unroll import unrolled_hidden

#: A step is split so that about this many logits exist at once.
MICRO_BATCH_LOGITS = {"cpu": 2**23, "cuda": 2**26}

Losses = Callable[[Any, Example, Slots, float], dict[str, Tensor]]


def draw_slots(batch: Example, anchors: int, block_size: int, generator: torch.Generator) -> Slots:
    """Place ``anchors`` blocks at random in each sequence of a batch."""
    positions, valid = sample_anchors(batch.loss_mask, anchors, generator)
    return label_slots(batch.tokens, batch.loss_mask, positions, valid, block_size)


def batch_losses(
    model: DraftModel, batch: Example, slots: Slots, temperature: float
) -> dict[str, Tensor]:
    """Predict all the blocks of a batch in one pass, and score the predictions."""
    hidden = packed_hidden(model, batch.features, slots)
    logits, confidence_logits = draft_logits(model, hidden, slots)
    return draft_losses(
        logits / temperature,
        target_probs(model, batch, slots, temperature),
        model.index[slots.labels],
        confidence_logits,
        slots.weights,
    )


def eagle_losses(
    model: EagleModel, batch: Example, slots: Slots, temperature: float
) -> dict[str, Tensor]:
    """The same scores for Eagle3, which predicts each block one slot at a time."""
    hidden = unrolled_hidden(model, batch, slots)
    logits = F.linear(hidden, model.output_matrix().type_as(hidden))
    probs, labels = target_probs(model, batch, slots, temperature), model.index[slots.labels]
    return draft_losses(logits / temperature, probs, labels, None, slots.weights)


def train(
    model: DrafterWeights,
    examples: Examples,
    recipe: Recipe,
    steps: int,
    seed: int = 0,
    losses: Losses | None = None,
    checkpoint: Path | None = None,
    progress: bool = False,
) -> list[dict[str, float]]:
    """Train those of the model's weights that require gradients, in place.

    Args:
        model: The drafter.
        examples: Made with the model's feature layers and the recipe's temperature.
        recipe: The optimiser, the batch and the losses.
        steps: The number of updates.
        seed: Fixes the order of examples and the anchors.
        losses: Scores one batch. Left out, it is the usual one for the kind of model. The recipe
            weighs the terms that it knows, and any other term is added as it is.
        checkpoint: A file to save to as training goes, and to resume from if it exists.
        progress: Whether to show a bar.

    Returns:
        For each step, the total ``"loss"`` and each of its terms, and its ``"seconds"``.
    """
    require_integer("steps", steps, 1)
    model.config.require_trainable()
    if not len(examples):
        raise DSparkError("There are no examples to train on.")
    usual: Any = eagle_losses if model.config.autoregressive else batch_losses
    device, reader = model.target.device, model.feature_matrix()
    scale = (torch.tensor(1) if reader is None else feature_scale(examples)).to(device)
    optimizer = Optimizer(model, recipe, steps, model.target.dtype, model.inner_matrices())
    logits_each = recipe.anchors * model.config.block_size * len(model.vocabulary)
    micro_size = max(1, MICRO_BATCH_LOGITS[device.type] // logits_each)

    with nullcontext() if reader is None else _rescaled(reader, scale):
        for step in optimizer.run(checkpoint, progress):
            chosen = [
                examples[i] for i in batch_indices(len(examples), recipe.batch_size, step, seed)
            ]
            chosen.sort(key=lambda example: len(example.tokens))  # less padding
            generator, coefficients = seeded(seed, step), recipe.loss_weights_at(step, steps)
            anchors, block_size = recipe.blocks_at(step, steps, model.config.block_size)
            report: dict[str, float] = defaultdict(float)
            for start in range(0, len(chosen), micro_size):
                batch = collate(chosen[start : start + micro_size], device)
                batch = replace(batch, features=batch.features * scale.type_as(batch.features))
                slots = draw_slots(batch, anchors, block_size, generator)
                with optimizer.autocast():
                    terms = (losses or usual)(model, batch, slots, recipe.temperature)
                terms["loss"], share = _total(terms, coefficients), len(batch.tokens) / len(chosen)
                optimizer.backward(terms["loss"] * share)
                for name, value in terms.items():
                    report[name] += value.item() * share
            optimizer.step(dict(report))
    return optimizer.history


def _total(terms: dict[str, Tensor], coefficients: dict[str, float]) -> Tensor:
    """The loss to train on. A term with no gradient, such as an accuracy, is only reported."""
    weights = {name: coefficients.get(name, float(name not in TERMS)) for name in terms}
    used = [w * terms[name] for name, w in weights.items() if w and terms[name].requires_grad]
    if not used:
        raise DSparkError(
            f"Nothing to train on: of the terms {list(terms)}, none has both a gradient and a "
            f"weight. At this step the recipe's weights are {coefficients}."
        )
    return torch.stack(used).sum()


@contextmanager
def _rescaled(weight: Tensor, scale: Tensor) -> Iterator[None]:
    """Let ``weight`` take inputs multiplied by ``scale`` for a while, to the same effect."""
    weight.data /= scale
    try:
        yield
    finally:
        weight.data *= scale
