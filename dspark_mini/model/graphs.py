"""CUDA graphs: recording a pass once, and replaying it without Python.

A small model on a GPU spends its time launching kernels, not running them. A graph launches them
all at once, but only for the shapes and the memory that it was recorded with. So each pass is
padded to one of a few sizes, and its inputs are copied into the recorded tensors.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dspark_mini.model.layout import Layout

#: Takes a layout and flat inputs ``[N, ...]``, and gives flat outputs. It may write to a cache.
Pass = Callable[..., tuple[Tensor, ...]]
WIDEST = 16  #: A pass with more tokens for one request is a prefill, and is not recorded.


def power_of_two(size: int) -> int:
    """The least power of two that is at least ``size``."""
    return 1 << (size - 1).bit_length()


class Graphs:
    """The recorded passes of one cache, which has ``rows`` rows of ``capacity`` tokens.

    On a CPU there is nothing to record. The padded pass then simply runs again on the same
    tensors, which rehearses everything but the recording.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self.recorded: dict[Hashable, tuple[list[Tensor], Callable[[], Any]]] = {}
        self.pool: Any = None  # passes never overlap, so all can share their working memory

    def run(
        self, name: Hashable, work: Pass, layout: Layout, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """The same as ``work(layout, *inputs)``. Passes with one ``name`` must do the same work."""
        count, width = len(layout.rows), layout.grid[1]
        if width > WIDEST:
            return work(layout, *inputs)
        width = 1 if width == 1 else max(8, power_of_two(width))
        lines = min(self.rows, power_of_two(layout.lines.stop))
        end = min(self.capacity, max(256, power_of_two(layout.end)))
        size = min(lines * width, max(width, power_of_two(count)))
        padded = Layout(layout.spans, layout.rows.device, (size, lines, width, end))
        source = torch.arange(size, device=layout.rows.device).clamp(max=count - 1)
        fresh = [padded.table, *(tensor[source] for tensor in inputs)]

        key = name, size, lines, width, end
        if key not in self.recorded:
            self.recorded[key] = fresh, self._record(lambda: work(padded, *fresh[1:]), padded)
        held, replay = self.recorded[key]
        for old, new in zip(held, fresh, strict=True):
            old.copy_(new)
        return tuple(output[:count].clone() for output in replay())

    def _record(self, work: Callable[[], Any], layout: Layout) -> Callable[[], Any]:
        device = layout.rows.device
        if device.type != "cuda":
            return work
        with torch.cuda.device(device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()  # libraries set themselves up on first use, which cannot be recorded
            torch.cuda.current_stream().wait_stream(side)
            self.pool = self.pool or torch.cuda.graph_pool_handle()
            with torch.cuda.graph(graph, pool=self.pool):
                outputs = work()

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay
