"""What the kernels need and Numba lacks: bfloat16, a quick exponential, and vector registers.

An ``@intrinsic`` is called at compile time. It takes its arguments' types, and returns a signature
and a function that writes LLVM instructions.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

_told = config.CPU_FEATURES
#: What Numba compiles for, such as ``"+avx2"``: this processor, unless it was told otherwise.
FEATURES = (codegen.get_host_cpu_features() if _told is None else _told).split(",")
VECTOR = 16  #: float32 values in one register of AVX-512. Other processors use several.
PAIRS = 8  #: Pairs of 16-bit integers in one register of AVX2.
#: Sums may be reordered, so that loops get vectorised. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    "error_model": "numpy",
    "cache": True,
}
kernel, parallel_kernel = njit(**OPTIONS), njit(parallel=True, **OPTIONS)
_WORD = ir.IntType(32)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values, for a kernel. NumPy has no bfloat16, so it comes as 16-bit integers."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """The inverse of :func:`as_array`."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


def _like(value: Any, element: Any) -> Any:
    """The LLVM type ``element``, or a vector of them if ``value`` is a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def _widened(builder: Any, value: Any) -> Any:
    """bfloat16 is the upper half of a float32."""
    if value.type != _like(value, ir.IntType(16)):
        return value
    bits = builder.zext(value, _like(value, _WORD))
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
        bits = builder.bitcast(args[0], _WORD)
        odd = builder.and_(builder.lshr(bits, _WORD(16)), _WORD(1))
        rounded = builder.add(bits, builder.add(odd, _WORD(0x7FFF)))
        rounded = builder.select(
            builder.fcmp_unordered("uno", args[0], args[0]), _WORD(-1), rounded
        )
        return builder.trunc(builder.lshr(rounded, _WORD(16)), ir.IntType(16))

    return array.dtype(types.float32, array), write


@intrinsic
def _two_to_the(_: Any, whole: Any) -> Any:
    """2 ** ``whole``, a whole float32 from -127, which gives 0, to 127: it is the exponent bits."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fadd(args[0], args[0].type(2**23 + 127)), _WORD)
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


@njit(fastmath={"nnan", "nsz", "reassoc"}, cache=True)
def largest(values: Any) -> Any:
    """The largest of ``values``. It may overlook a NaN, which lets it be vectorised."""
    best = widen(values[0])
    for i in range(len(values)):
        best = max(best, widen(values[i]))
    return best


def _vector_at(builder: Any, pointer: Any, index: Any, element: Any, count: int = VECTOR) -> Any:
    vector = ir.VectorType(element, count)
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _spread(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, _like(first, _WORD)(None))


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def registers(_: Any, kind: Any) -> Any:
    """Room for 256 sums. If every index is known when compiling, they stay in registers."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(kind.dtype), 256)

    return types.CPointer(kind.dtype)(kind), write


@intrinsic
def add_times(_: Any, sums: Any, at: Any, scale: Any, array: Any, start: Any) -> Any:
    """``sums[at + j] += scale * array.flat[start + j]``, for each j below ``VECTOR``.

    Given 32-bit integers, each is a pair of bfloat16 and the product is their dot product. That is
    one instruction of AVX-512, which not every processor has.
    """

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, element = _data(context, builder, array, args[3]), context.get_data_type(array.dtype)
        line = _widened(builder, builder.load(_vector_at(builder, data, args[4], element), align=1))
        spread = _spread(builder, args[2], line.type)
        place = _vector_at(builder, args[0], args[1], ir.FloatType())
        total = builder.load(place, align=4)
        if scale == types.uint32:
            total = _call(
                builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, line, spread
            )
        else:
            total = _call(builder, f"llvm.fmuladd.v{VECTOR}f32", total.type, spread, line, total)
        builder.store(total, place, align=4)

    return types.none(sums, types.intp, scale, array, types.intp), write


@intrinsic
def add_pairs(_: Any, sums: Any, at: Any, pair: Any, array: Any, start: Any) -> Any:
    """The same for ``PAIRS`` pairs of 16-bit integers, with 32-bit sums. It needs AVX2."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data, halves = _data(context, builder, array, args[3]), ir.IntType(16)
        line = builder.load(_vector_at(builder, data, args[4], _WORD, PAIRS), align=1)
        factors = line, _spread(builder, args[2], line.type)
        split = (builder.bitcast(factor, ir.VectorType(halves, 2 * PAIRS)) for factor in factors)
        products = _call(builder, "llvm.x86.avx2.pmadd.wd", line.type, *split)
        place = _vector_at(builder, args[0], args[1], _WORD, PAIRS)
        builder.store(builder.add(builder.load(place, align=4), products), place, align=4)

    return types.none(sums, types.intp, pair, array, types.intp), write


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start bringing ``array.flat[index]`` into the processor's cache. Any index is harmless."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = builder.gep(_data(context, builder, array, args[0]), [args[1]])
        place = builder.bitcast(place, ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _WORD(0), _WORD(2), _WORD(1))

    return types.none(array, types.intp), write
