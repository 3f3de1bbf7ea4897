"""The training pass: a drafter's predictions, and the target's, for every slot of packed blocks."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.drafters.heads import MarkovHead, teacher_forced_bias
from dspark_mini.drafters.model import DraftModel
from dspark_mini.drafters.trained import DrafterWeights
from dspark_mini.model.layer import attention
from dspark_mini.training.anchors import Slots, at, packing_mask
from dspark_mini.training.features import Example


def packed_hidden(model: DraftModel, features: Tensor, slots: Slots) -> Tensor:
    """The backbone's states ``[B, A, K, D]`` for all blocks, given ``features [B, T, f * D]``."""
    length, block_size = features.shape[1], slots.positions.shape[-1]
    visible = packing_mask(slots.positions[..., 0], length, block_size)

    def attend(
        context: tuple[Tensor, Tensor], queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        keys, values = torch.cat([context[0], keys], 1), torch.cat([context[1], values], 1)
        return attention(queries, keys, values, visible)

    injected = model.backbone.inject(features, torch.arange(length, device=features.device))
    attends = [partial(attend, context) for context in injected]
    block = model.block(slots.previous[..., 0], block_size)
    return model.backbone(block.flatten(1, 2), slots.positions.flatten(1), attends).view_as(block)


def base_logits(model: DrafterWeights, hidden: Tensor) -> Tensor:
    """Logits ``[..., S]`` from states ``[..., D]``, by the target's output matrix."""
    matrix, casts = model.output_matrix(), torch.is_autocast_enabled(hidden.device.type)
    return F.linear(hidden, matrix if casts else matrix.type_as(hidden))


def draft_logits(model: DraftModel, hidden: Tensor, slots: Slots) -> tuple[Tensor, Tensor | None]:
    """Final logits ``[B, A, K, S]`` and confidence logits ``[B, A, K]``, from the true tokens."""
    model.config.require_trainable()
    logits, head, codes = base_logits(model, hidden.flatten(0, -2)), model.markov_head, None
    if head is not None:
        codes = head.embed(model.head_inputs(slots.previous))
        if type(head) is MarkovHead:  # it has no state, so one product serves every slot
            factors = codes.flatten(0, -2), head.markov_w2.weight.T
            logits.addmm_(*(factor.type_as(logits) for factor in factors))
        else:
            logits = logits + teacher_forced_bias(head, codes, hidden).flatten(0, -2)
    logits = logits.unflatten(0, hidden.shape[:-1])
    if model.confidence_head is None:
        return logits, None
    return logits, model.confidence_head(hidden, codes)


@torch.no_grad()
def target_probs(model: DrafterWeights, batch: Example, slots: Slots, temperature: float) -> Tensor:
    """p ``[B, A, K, S]`` on the draft vocabulary. A row sums to the share of p that lies in it."""
    matrix = model.output_matrix()
    logits = F.linear(at(batch.hidden, slots.positions).type_as(matrix), matrix).float()
    logits /= temperature
    if not model.is_restricted:
        return logits.softmax(-1)
    logits -= at(batch.log_normaliser, slots.positions)[..., None]
    return logits.clamp_(max=0).exp_()  # unsupervised slots have no normaliser, and could overflow
