"""One tiny pass through every kernel, so that a machine which cannot run them shows it at once."""

import torch
from numba.core import event

from dspark_mini.model.kernels import layer, product, sampler, threads
from dspark_mini.model.kernels.simd import as_array
from dspark_mini.model.kernels.tiled import TiledStore
from dspark_mini.model.layout import Layout, Span
from dspark_mini.progress import say


class _Announcer(event.Listener):
    """Explains the wait, if there is one."""

    said = False

    def on_start(self, event: object) -> None:
        if not self.said:
            say("Compiling the CPU's kernels: once, about 15 s.")
        self.said = True

    def on_end(self, event: object) -> None:
        pass


def run(dtype: torch.dtype) -> None:
    """Compile the kernels for ``dtype``, or load them from Numba's cache."""
    threads.share_with_torch()
    with event.install_listener("numba:compile", _Announcer()):
        _try_each(dtype)


def _try_each(dtype: torch.dtype) -> None:
    layout, weight = Layout([Span(0, 0, 1)], torch.device("cpu")), torch.ones(32, 6, dtype=dtype)
    row, turn = as_array(weight[:1]), as_array(weight[:1, None, :2])
    layer.gated(layer.added(row, layer.normalised(row, row[0], 1e-6)))
    heads = layer.split_heads(row, 1, 1, row[0], row[0], 1e-6, turn, turn)
    [attend] = TiledStore(1, (1, 1, 1, 2), dtype).attends(layout, layout.rows, layout.rows + 1)
    layer.on_arrays(attend)(*heads)
    for logits in (weight, weight.float()):
        sampler.KernelSampler(seed=0).sample(logits)
    if product.PanelLinear.suits(weight):
        product.PanelLinear(weight)(weight)
