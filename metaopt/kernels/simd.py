"""Explicit float32 vectors for numba.

LLVM's loop vectoriser does not keep a block of sums in registers, so the kernels name their vectors. These are LLVM's
portable vector types: it lowers them to AVX-512, AVX2, SSE or NEON, whichever the CPU has.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from metaopt.kernels import caching

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
HALF = 16 if "+avx512f" in _FEATURES else 8
LANES = 2 * HALF  # Two registers a vector: four sums then hide the latency of both multiply-add units.
# The `float_mode` that takes numbers below 1e-38 for zero. Saturated gates and fading averages make many such, and
# Intel's CPUs take over a hundred cycles for each.
FLUSHING = 0x9FC0

_GAIN = 0.02736861338
_ROUNDING = 1.5 * 2**23 + 127  # Adding it rounds a float32, and leaves a biased exponent in the lowest bits.
_ROOT_HALF = 0x3F3504F3  # The bits of √½.

Array = Any  # numba's arrays and vectors have no Python types.
Vector = Any

# Only kernels call these. A wrapper for Python would be a second copy to compile.
_inner = functools.partial(numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
allocating, compiled = _inner(), _inner(_nrt=False)
inlined = _inner(_nrt=False, forceinline=True)
pasted = _inner(_nrt=False, inline="always")  # Into its caller's source, so that what it calls is compiled once less.
in_any_order = _inner(_nrt=False, fastmath={"reassoc"})  # So a sum is taken in vectors.
cached, parallel = caching.cached, functools.partial(caching.cached, parallel=True)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


_KIND, _INT = _VectorType(LANES), ir.IntType(32)


def first_number(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """Loads, stores and products also take a bare pointer for an array."""
    return array if isinstance(kind, types.CPointer) else context.make_array(kind)(context, builder, array).data


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: _VectorType) -> Any:
    start = first_number(context, builder, signature.args[0], args[0])
    return builder.bitcast(builder.gep(start, [args[1]]), context.get_value_type(kind).as_pointer())


def _loader(width: int) -> Any:
    kind = _VectorType(width)
    return intrinsic(
        lambda _, array, offset: (
            kind(array, types.intp),
            lambda c, b, s, a: b.load(_address(c, b, s, a, kind), align=4),
        )
    )


load_at, load_half_at = _loader(LANES), _loader(HALF)


@intrinsic
def store_at(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=4)

    return types.void(array, types.intp, vector), emit


def emit_prefetch(builder: Any, address: Any, nearest: bool) -> None:
    """Into the nearest cache, or the second."""
    for_reading, level, of_data = _INT(0), _INT(3 if nearest else 2), _INT(1)
    _call(builder, "prefetch.p0", ir.VoidType(), address, for_reading, level, of_data)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Asks for a cache line without waiting for it. It is only a hint, so the offset may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, _address(context, builder, signature, args, _VectorType(HALF)), nearest=False)

    return types.void(array, types.intp), emit


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _mask(builder: Any, count: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES)))
    zeros = ir.Constant(numbers.type, None)
    first = builder.insert_element(zeros, builder.trunc(count, _INT), _INT(0))
    return builder.icmp_signed("<", numbers, builder.shuffle_vector(first, zeros, zeros))


@intrinsic
def load_some(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """The first `count` lanes. The others are zero, and their memory is not touched."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(context.get_value_type(_KIND), None)
        address, mask = _address(context, builder, signature, args, _KIND), _mask(builder, args[2])
        return _call(builder, f"masked.load.v{LANES}f32.p0", zeros.type, address, _INT(4), mask, zeros)

    return _KIND(array, types.intp, types.intp), emit


@intrinsic
def _store_masked(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _address(context, builder, signature, args, _KIND), _mask(builder, args[2])
        _call(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), args[3], address, _INT(4), mask)

    return types.void(array, types.intp, types.intp, vector), emit


@inlined
def store_some(array: Array, offset: int, count: int, vector: Vector) -> None:
    if count >= LANES:  # With AVX2, AMD's masked stores take many times as long.
        store_at(array, offset, vector)
    else:
        _store_masked(array, offset, count, vector)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, b, s, a: _call(b, f"sqrt.v{vector.width}f32", a[0].type, a[0])


@intrinsic
def _into_exponent(_: Any, vector: Any) -> Any:
    words = ir.VectorType(_INT, vector.width)
    shift = words([23] * vector.width)
    return vector(vector), lambda _, b, s, a: b.bitcast(b.shl(b.bitcast(a[0], words), shift), a[0].type)


@intrinsic
def _mantissa_and_exponent(_: Any, vector: Any) -> Any:
    """m and n such that a positive normal number is m·2ⁿ, with m between √½ and √2."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_INT, vector.width)
        bits, shift = builder.bitcast(args[0], words), words([23] * vector.width)
        n = builder.ashr(builder.sub(bits, words([_ROOT_HALF] * vector.width)), shift)
        m = builder.bitcast(builder.sub(bits, builder.shl(n, shift)), args[0].type)
        return context.make_tuple(builder, signature.return_type, [m, builder.sitofp(n, args[0].type)])

    return types.UniTuple(vector, 2)(vector), emit


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer to the numbers at that address."""
    return types.CPointer(types.float32)(address), lambda _, b, s, a: b.inttoptr(a[0], ir.FloatType().as_pointer())


@intrinsic
def keep(_: Any, arrays: Any) -> Any:
    """Does nothing. numba frees an array after its last use, and a use through its bare address does not count."""
    return types.void(arrays), lambda *_: None


