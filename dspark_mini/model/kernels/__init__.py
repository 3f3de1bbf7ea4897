"""Loops that Numba compiles for the CPU. Each has a PyTorch form, which it is tested against.

The PyTorch forms run on a GPU, in float16, and wherever the kernels cannot.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from dspark_mini.progress import say

_enabled = ContextVar("enabled", default=True)
_rounding = ContextVar("rounding", default=False)
is_rounding = _rounding.get  #: Whether this is inside :func:`rounded_products`, and it applies.


def usable(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels run on this device, in this precision. The first call loads them."""
    suits = device.type == "cpu" and dtype in (torch.float32, torch.bfloat16)
    return suits and _enabled.get() and _loaded(dtype)


@contextmanager
def disabled() -> Iterator[None]:
    """Caches that are made in here keep padded attention, and models keep PyTorch's operators."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


@contextmanager
def rounded_products(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """For training: large float32 products in here round their factors, where that is faster."""
    if dtype == torch.float32 and usable(device, dtype):
        from dspark_mini.model.kernels import rounded  # it needs Numba

        if rounded.PAYS:
            token = _rounding.set(True)
            try:
                with rounded.RoundedLinears():
                    yield
            finally:
                _rounding.reset(token)
            return
    yield


@cache
def _loaded(dtype: torch.dtype) -> bool:
    if sys.platform != "linux":  # elsewhere Numba's threads would compete with PyTorch's
        return False
    try:
        from dspark_mini.model.kernels import trial

        trial.run(dtype)
    except Exception as error:  # Numba and its cache fail in many ways, and PyTorch's forms work
        say(f"The CPU kernels cannot run here, so decoding is slower: {error}".splitlines()[0])
        return False
    return True
