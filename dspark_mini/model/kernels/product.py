"""A matrix product in bfloat16 that computes while it waits for the weights.

With few tokens, a library's product takes the time of reading the weights plus that of the
arithmetic. This one fetches the next weights during the arithmetic, so guesses ride almost free.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit, prange
from torch import Tensor, nn

from dspark_mini.errors import DSparkError
from dspark_mini.model.kernels import threads
from dspark_mini.model.kernels.simd import (
    FEATURES,
    VECTOR,
    add_times,
    as_array,
    as_tensor,
    kernel,
    narrow,
    parallel_kernel,
    prefetch,
    registers,
)

TOKENS, COLUMNS = 8, 2 * VECTOR  #: The block of outputs that is summed at once, in 16 registers.
LEAD = 4096  #: How far the fetching runs ahead of a single block, in pairs of weights.


@njit(inline="always")
def _block(
    tokens: int, pairs: Any, top: int, panels: Any, panel: int, bias: Any, out: Any, ahead: Any
) -> None:
    """One panel's outputs for the ``tokens`` rows from ``top``, or as many as there are."""
    (count, depth), sums, left = pairs.shape, registers(np.float32), panel * COLUMNS
    for t in range(tokens):
        for j in range(COLUMNS):
            sums[t * COLUMNS + j] = bias[np.uintp(left + j)]
    for i in range(depth):
        for j in range(0, COLUMNS, VECTOR):
            prefetch(panels, ahead[0] + i * ahead[1] + j)
            for t in range(tokens):
                pair = pairs[np.uintp(min(top + t, count - 1)), np.uintp(i)]
                add_times(sums, t * COLUMNS + j, pair, panels, (panel * depth + i) * COLUMNS + j)
    for t in range(tokens):
        for j in range(COLUMNS):
            row = np.uintp(min(top + t, count - 1))
            out[row, np.uintp(left + j)] = narrow(sums[t * COLUMNS + j], out)


@kernel
def _panel(pairs: Any, panels: Any, panel: int, bias: Any, out: Any) -> None:
    """One panel's outputs for all tokens. Its blocks share the fetching of the next panel."""
    count, size = len(pairs), panels.shape[1] * COLUMNS
    blocks = max(1, -(-count // TOKENS))
    start, step = panel * size + (LEAD if blocks == 1 else size), -(-COLUMNS // blocks)
    for top in range(0, count, TOKENS):
        ahead = start + top // TOKENS * panels.shape[1] * step, step
        if count - top == 1:  # each call is compiled for its own number of tokens
            _block(1, pairs, top, panels, panel, bias, out, ahead)
        elif count - top <= TOKENS // 2:
            _block(TOKENS // 2, pairs, top, panels, panel, bias, out, ahead)
        else:
            _block(TOKENS, pairs, top, panels, panel, bias, out, ahead)


@parallel_kernel
def multiply(inputs: Any, panels: Any, bias: Any) -> Any:
    """``inputs [N, in] @ weight.T + bias``, given ``panels [out / COLUMNS, in / 2, COLUMNS]``."""
    pairs, out = inputs.view(np.uint32), np.empty((len(inputs), len(bias)), np.uint16)
    for panel in prange(len(panels)):
        _panel(pairs, panels, np.intp(panel), bias, out)
    return out


class PanelLinear(nn.Module):
    """A frozen ``nn.Linear`` on this kernel. A token's output does not depend on its batch."""

    tile = TOKENS // 2  #: A pass pays for a multiple of this many tokens.

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        spare = -self.outputs % COLUMNS
        pairs = F.pad(weight.detach(), (0, 0, 0, spare)) if spare else weight.detach().contiguous()
        pairs = pairs.view(torch.int32).unflatten(0, (-1, COLUMNS))
        self.panels = pairs.mT.contiguous().numpy().view(np.uint32)
        bias = weight.new_zeros(self.outputs) if bias is None else bias
        self.offsets = F.pad(bias.detach().float(), (0, spare)).numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``[..., in]`` to ``[..., out]``."""
        if inputs.shape[-1] != self.inputs or inputs.dtype is not torch.bfloat16:
            raise DSparkError(
                f"Expected [..., {self.inputs}] in bfloat16, got {list(inputs.shape)} in "
                f"{inputs.dtype}."
            )
        threads.matched()
        flat = self.on_arrays(as_array(inputs.detach()).reshape(-1, self.inputs))
        return as_tensor(flat.reshape(*inputs.shape[:-1], self.outputs))

    def on_arrays(self, inputs: np.ndarray) -> np.ndarray:
        """The same for ``[N, in]``, unchecked."""
        out = multiply(inputs, self.panels, self.offsets)
        return out if out.shape[1] == self.outputs else out[:, : self.outputs].copy()

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Whether it can take ``weight``, and should: oneDNN has faster instructions with AMX."""
        processor = "+avx512bf16" in FEATURES and "+amx-bf16" not in FEATURES
        return processor and weight.shape[1] % 2 == 0 and weight.dtype == torch.bfloat16
