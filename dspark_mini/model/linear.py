"""Matrix products on weights that are rearranged once for the CPU's kernels.

``F.linear`` rearranges a weight on every call, which costs more than the product itself when there
are few tokens. The operators for doing it once are private to PyTorch, so they appear in this file
only.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspark_mini.model import kernels


class PackedLinear(nn.Module):
    """A frozen ``nn.Linear``, on oneDNN's kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), None)
        self.product = torch.ops.mkldnn._linear_pointwise.default
        self.bias = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``[..., in]`` to ``[..., out]``."""
        return self.product(inputs, self.packed, self.bias, "none", [], "")

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Whether this machine has the kernels for ``weight``."""
        if not weight.is_cpu or not torch.backends.mkldnn.is_available():
            return False
        if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
            return False
        if weight.dtype == torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return weight.dtype == torch.float32


class NarrowLinear(nn.Module):
    """The same on FBGEMM's kernels, which compute in float32 on weights stored in 16 bits.

    Most checkpoints have only 16 bits to begin with, so this halves the bytes that a pass reads.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)
        self.product = torch.ops.quantized.linear_dynamic_fp16
        self.outputs, self.inputs = weight.shape
        self.bias = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``[..., in]`` to ``[..., out]``."""
        if inputs.ndim == 1:
            return self.product(inputs[None], self.packed)[0]
        if kernels.is_rounding():
            from dspark_mini.model.kernels import rounded  # it needs Numba

            if rounded.suits(inputs, self.outputs, self.inputs):
                out = rounded.multiply(inputs, self.panels, self.outputs)
                return out if self.bias is None else out.add_(self.bias)
        return self.product(inputs, self.packed)

    @cached_property
    def panels(self) -> Any:
        """The weight for :func:`.rounded_products`, which only training needs."""
        from dspark_mini.model.kernels import rounded

        weight, _ = torch.ops.quantized.linear_unpack_fp16(self.packed)
        return rounded.panels(weight, rounded.COLUMNS)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Whether the kernels exist, and float16 holds ``weight`` to a millionth of its largest."""
        if not weight.is_cpu or weight.dtype != torch.float32:
            return False
        try:  # only a trial tells: PyTorch has named x86's engine on ARM, and may drop the kernels
            NarrowLinear(weight.new_ones(1, 1))(weight.new_ones(1))
        except (AttributeError, RuntimeError):
            return False
        parts = weight.detach().split(256)
        largest = max(part.abs().max() for part in parts)
        return all((part.half() - part).abs().max() <= 1e-6 * largest for part in parts)


def packed(weight: Tensor, bias: Tensor | None = None) -> nn.Module | None:
    """The fastest packed product with ``weight [out, in]``, if any suits it."""
    kinds: list[Any] = [NarrowLinear, PackedLinear]
    if kernels.usable(weight.device, weight.dtype):
        from dspark_mini.model.kernels.product import PanelLinear  # it needs Numba

        kinds.insert(0, PanelLinear)
    return next((kind(weight, bias) for kind in kinds if kind.suits(weight)), None)


def frozen_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The fastest available product with ``weight [out, in]``."""
    return packed(weight) or partial(F.linear, weight=weight)


def pack_linears(module: nn.Module) -> None:
    """Swap each ``nn.Linear`` inside ``module`` for a packed one, if possible."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:  # a subclass may have a forward of its own
            setattr(module, name, packed(child.weight, child.bias) or child)
        else:
            pack_linears(child)
