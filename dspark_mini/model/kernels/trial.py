"""One tiny pass through every kernel, so that a machine which cannot run them shows it at once."""

import torch

from dspark_mini.model.kernels import layer, product, threads
from dspark_mini.model.kernels.simd import as_array
from dspark_mini.model.kernels.tiled import TiledStore
from dspark_mini.model.layout import Layout, Span


def run(dtype: torch.dtype) -> None:
    """Compile the kernels for ``dtype``, or load them from Numba's cache."""
    threads.share_with_torch()
    layout, weight = Layout([Span(0, 0, 1)], torch.device("cpu")), torch.ones(32, 6, dtype=dtype)
    row, turn = as_array(weight[:1]), as_array(weight[:1, None, :2])
    layer.gated(layer.added(row, layer.normalised(row, row[0], 1e-6)))
    heads = layer.split_heads(row, 1, 1, row[0], row[0], 1e-6, turn, turn)
    [attend] = TiledStore(1, (1, 1, 1, 2), dtype).attends(layout, layout.rows, layout.rows + 1)
    layer.on_arrays(attend)(*heads)
    if product.PanelLinear.suits(weight):
        product.PanelLinear(weight)(weight)
