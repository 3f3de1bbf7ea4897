"""Making a model as fast as this machine allows, once its weights will not change again."""

from copy import copy

import torch
from torch import nn

from dspark_mini.model import kernels
from dspark_mini.model.layer import DecoderLayer, RMSNorm
from dspark_mini.model.linear import pack_linears
from dspark_mini.sampling import Sampler


def freeze(model: nn.Module) -> None:
    """Pack the products of ``model``, and put its layers and norms on the CPU's kernels."""
    weight = next(model.parameters(), None)
    pack_linears(model)
    if weight is not None and kernels.usable(weight.device, weight.dtype):
        from dspark_mini.model.kernels.layer import FusedLayer, FusedNorm  # they need Numba

        for part in model.modules():  # a subclass may have a forward of its own, and is left
            if type(part) is RMSNorm:
                part.__class__ = FusedNorm
        for part in model.modules():
            if type(part) is DecoderLayer and FusedLayer.suits(part):
                part.__class__ = FusedLayer


def quick_sampler(sampler: Sampler, dtype: torch.dtype) -> Sampler:
    """A sampler that shares the random stream of ``sampler``, on the CPU's kernels if they suit."""
    if type(sampler) is not Sampler or sampler.lazy:
        return sampler
    if not kernels.usable(torch.device(sampler.device), dtype):
        return sampler
    from dspark_mini.model.kernels.sampler import KernelSampler

    twin = copy(sampler)
    twin.__class__ = KernelSampler
    return twin
