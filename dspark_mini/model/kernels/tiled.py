"""Keys and values in the form that the attention kernel reads."""

import math
import mmap
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.kernels import attention, threads
from dspark_mini.model.kernels.simd import LANES, as_array
from dspark_mini.model.layer import Attend
from dspark_mini.model.layout import Layout, Span


class TiledStore:
    """The same as :class:`.PaddedStore`, on a CPU. Memory is taken only as rows fill."""

    def __init__(self, layers: int, shape: tuple[int, int, int, int], dtype: torch.dtype) -> None:
        self.rows, self.kv_heads, capacity, self.head_dim = rows, kv_heads, _, head_dim = shape
        tiles, width = math.ceil(capacity / LANES), head_dim + -head_dim % LANES
        self.keys = list(_untouched((layers, rows, kv_heads, tiles, head_dim, LANES), dtype))
        self.values = list(_untouched((layers, rows, kv_heads, tiles * LANES, width), dtype))
        self.capacity, self.dtype = capacity, dtype

    def attends(self, layout: Layout, low: Tensor, high: Tensor) -> list[Attend]:
        """Each layer's attention, when the tokens see the positions from ``low`` up to ``high``."""
        places, views = self._places(layout), torch.stack([layout.rows, low, high]).numpy()
        attend = partial(self._attend, threads.matched(), places, views)
        return [partial(attend, layer) for layer in range(len(self.keys))]

    def write(self, layer: int, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Store ``keys`` and ``values``, each ``[N, kv_heads, head_dim]``."""
        self._write(layer, self._places(layout), keys, values)

    def _places(self, layout: Layout) -> np.ndarray:
        """Rows and positions ``[2, N]``. They are checked here, since a kernel checks nothing."""
        if layout.end > self.capacity or not all(
            0 <= row < self.rows and start >= 0 for row, start, _ in layout.spans
        ):
            raise DSparkError(f"The cache has {self.rows} rows of {self.capacity} tokens.")
        return np.ascontiguousarray(layout.table.numpy()[:2])

    def _write(
        self, layer: int, places: np.ndarray, keys: Tensor, values: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = (places.shape[1], self.kv_heads, self.head_dim)
        if not (keys.shape == values.shape == shape and keys.dtype == values.dtype == self.dtype):
            raise DSparkError(f"The cache takes keys and values of {shape}, in {self.dtype}.")
        stored = as_array(self.keys[layer]), as_array(self.values[layer])
        attention.write(as_array(keys.contiguous()), as_array(values.contiguous()), *stored, places)
        return stored

    def _attend(
        self,
        thread_count: int,
        places: np.ndarray,
        views: np.ndarray,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        stored = self._write(layer, places, keys, values)
        queries = queries.contiguous().view(len(keys), -1, self.head_dim)
        mixed = torch.empty_like(queries)
        attention.attend(thread_count, as_array(queries), *stored, views, as_array(mixed))
        return mixed.flatten(1)


def _untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take memory page by page as they are written, so a short request takes little."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def warm_up(dtype: torch.dtype) -> None:
    """Compile the kernels, or load them from Numba's cache."""
    layout, one = Layout([Span(0, 0, 1)], torch.device("cpu")), torch.ones(1, 1, 2, dtype=dtype)
    [attend] = TiledStore(1, (1, 1, 1, 2), dtype).attends(layout, layout.rows, layout.rows + 1)
    attend(one, one, one)
