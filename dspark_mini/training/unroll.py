"""Eagle3's training-time test: rehearsing the drafting loop, on the layer's own outputs."""

import torch
from torch import Tensor

from dspark_mini.drafters.eagle import EagleModel
from dspark_mini.model.layer import attention
from dspark_mini.training.anchors import Slots, at
from dspark_mini.training.features import Example


def unrolled_hidden(model: EagleModel, batch: Example, slots: Slots) -> Tensor:
    """Normalised outputs ``[B, A, K, D]`` of a chain of K passes from each anchor."""
    real_states, rows = model.states(batch.features), slots.positions - 1
    context = torch.arange(real_states.shape[1], device=rows.device)
    keys, values = model.inject(real_states, batch.tokens.roll(-1, 1), context)
    visible = context < rows[..., :1]  # the real rows before the chain's first
    own_chain = torch.eye(rows.shape[1], dtype=torch.bool, device=rows.device)

    def attend(queries: Tensor, new_keys: Tensor, new_values: Tensor) -> Tensor:
        nonlocal keys, values, visible
        keys, values = torch.cat([keys, new_keys], 1), torch.cat([values, new_values], 1)
        visible = torch.cat([visible, own_chain.expand(len(rows), -1, -1)], -1)
        return attention(queries, keys, values, visible)

    states, outputs = at(real_states, rows[..., :1])[:, :, 0], []
    for k in range(rows.shape[-1]):  # the tokens are the true ones, but the states are its own
        states = model(states, slots.previous[..., k], rows[..., k], attend)
        outputs.append(states)
    return model.backbone.norm(torch.stack(outputs, 2))
