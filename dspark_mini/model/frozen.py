"""Making a model as fast as this machine allows, once its weights will not change again."""

from torch import nn

from dspark_mini.model import kernels
from dspark_mini.model.layer import DecoderLayer, RMSNorm
from dspark_mini.model.linear import pack_linears


def freeze(model: nn.Module) -> None:
    """Pack the products of ``model``, and put its layers and norms on the CPU's kernels."""
    weight = next(model.parameters(), None)
    pack_linears(model)
    if weight is not None and kernels.usable(weight.device, weight.dtype):
        from dspark_mini.model.kernels.layer import FusedLayer, FusedNorm  # they need Numba

        faster = {DecoderLayer: FusedLayer, RMSNorm: FusedNorm}
        for part in model.modules():  # a subclass may have a forward of its own, and is left
            part.__class__ = faster.get(type(part), type(part))
