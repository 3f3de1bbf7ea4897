"""What a drafter is trained to minimise."""

import torch.nn.functional as F
from torch import Tensor

WARM = 1.5  #: The temperature of the warm cross-entropy.


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The average over all slots, blocks and sequences."""
    return (values * weights).sum() / (weights.sum() + 1e-6)


def draft_losses(
    logits: Tensor,
    target_probs: Tensor,
    labels: Tensor,
    confidence_logits: Tensor | None,
    weights: Tensor,
) -> dict[str, Tensor]:
    """The paper's three losses, and the soft cross-entropy of the small-budget recipe.

    Args:
        logits: ``[..., S]`` the drafter's final logits, already divided by the temperature.
        target_probs: ``[..., S]`` p on the draft vocabulary, not renormalised.
        labels: ``[...]`` the true token's index in the draft vocabulary, or ``S`` if outside it.
        confidence_logits: ``[...]`` z, if there is a confidence head.
        weights: ``[...]`` each slot's weight.

    Returns:
        Scalars under ``"ce"``, ``"soft_ce"``, ``"l1"`` and, with its head, ``"confidence"``.
    """
    logits, size = logits.float(), logits.shape[-1]
    probs, log_probs = logits.softmax(-1), logits.log_softmax(-1)
    label_log_prob = log_probs.gather(-1, labels.clamp(max=size - 1)[..., None])[..., 0]
    # Outside the draft vocabulary q is 0, so all of p's mass there adds to the distance.
    l1 = (probs - target_probs).abs().sum(-1) + 1 - target_probs.sum(-1)
    per_slot = {
        "ce": -label_log_prob * (labels < size),
        "soft_ce": -(target_probs * log_probs).sum(-1),
        "l1": l1,
    }
    if confidence_logits is not None:
        acceptance = (1 - l1.detach() / 2).clamp(0, 1)
        per_slot["confidence"] = F.binary_cross_entropy_with_logits(
            confidence_logits.float(), acceptance, reduction="none"
        )
    return {name: weighted_mean(values, weights) for name, values in per_slot.items()}


def warmed(target_probs: Tensor, temperature: float) -> Tensor:
    """p ``[..., S]`` at temperature 1.5, renormalised, from p at ``temperature``."""
    return (target_probs.clamp(min=1e-37).log() * (temperature / WARM)).softmax(-1)
