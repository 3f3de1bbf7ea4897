"""Flat batches: which request and position each token belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """``count`` consecutive tokens of one request, from position ``start``, in one cache row."""

    row: int
    start: int
    count: int  # type: ignore[assignment]


class Layout:
    """Where the ``N`` tokens of a flat batch belong: span after span, in order of cache row.

    Matrix products run on the flat batch, so no work goes to padding. Attention alone needs a
    rectangle, and lays the queries out on a grid with one line per cache row.

    Args:
        spans: The requests in the batch.
        device: Where the tokens are.
        sizes: For CUDA graphs: a larger ``N``, grid height, grid width and context to pad to. The
            extra tokens repeat the last one, so they only write again what it writes.

    Attributes:
        rows: ``[N]`` each token's cache row.
        positions: ``[N]`` each token's position in its own request.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        sizes: tuple[int, int, int, int] | None = None,
    ) -> None:
        self.spans = spans
        self.lines = slice(spans[0].row, spans[-1].row + 1)
        size, width = sum(span.count for span in spans), max(span.count for span in spans)
        self.end = max(span.start + span.count for span in spans)
        if sizes is not None:
            size, self.lines, width, self.end = sizes[0], slice(0, sizes[1]), *sizes[2:]
        self.grid = (self.lines.stop - self.lines.start, width)
        tokens = [
            (row, start + i, start + count - 1, (row - self.lines.start) * width + i)
            for row, start, count in spans
            for i in range(count)
        ]
        self.table = torch.tensor(tokens + tokens[-1:] * (size - len(tokens))).T.to(device)
        self.rows, self.positions, self.span_ends, self.cells = self.table
        self.is_full = sizes is None and size == math.prod(self.grid)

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
