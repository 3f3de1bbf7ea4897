"""Tensors, arrays and lists: turning the one that an answer returns into the one that is needed."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: Converts a result. It is also given the call's leading tensor, for its device and precision.
Form = Callable[[Any, Tensor], Any]


def leading_tensor(arguments: Iterable[Any]) -> Tensor:
    """The first floating-point tensor among ``arguments``, or failing that the first tensor."""
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    return max(tensors, key=torch.is_floating_point, default=torch.zeros(()))


def numbers(value: Any) -> np.ndarray:
    """Any nesting of numbers, tensors, arrays and lists, as one float64 array."""
    if isinstance(value, Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, list | tuple):
        return np.array([numbers(part) for part in value], dtype=float)
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"{type(value).__name__} is not a number")
    return np.array(value, dtype=float)


def whole_numbers(value: Any) -> np.ndarray:
    """The same as int64. It refuses a fraction, which rounding would hide."""
    array = numbers(value)
    if not (np.isfinite(array) & (array == array.round())).all():
        raise TypeError("these must be whole numbers")
    return array.astype(np.int64)


def floats(value: Any, like: Tensor) -> Tensor:
    """A tensor in the precision of the inputs."""
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(numbers(value))
    return tensor if tensor.dtype == like.dtype else tensor.to(like)


def float32(value: Any, like: Tensor) -> Tensor:
    """A float32 tensor, whatever the precision of the inputs."""
    return floats(value, like.new_zeros((), dtype=torch.float32))


def integers(value: Any, like: Tensor) -> Tensor:
    """An int64 tensor."""
    if isinstance(value, Tensor) and not value.is_floating_point():
        return value.to(like.device, torch.long)
    return torch.from_numpy(whole_numbers(value)).to(like.device)


def booleans(value: Any, like: Tensor) -> Tensor:
    """A tensor of true and false, which may be given as 1 and 0."""
    if isinstance(value, Tensor) and value.dtype == torch.bool:
        return value.to(like.device)
    if not np.isin(numbers(value), (0, 1)).all():
        raise TypeError("these must be true or false")
    return integers(value, like).bool()


def array(value: Any, like: Tensor) -> np.ndarray:
    """A float64 array."""
    return numbers(value)


def integer_array(value: Any, like: Tensor) -> np.ndarray:
    """An int64 array."""
    return whole_numbers(value)


def plain_floats(value: Any, like: Tensor) -> Any:
    """A Python float, or a list of them."""
    return numbers(value).tolist()


def plain_integers(value: Any, like: Tensor) -> Any:
    """A Python integer, or a list of them."""
    return whole_numbers(value).tolist()


def unchanged(value: Any, like: Tensor) -> Any:
    """For a result that is not made of numbers."""
    return value


def pair(first: Form, second: Form) -> Form:
    """A tuple of two results."""

    def convert(value: Any, like: Tensor) -> tuple[Any, Any]:
        one, other = value
        return first(one, like), second(other, like)

    return convert


def each(form: Form) -> Form:
    """A list of results."""
    return lambda value, like: [form(part, like) for part in value]
