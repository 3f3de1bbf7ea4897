"""What the kernels need and Numba lacks: bfloat16, a quick exponential, and vector registers.

An ``@intrinsic`` is called at compile time. It takes its arguments' types, and returns a signature
and a function that writes LLVM instructions. Nothing here is specific to one processor.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

#: How many float32 values are worked on at once: four registers of AVX-512, or four of AVX2.
LANES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
#: Sums may be reordered, so that loops get vectorised. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    "error_model": "numpy",
    "cache": True,
}
kernel = njit(**OPTIONS)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's memory, for a kernel. NumPy has no bfloat16, so it comes as 16-bit integers."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _like(value: Any, element: Any) -> Any:
    """The LLVM type ``element``, or a vector of them if ``value`` is a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def _widened(builder: Any, value: Any) -> Any:
    """bfloat16 is the upper half of a float32."""
    if value.type != _like(value, ir.IntType(16)):
        return value
    bits = builder.zext(value, _like(value, ir.IntType(32)))
    return builder.bitcast(builder.shl(bits, bits.type(16)), _like(value, ir.FloatType()))


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """An array's entry as a float32."""
    return types.float32(stored), lambda context, builder, sig, args: _widened(builder, *args)


@intrinsic
def narrow(_: Any, value: Any, array: Any) -> Any:
    """A float32 as an entry for ``array``, rounded to the nearest, and to even in a tie."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        word = ir.IntType(32)
        bits = builder.bitcast(args[0], word)
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.add(bits, builder.add(odd, word(0x7FFF)))
        rounded = builder.select(builder.fcmp_unordered("uno", args[0], args[0]), word(-1), rounded)
        return builder.trunc(builder.lshr(rounded, word(16)), ir.IntType(16))

    return array.dtype(types.float32, array), write


@intrinsic
def _two_to_the(_: Any, whole: Any) -> Any:
    """2 ** ``whole``, a whole float32 from -127, which gives 0, to 127: it is the exponent bits."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fadd(args[0], args[0].type(2**23 + 127)), ir.IntType(32))
        return builder.bitcast(builder.shl(bits, bits.type(23)), ir.FloatType())

    return types.float32(types.float32), write


_SERIES = tuple(np.float32(np.log(2) ** n / np.prod(range(1, n + 1))) for n in range(7, -1, -1))


@njit(inline="always")
def exp(x: Any) -> Any:
    """e ** x for a float32 of at most 0. Unlike ``math.exp``, it lets its loop be vectorised."""
    power = x * np.float32(1.4426950408889634)
    power = np.float32(-127) if power < np.float32(-127) else power
    whole = np.rint(power)
    rest, total = power - whole, np.float32(0)
    for coefficient in _SERIES:  # the Taylor series of 2 ** rest
        total = total * rest + coefficient
    return total * _two_to_the(whole)


@njit(fastmath=True, cache=True)
def largest(values: Any) -> Any:
    """The largest of ``values``. It may overlook a NaN, which lets it be vectorised."""
    best = widen(values[0])
    for i in range(len(values)):
        best = max(best, widen(values[i]))
    return best


class Lanes(types.Type):
    """``LANES`` float32 values that stay in registers."""


_lanes, _VECTOR = Lanes("Lanes"), ir.VectorType(ir.FloatType(), LANES)
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    element = context.get_data_type(signature.args[0].dtype)
    vector = ir.VectorType(element, LANES)
    return builder.bitcast(builder.gep(array.data, [args[1]]), vector.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    """Lanes that are all 0."""
    return _lanes(), lambda *_: _VECTOR(None)


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """``array.flat[start : start + LANES]`` as float32."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widened(builder, builder.load(_address(context, builder, signature, args), align=1))

    return _lanes(array, types.intp), write


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """``array.flat[start : start + LANES] = lanes``, for a float32 array."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=1)

    return types.none(array, types.intp, _lanes), write


@intrinsic
def add_times(_: Any, total: Any, scale: Any, lanes: Any) -> Any:
    """``total + scale * lanes``, for a float32 ``scale``."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), args[1], ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, _like(first, ir.IntType(32))(None))
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(fused, [spread, args[2], args[0]])

    return _lanes(_lanes, types.float32, _lanes), write
