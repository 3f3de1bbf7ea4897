"""Attention on a rectangle: the form for a GPU, and the reference for the CPU's kernel."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.model.layer import Attend, additive_mask
from dspark_mini.model.layout import Layout


class PaddedStore:
    """Each layer's keys and values, of ``shape [rows, kv_heads, capacity, head_dim]``.

    A pass pads every request to the most new tokens and the longest context among them.
    """

    on_demand = False  #: Whether a row takes memory only as it fills.

    def __init__(
        self,
        layers: int,
        shape: tuple[int, int, int, int],
        group: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(layers)]
        self.group, self.dtype = group, dtype

    def attends(self, layout: Layout, low: Tensor, high: Tensor) -> list[Attend]:
        """Each layer's attention, when the tokens see the positions from ``low`` up to ``high``."""
        limits = layout.to_grid(torch.stack([low, high - 1], -1))  # a gap sees position 0
        first, last = limits.repeat_interleave(self.group, 1)[:, None, :, None].unbind(-1)
        positions = torch.arange(layout.end, device=low.device)
        mask = additive_mask((positions < first) | (positions > last), self.dtype)
        return [partial(self._attend, layer, layout, mask) for layer in range(len(self.keys))]

    def write(self, layer: int, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Store ``keys`` and ``values``, each ``[N, kv_heads, head_dim]``."""
        self.keys[layer][layout.rows, :, layout.positions] = keys
        self.values[layer][layout.rows, :, layout.positions] = values

    def _attend(
        self,
        layer: int,
        layout: Layout,
        mask: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Store the new keys and values, then let each query attend within its own row."""
        self.write(layer, layout, keys, values)
        (lines, width), (_, kv_heads, head_dim) = layout.grid, keys.shape
        # Query heads that share a key head pose as extra queries, so each key is read only once.
        queries = layout.to_grid(queries).view(lines, width, kv_heads, -1).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(
            queries.reshape(lines, kv_heads, -1, head_dim),
            self.keys[layer][layout.lines, :, : layout.end],
            self.values[layer][layout.lines, :, : layout.end],
            attn_mask=mask,
        )
        return layout.to_flat(mixed.reshape(lines, kv_heads, width, -1).transpose(1, 2))
