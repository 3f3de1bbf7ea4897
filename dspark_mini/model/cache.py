"""A preallocated key/value cache, used by flat batches of (request, position) tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ModelConfig


class Span(NamedTuple):
    """``count`` consecutive tokens of one request, from position ``start``, in one cache row."""

    row: int
    start: int
    count: int  # type: ignore[assignment]


class Layout:
    """Where the ``N`` tokens of a flat batch belong: span after span, in order of cache row.

    Matrix products run on the flat batch, so no work goes to padding. Attention alone needs a
    rectangle, and lays the queries out on a grid with one line per cache row.

    Attributes:
        spans: The requests in the batch.
        rows: ``[N]`` each token's cache row.
        positions: ``[N]`` each token's position in its own request.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self.lines = slice(spans[0].row, spans[-1].row + 1)
        self.grid = (self.lines.stop - self.lines.start, max(span.count for span in spans))
        self.end = max(span.start + span.count for span in spans)
        tokens = [
            (row, start + i, start + count - 1, (row - self.lines.start) * self.grid[1] + i)
            for row, start, count in spans
            for i in range(count)
        ]
        self.rows, self.positions, self.span_ends, self.cells = torch.tensor(tokens).T.to(device)
        self.is_full = len(tokens) == math.prod(self.grid)

    def to_grid(self, flat: Tensor) -> Tensor:
        """``[N, ...]`` to ``[lines, longest span, ...]``, with zeros in the gaps."""
        if not self.is_full:
            padded = flat.new_zeros(math.prod(self.grid), *flat.shape[1:])
            flat = padded.index_copy_(0, self.cells, flat)
        return flat.view(*self.grid, *flat.shape[1:])

    def to_flat(self, grid: Tensor) -> Tensor:
        """``[lines, longest span, ...]`` to ``[N, everything else]``."""
        flat = grid.reshape(math.prod(self.grid), -1)
        return flat if self.is_full else flat.index_select(0, self.cells)


class KVCache:
    """Keys and values for ``rows`` requests of up to ``capacity`` tokens each.

    Entries are addressed by position and masked by position. Rolling back therefore moves no
    data: stale entries stay hidden until they are overwritten.
    """

    def __init__(
        self,
        config: ModelConfig,
        rows: int,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shape = (rows, config.num_key_value_heads, capacity, config.head_dim)
        layers = range(config.num_hidden_layers)
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for _ in layers]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for _ in layers]
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.capacity, self.dtype, self.device = capacity, dtype, device
        self.lengths = [0] * rows

    def append(self, counts: dict[int, int]) -> Layout:
        """Reserve ``counts[row]`` more positions in each given row. Rows must rise."""
        spans = [Span(row, self.lengths[row], count) for row, count in counts.items()]
        if list(counts) != sorted(counts) or min(counts.values(), default=0) < 1:
            raise DSparkError("A batch needs rising cache rows, with at least one token for each.")
        layout = Layout(spans, self.device)
        if layout.end > self.capacity:
            raise DSparkError(f"The cache holds {self.capacity} tokens a row, not {layout.end}.")
        for row, start, count in spans:
            self.lengths[row] = start + count
        return layout

    def rollback(self, length: int, row: int = 0) -> None:
        """Forget all but the first ``length`` tokens of a row."""
        if not 0 <= length <= self.lengths[row]:
            raise DSparkError(f"Cannot roll a row of {self.lengths[row]} tokens back to {length}.")
        self.lengths[row] = length

    def mask(self, layout: Layout, causal: bool = True) -> Tensor:
        """The additive mask for :meth:`attend`. Unless ``causal``, a token sees its whole span."""
        last_visible = layout.to_grid(layout.positions if causal else layout.span_ends)
        last_visible = last_visible.repeat_interleave(self.group, 1)
        hidden = torch.arange(layout.end, device=self.device) > last_visible[:, None, :, None]
        return torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, -math.inf)

    def write(self, layer: int, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Store ``keys`` and ``values``, each ``[N, kv_heads, head_dim]``."""
        self.keys[layer][layout.rows, :, layout.positions] = keys
        self.values[layer][layout.rows, :, layout.positions] = values

    def attend(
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
