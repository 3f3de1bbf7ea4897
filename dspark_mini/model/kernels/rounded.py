"""Large float32 products in 16-bit integers, of which AVX2 multiplies twice as many at once.

Each row is scaled to the length ``LENGTH``, and rounded. The dot product of two rows is at most the
product of their lengths, so no sum overflows 32 bits. A model's states come out closer than in
bfloat16, which is enough for training. Decoding never uses it.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dspark_mini.model.kernels import threads
from dspark_mini.model.kernels.simd import (
    FEATURES,
    PAIRS,
    add_pairs,
    kernel,
    parallel_kernel,
    registers,
)

#: Whether it is faster here. With AVX-512, float32 is as fast.
PAYS = "+avx2" in FEATURES and "+avx512f" not in FEATURES
ROWS, COLUMNS = 6, 2 * PAIRS  #: The block of outputs that is summed at once, in 12 registers.
GROUP = 48  #: This many blocks of rows stay in the processor's cache while the columns go by.
LENGTH = np.float32(32000)
LEAST = np.float32(1e-15)  #: Added to each length, so that none is zero.
SMALLEST = 96  #: A product with a shorter side does not repay the rounding.

#: ``[R / width, K / 2, width]`` neighbours in a row as pairs, and ``[R]`` what a unit is worth.
Panels = tuple[np.ndarray, np.ndarray]


def panels(matrix: Tensor, width: int) -> Panels:
    """Round ``matrix [R, K]``, in panels of ``width`` rows."""
    matrix = F.pad(matrix.detach(), (0, 1)) if matrix.shape[1] % 2 else matrix.detach()
    count, depth = -(-len(matrix) // width), matrix.shape[1] // 2
    pairs, units = np.zeros((count, depth, width), np.uint32), np.zeros(count * width, np.float32)
    if matrix.T.is_contiguous():
        _round_columns(matrix.T.numpy(), pairs, units)
    else:
        _round_rows(matrix.contiguous().numpy(), pairs, units)
    return pairs, units


def multiply(inputs: Tensor, weight: Panels, outputs: int) -> Tensor:
    """``inputs [..., K] @ W.T``, given ``panels(W, COLUMNS)`` of ``W [outputs, K]``."""
    threads.matched()
    rows = inputs.flatten(0, -2)
    out = _multiply(*panels(rows, ROWS), *weight)[: len(rows), :outputs]
    return torch.from_numpy(np.ascontiguousarray(out).reshape(*inputs.shape[:-1], outputs))


def suits(inputs: Tensor, outputs: int, width: int) -> bool:
    """Whether the product with a weight ``[outputs, width]`` can be rounded, and is worth it."""
    fits = inputs.is_cpu and inputs.dtype is torch.float32 and inputs.shape[-1:] == (width,)
    return fits and min(inputs.shape[:-1].numel(), outputs, width) >= SMALLEST


class RoundedLinears(TorchFunctionMode):
    """Inside it, a large ``F.linear`` runs on this kernel, and so does its backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[tuple[Tensor, int, bool], Panels] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and (len(args) == 2 or args[2] is None):
            inputs, weight = args[:2]
            if weight.ndim == 2 and weight.dtype is inputs.dtype and suits(inputs, *weight.shape):
                return _Linear.apply(inputs, weight, self.panels_of)
        return func(*args, **(kwargs or {}))

    def panels_of(self, weight: Tensor, transposed: bool) -> Panels:
        """A weight is used several times between two changes, and is rounded only once."""
        key = weight, weight._version, transposed
        if key not in self.kept:
            self.kept[key] = panels(weight.T if transposed else weight, COLUMNS)
        return self.kept[key]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, panels_of: Any) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.panels_of = panels_of
        return multiply(inputs, panels_of(weight, False), len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs, weight), of_inputs, of_weight = context.saved_tensors, None, None
        width = weight.shape[1]
        if context.needs_input_grad[0]:
            of_inputs = multiply(slope, context.panels_of(weight, True), width)
        if context.needs_input_grad[1]:
            columns = panels(inputs.reshape(-1, width).T, COLUMNS)
            of_weight = multiply(slope.reshape(-1, len(weight)).T, columns, width)
        return of_inputs, of_weight, None


@kernel
def _pair(first: Any, second: Any) -> Any:
    low, high = np.int32(np.rint(first)), np.int32(np.rint(second))
    return np.uint32(low & 0xFFFF | high << 16)


@kernel
def _round_rows(matrix: Any, pairs: Any, units: Any) -> None:
    width, line = pairs.shape[2], np.empty(pairs.shape[1], np.uint32)
    for r in range(len(matrix)):
        row, squares = matrix[r], np.float32(0)
        for i in range(len(row)):
            squares += row[i] * row[i]
        units[r] = (np.sqrt(squares) + LEAST) / LENGTH
        scale, place = np.float32(1) / units[r], pairs[r // width, :, r % width]
        for i in range(len(line)):
            line[i] = _pair(row[2 * i] * scale, row[2 * i + 1] * scale)
        for i in range(len(line)):
            place[i] = line[i]


@kernel
def _round_columns(matrix: Any, pairs: Any, units: Any) -> None:
    """The same for a transposed matrix, read in the order of its memory."""
    count, _, width = pairs.shape
    for row in matrix:
        for r in range(len(row)):
            units[r] += row[r] * row[r]
    units[:] = (np.sqrt(units) + LEAST) / LENGTH
    scales, line = np.float32(1) / units, np.zeros(len(units), np.uint32)
    for i in range(pairs.shape[1]):
        first, second = matrix[2 * i], matrix[2 * i + 1]
        for r in range(len(first)):
            line[r] = _pair(first[r] * scales[r], second[r] * scales[r])
        for panel in range(count):
            for j in range(width):
                pairs[panel, i, j] = line[np.uintp(panel * width + j)]


@kernel
def _block(left: Any, row_units: Any, right: Any, units: Any, out: Any, top: int, at: int) -> None:
    sums = registers(np.int32)
    for j in range(ROWS * COLUMNS):
        sums[j] = 0
    for i in range(len(left)):
        for t in range(ROWS):
            for j in range(0, COLUMNS, PAIRS):
                add_pairs(sums, t * COLUMNS + j, left[i, t], right, i * COLUMNS + j)
    for t in range(ROWS):
        for j in range(COLUMNS):
            row, column = np.uintp(top + t), np.uintp(at + j)
            out[row, column] = np.float32(sums[t * COLUMNS + j]) * units[column] * row_units[row]


@parallel_kernel
def _multiply(left: Any, row_units: Any, right: Any, units: Any) -> Any:
    out = np.empty((len(row_units), len(units)), np.float32)
    for first in range(0, len(left), GROUP):
        for panel in prange(len(right)):
            at = np.intp(panel) * COLUMNS
            for block in range(first, min(first + GROUP, len(left))):
                _block(left[block], row_units, right[panel], units, out, block * ROWS, at)
    return out
