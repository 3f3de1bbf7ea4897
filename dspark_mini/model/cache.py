"""A preallocated key/value cache, used by flat batches of (request, position) tokens."""

from collections.abc import Container, Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model import kernels
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.graphs import Graphs, Pass
from dspark_mini.model.layer import Attend
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.padded import PaddedStore

if TYPE_CHECKING:
    from dspark_mini.model.kernels.tiled import TiledStore


class KVCache:
    """Keys and values for ``rows`` requests of up to ``capacity`` tokens each.

    Entries are addressed by position and masked by position. Rolling back therefore moves no
    data: stale entries stay hidden until they are overwritten. With a ``window``, a token sees
    only that many of the latest entries. The ``store`` holds them and computes attention: with our
    kernel on a CPU, and on a padded rectangle elsewhere.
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
        self.config, self.capacity, self.dtype, self.device = config, capacity, dtype, device
        self.lengths, self.window = [0] * rows, window
        self.graphs: Graphs | None = None
        self._allocate(tiled=kernels.usable(device, dtype))

    @property
    def keys(self) -> list[Tensor]:
        """Each layer's keys, laid out as the store likes."""
        return self.store.keys

    @property
    def values(self) -> list[Tensor]:
        """Each layer's values, likewise."""
        return self.store.values

    def occupy(self, most_bytes: int = 2**30) -> None:
        """Before a timing: have an empty cache take its memory now, as one in use already has."""
        tensors = self.keys + self.values
        if sum(tensor.nbytes for tensor in tensors) <= most_bytes:
            for tensor in tensors:
                tensor.zero_()

    def use_graphs(self) -> None:
        """Before any pass: let :meth:`run` pad to a few sizes, and replay CUDA graphs."""
        if not isinstance(self.store, PaddedStore):  # a CPU rehearses what a GPU would run
            self._allocate(tiled=False)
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

    def attends(self, layout: Layout, causal: bool = True) -> list[Attend]:
        """Each layer's attention for one pass. Unless ``causal``, a token sees its whole span."""
        high = (layout.positions if causal else layout.span_ends) + 1
        return self.store.attends(layout, self._window_start(high), high)

    def block_attends(
        self, layout: Layout, causal: Container[int], unwindowed: Container[int]
    ) -> list[Attend]:
        """The same for draft blocks, given which layers are causal and which have no window.

        All slots of a block see the same context: the window is counted from its last slot.
        """
        kinds = [(i in causal, i not in unwindowed) for i in range(len(self.keys))]
        attends, ends = {}, layout.span_ends + 1
        for is_causal, windowed in set(kinds):
            low = self._window_start(ends) if windowed else torch.zeros_like(ends)
            high = layout.positions + 1 if is_causal else ends
            attends[is_causal, windowed] = self.store.attends(layout, low.minimum(high - 1), high)
        return [attends[kind][layer] for layer, kind in enumerate(kinds)]

    def write(self, layer: int, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Store ``keys`` and ``values``, each ``[N, kv_heads, head_dim]``."""
        self.store.write(layer, layout, keys, values)

    def _window_start(self, high: Tensor) -> Tensor:
        return (high - self.window).clamp(min=0) if self.window else torch.zeros_like(high)

    def _allocate(self, tiled: bool) -> None:
        config, layers = self.config, self.config.num_hidden_layers
        shape = (len(self.lengths), config.num_key_value_heads, self.capacity, config.head_dim)
        self.store: PaddedStore | TiledStore
        if tiled:
            from dspark_mini.model.kernels import tiled as on_kernels  # it needs Numba

            self.store = on_kernels.TiledStore(layers, shape, self.dtype)
        else:
            group = config.num_attention_heads // config.num_key_value_heads
            self.store = PaddedStore(layers, shape, group, self.dtype, self.device)
