"""A preallocated key/value cache, used by flat batches of (request, position) tokens."""

from collections.abc import Container, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.graphs import Graphs, Pass
from dspark_mini.model.layer import Attend, additive_mask
from dspark_mini.model.layout import Layout, Span


class KVCache:
    """Keys and values for ``rows`` requests of up to ``capacity`` tokens each.

    Entries are addressed by position and masked by position. Rolling back therefore moves no
    data: stale entries stay hidden until they are overwritten. With a ``window``, a token sees
    only that many of the latest entries.
    """

    def __init__(
        self,
        config: ModelConfig,
        rows: int,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        window: int | None = None,
    ) -> None:
        shape = (rows, config.num_key_value_heads, capacity, config.head_dim)
        layers = range(config.num_hidden_layers)
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for _ in layers]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for _ in layers]
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.capacity, self.dtype, self.device = capacity, dtype, device
        self.lengths, self.window = [0] * rows, window
        self.graphs: Graphs | None = None

    def use_graphs(self) -> None:
        """From now on, let :meth:`run` pad passes to a few sizes and replay them as CUDA graphs."""
        self.graphs = Graphs(len(self.lengths), self.capacity)

    def run(
        self, name: Hashable, work: Pass, layout: Layout, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Run ``work(layout, *inputs)``, a pass that uses this cache."""
        if self.graphs is None:
            return work(layout, *inputs)
        return self.graphs.run(name, work, layout, *inputs)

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

    def mask(self, layout: Layout, causal: bool = True, windowed: bool = True) -> Tensor:
        """The additive mask for :meth:`attend`. Unless ``causal``, a token sees its whole span."""
        last_visible = layout.to_grid(layout.positions if causal else layout.span_ends)
        last_visible = last_visible.repeat_interleave(self.group, 1)[:, None, :, None]
        age = last_visible - torch.arange(layout.end, device=self.device)
        hidden = (age < 0) | (age >= self.window) if windowed and self.window else age < 0
        return additive_mask(hidden, self.dtype)

    def attends(self, layout: Layout, causal: bool = True) -> list[Attend]:
        """Each layer's attention function for one pass."""
        mask = self.mask(layout, causal)
        return [partial(self.attend, layer, layout, mask) for layer in range(len(self.keys))]

    def block_attends(
        self, layout: Layout, causal: Container[int], unwindowed: Container[int]
    ) -> list[Attend]:
        """The same for draft blocks, given which layers are causal and which have no window.

        All slots of a block see the same context: the window is counted from its last slot.
        """
        kinds = [(i in causal, i not in unwindowed) for i in range(len(self.keys))]
        masks = {}
        for is_causal, windowed in set(kinds):
            masks[is_causal, windowed] = self.mask(layout, False, windowed)
            if is_causal:
                masks[is_causal, windowed] += self.mask(layout, True, False)
        return [partial(self.attend, i, layout, masks[kind]) for i, kind in enumerate(kinds)]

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
