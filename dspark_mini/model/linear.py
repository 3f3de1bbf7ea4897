"""Matrix products on weights that are rearranged once for the CPU's kernels.

``F.linear`` rearranges a 16-bit weight on every call, which costs more than the product itself
when there are few tokens. oneDNN's operators for doing it once are private to PyTorch, so they
appear in this file only.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """A frozen, bias-free ``nn.Linear``."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), None)
        self.product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``[..., in]`` to ``[..., out]``."""
        return self.product(inputs, self.packed, None, "none", [], "")


def can_pack(weight: Tensor) -> bool:
    """Whether this machine has oneDNN kernels for ``weight``."""
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def frozen_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The fastest available product with ``weight [out, in]``."""
    return PackedLinear(weight) if can_pack(weight) else partial(F.linear, weight=weight)


def pack_linears(module: nn.Module) -> None:
    """Swap each bias-free ``nn.Linear`` inside ``module`` for a packed one, if possible."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear) and child.bias is None and can_pack(child.weight):
            setattr(module, name, PackedLinear(child.weight))
        else:
            pack_linears(child)
