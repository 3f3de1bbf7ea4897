"""Keys and values in the form that the attention kernel reads."""

import math
import mmap
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.kernels import attention, threads
from dspark_mini.model.kernels.attention import LANES
from dspark_mini.model.kernels.simd import as_array, as_tensor
from dspark_mini.model.layer import Attend
from dspark_mini.model.layout import Layout


class TiledStore:
    """The same as :class:`.PaddedStore`, on a CPU."""

    on_demand = True

    def __init__(self, layers: int, shape: tuple[int, int, int, int], dtype: torch.dtype) -> None:
        self.rows, kv_heads, self.capacity, head_dim = shape
        tiles, width = math.ceil(max(1, self.capacity) / LANES), head_dim + -head_dim % LANES
        keys = _untouched((layers, self.rows, kv_heads, tiles, head_dim, LANES), dtype)
        values = _untouched((layers, self.rows, kv_heads, tiles * LANES, width), dtype)
        self.keys, self.values = list(keys), list(values)
        self.arrays = list(zip(as_array(keys), as_array(values), strict=True))

    def attends(self, layout: Layout, low: Tensor, high: Tensor) -> list[Attend]:
        """Each layer's attention, when the tokens see the positions from ``low`` up to ``high``."""
        views = torch.stack([layout.rows, low, high]).numpy()
        places, count = self._places(layout), threads.matched()
        return [TiledAttend(keys, values, places, views, count) for keys, values in self.arrays]

    def write(self, layer: int, layout: Layout, keys: Tensor, values: Tensor) -> None:
        """Store ``keys`` and ``values``, each ``[N, kv_heads, head_dim]``."""
        threads.matched()
        _write(as_array(keys), as_array(values), *self.arrays[layer], self._places(layout))

    def _places(self, layout: Layout) -> np.ndarray:
        """Rows and positions ``[2, N]``. They are checked here, since a kernel checks nothing."""
        inside = all(0 <= row < self.rows and start >= 0 for row, start, _ in layout.spans)
        if not inside or layout.end > self.capacity:
            raise DSparkError(f"The cache has {self.rows} rows of {self.capacity} tokens.")
        return np.ascontiguousarray(layout.table.numpy()[:2])


@dataclass(slots=True)
class TiledAttend:
    """One layer's attention in one pass: see :func:`.attention.attend` for the arrays."""

    keys: np.ndarray
    values: np.ndarray
    places: np.ndarray
    views: np.ndarray
    threads: int

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the new keys and values, then let each query attend within its own row."""
        if queries.dtype != keys.dtype or queries.shape[::2] != keys.shape[::2]:
            raise DSparkError("The queries must be like the keys, but for their number of heads.")
        return as_tensor(self.on_arrays(*(as_array(x) for x in (queries, keys, values))))

    def on_arrays(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The same, without the time that it takes to make tensors."""
        _write(keys, values, self.keys, self.values, self.places)
        return attention.attend(self.threads, queries, self.keys, self.values, self.views)


def _write(
    new_keys: np.ndarray,
    new_values: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
) -> None:
    shape = (places.shape[1], keys.shape[1], keys.shape[3])
    if not (
        new_keys.shape == new_values.shape == shape
        and new_keys.dtype == new_values.dtype == keys.dtype
    ):
        raise DSparkError(f"The cache takes keys and values of {shape}, in its own precision.")
    attention.write(new_keys, new_values, keys, values, places)


def _untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take memory page by page as they are written, so a short request takes little."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