@intrinsic
def float_mode(_: Any, new: Any) -> Any:
    """Sets how this thread treats subnormal numbers, and returns the mode to put back. It concerns x86 alone."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted = context.cast(builder, args[0], new, types.int32)
        if "+sse2" not in _FEATURES:
            return wanted
        slot = cgutils.alloca_once(builder, _INT)
        _call(builder, "x86.sse.stmxcsr", ir.VoidType(), slot)
        old = builder.load(slot)
        builder.store(wanted, slot)
        _call(builder, "x86.sse.ldmxcsr", ir.VoidType(), slot)
        return old

    return types.int32(new), emit


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: _VectorType) -> Any:
    if kind == wanted:
        return value
    empty = ir.Constant(context.get_value_type(wanted), None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), wanted.width), None))


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    kind = _VectorType(LANES)
    return kind(scalar), lambda context, builder, _, args: _as_vector(context, builder, args[0], scalar, kind)


def _elementwise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """An operation on two vectors, or on a vector and a scalar."""

    @intrinsic
    def operation(_: Any, x: Any, y: Any) -> Any:
        kind = x if isinstance(x, _VectorType) else y
        return kind(x, y), lambda c, b, _, a: emit(b, _as_vector(c, b, a[0], x, kind), _as_vector(c, b, a[1], y, kind))

    return operation


def _define(python_operator: Any, instruction: str) -> None:
    operation = _elementwise(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))

    @overload(python_operator, jit_options={"forceinline": True})
    def _(x: Any, y: Any) -> Any:
        def apply(x: Any, y: Any) -> Any:
            return operation(x, y)

        return apply if isinstance(x, _VectorType) or isinstance(y, _VectorType) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

# A NaN fails the comparison and so passes through, as in torch.clamp.
at_most = _elementwise(lambda b, x, limit: b.select(b.fcmp_ordered("<", limit, x), limit, x))
at_least = _elementwise(lambda b, x, limit: b.select(b.fcmp_ordered(">", limit, x), limit, x))


def _selection(comparison: str) -> Any:
    """select(x, y, yes, no) is `yes` in the lanes where the comparison of x with y holds. Scalars broadcast."""

    @intrinsic
    def select(_: Any, x: Any, y: Any, yes: Any, no: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            x, y, yes, no = (
                _as_vector(context, builder, *arg, _KIND) for arg in zip(args, signature.args, strict=True)
            )
            return builder.select(builder.fcmp_ordered(comparison, x, y), yes, no)

        return _KIND(x, y, yes, no), emit

    return select


if_equal, if_greater = _selection("=="), _selection(">")


@inlined
def load(rows: Array, row: int) -> Vector:
    return load_at(rows, row * LANES)


@inlined
def store(rows: Array, row: int, vector: Vector) -> None:
    store_at(rows, row * LANES, vector)


@inlined
def multiply_add(sums: tuple[Vector, ...], factors: tuple[Vector, ...], x: Vector) -> tuple[Vector, ...]:
    """Four sums at once, each with its own factor."""
    return sums[0] + factors[0] * x, sums[1] + factors[1] * x, sums[2] + factors[2] * x, sums[3] + factors[3] * x


@inlined
def _rational(x: Vector, k: float) -> Vector:
    """tanh(x/k) · k/_GAIN, by the best rational function of degrees 7 and 6. It is clamped where it reaches 1."""
    x = at_least(at_most(x, 7.25 * k), -7.25 * k)
    s, k2 = x * x, k * k
    odd = ((s + 587.8882953 * k2) * s + 31936.18964 * k2 * k2) * s + 259908.4467 * k2 * k2 * k2
    even = ((s + 149.4297122 * k2) * s + 3245.092302 * k2 * k2) * s + 7113.343599 * k2 * k2 * k2
    return x * odd / even


@inlined
def tanh(x: Vector) -> Vector:
    """Its relative error is below 2e-6."""
    return _rational(x, 1.0) * _GAIN


@inlined
def sigmoid(x: Vector) -> Vector:
    return _rational(x, 2.0) * (_GAIN / 4) + 0.5


@inlined
def exp(x: Vector) -> Vector:
    """2^n·e^r, with the whole n that leaves the smallest r. Its relative error is below 3e-7 for |x| ≤ 87."""
    x = at_least(at_most(x, 88.0), -88.0)
    rounded = x * 1.442695041 + _ROUNDING
    n = rounded - _ROUNDING
    r = x - n * 0.693359375 + n * 2.12194440e-4  # ln 2, in two parts.
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1) * r + 1
    return series * _into_exponent(rounded)


@inlined
def log(x: Vector) -> Vector:
    """For x from 1e-37 up, by the series of 2·atanh((m − 1)/(m + 1)). Its relative error is below 3e-7."""
    m, n = _mantissa_and_exponent(x)
    z = (m - 1) / (m + 1)
    s = z * z
    finite = ((((s * (2 / 9) + 2 / 7) * s + 2 / 5) * s + 2 / 3) * s + 2) * z + n * 0.69314718056
    return if_greater(np.inf, x, finite, x)


@allocating
def unset(shape: tuple[int, ...]) -> Array:
    """Room that begins on a cache line, so that no vector straddles two."""
    size = 1
    for length in shape:
        size *= length
    memory = np.empty(size + 16, np.float32)
    skip = -np.intp(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + size].reshape(shape)


@allocating
def aligned(shape: tuple[int, ...]) -> Array:
    """Zeros that begin on a cache line."""
    zeros = unset(shape)
    flat = zeros.reshape(zeros.size)  # Filling several axes takes a second to compile.
    flat.fill(0)
    return zeros


def threads() -> int:
    """The number of threads that torch uses, which the kernels then use too."""
    return _use_threads(torch.get_num_threads())


@functools.lru_cache(maxsize=1)
def _use_threads(count: int) -> int:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # Starting numba's pool resets the OpenMP thread count that both share.
    return count
