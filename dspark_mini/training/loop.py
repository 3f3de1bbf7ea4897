"""The training loop of a drafter."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.errors import DSparkError, require_integer
from dspark_mini.model import kernels
from dspark_mini.training.anchors import Slots, label_slots, sample_anchors
from dspark_mini.training.features import SHAPE_STEP, Example, Examples, collate
from dspark_mini.training.forward import base_logits, draft_logits, packed_hidden, target_probs
from dspark_mini.training.losses import WARM, draft_losses, warmed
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
    p, labels = target_probs(model, batch, slots, temperature), model.index[slots.labels]
    terms = draft_losses(logits / temperature, p, labels, confidence_logits, slots.weights)
    warm = draft_losses(logits / WARM, warmed(p, temperature), labels, None, slots.weights)
    return terms | {"warm_ce": warm["soft_ce"]}


def eagle_losses(
    model: EagleModel, batch: Example, slots: Slots, temperature: float
) -> dict[str, Tensor]:
    """The same scores for Eagle3, which predicts each block one slot at a time."""
    logits = base_logits(model, unrolled_hidden(model, batch, slots))
    p, labels = target_probs(model, batch, slots, temperature), model.index[slots.labels]
    terms = draft_losses(logits / temperature, p, labels, None, slots.weights)
    warm = draft_losses(logits / WARM, warmed(p, temperature), labels, None, slots.weights)
    return terms | {"warm_ce": warm["soft_ce"]}


def quick_losses(
    model: Any, batch: Example, slots: Slots, temperature: float, coefficients: dict[str, float]
) -> dict[str, Tensor]:
    """What those two give, and the total ``"loss"``, in less time on a CPU."""
    from dspark_mini.training.fused import fused_losses  # it needs Numba

    if model.config.autoregressive:
        logits, confidence = base_logits(model, unrolled_hidden(model, batch, slots)), None
    else:
        logits, confidence = draft_logits(model, packed_hidden(model, batch.features, slots), slots)
    return fused_losses(model, batch, slots, logits, confidence, temperature, coefficients)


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
    trainer = Trainer(model, examples, recipe, steps, seed, losses)
    if checkpoint is not None:
        trainer.optimizer.keep_in(checkpoint)
    for _ in trainer.run(progress):
        pass
    return trainer.optimizer.history


class Trainer:
    """What :func:`train` does, one step at a time. ``optimizer.steps`` may change on the way."""

    def __init__(
        self,
        model: DrafterWeights,
        examples: Examples,
        recipe: Recipe,
        steps: int,
        seed: int = 0,
        losses: Losses | None = None,
    ) -> None:
        require_integer("steps", steps, 1)
        model.config.require_trainable()
        if not len(examples):
            raise DSparkError("There are no examples to train on.")
        self.model, self.examples, self.recipe = model, examples, recipe
        self.seed, self.losses, self.device = seed, losses, model.target.device
        self.optimizer = Optimizer(model, recipe, steps, model.target.dtype, model.inner_matrices())

    def run(self, progress: bool = False) -> Generator[None]:
        """Yield after each step. The model is usable again once this is exhausted or closed."""
        reader = self.model.feature_matrix()
        scale = torch.tensor(1) if reader is None else feature_scale(self.examples)
        scale = scale.to(self.device)
        with nullcontext() if reader is None else _rescaled(reader, scale):
            for step in self.optimizer.run(progress):
                self._step(step, scale)
                yield

    def _step(self, step: int, scale: Tensor) -> None:
        model, recipe, optimizer, examples = self.model, self.recipe, self.optimizer, self.examples
        indices = batch_indices(len(examples), recipe.batch_size, step, self.seed)
        chosen = sorted((examples[i] for i in indices), key=lambda e: len(e.tokens))  # less padding
        generator, report = seeded(self.seed, step), defaultdict[str, float](float)
        coefficients = recipe.loss_weights_at(step, optimizer.steps)
        anchors, block_size = recipe.blocks_at(step, optimizer.steps, model.config.block_size)
        logits_each = anchors * block_size * len(model.vocabulary)
        micro_size = max(1, MICRO_BATCH_LOGITS[self.device.type] // logits_each)
        for start in range(0, len(chosen), micro_size):
            batch = collate(chosen[start : start + micro_size], self.device, SHAPE_STEP)
            batch = replace(batch, features=batch.features * scale.type_as(batch.features))
            slots = draw_slots(batch, anchors, block_size, generator)
            with optimizer.autocast():
                terms = self._terms(batch, slots, coefficients)
            share = len(batch.tokens) / len(chosen)
            optimizer.backward(terms["loss"] * share)
            for name, value in terms.items():
                report[name] += value.item() * share
        optimizer.step(dict(report))

    def _terms(
        self, batch: Example, slots: Slots, coefficients: dict[str, float]
    ) -> dict[str, Tensor]:
        model, temperature = self.model, self.recipe.temperature
        if self.losses is None and kernels.usable(self.device, model.target.dtype):
            with kernels.rounded_products(self.device, model.target.dtype):
                return quick_losses(model, batch, slots, temperature, coefficients)
        usual: Any = eagle_losses if model.config.autoregressive else batch_losses
        terms = (self.losses or usual)(model, batch, slots, temperature)
        return terms | {"loss": _total(terms, coefficients)}


def _total(terms: dict[str, Tensor], coefficients: dict[str, float]) -> Tensor:
    """The loss to train on. A term with no gradient, such as an accuracy, is only reported."""
    if "warm_ce" in coefficients and "warm_ce" not in terms:  # as with draft_losses alone
        coefficients = coefficients | {"soft_ce": 1.0}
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
