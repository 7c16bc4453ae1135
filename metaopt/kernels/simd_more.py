"""Vectors that stop at the end of a row, square roots, and memory given by its address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metaopt.kernels.simd import LANES, _address, _VectorType

_KIND, _INT = _VectorType(LANES), ir.IntType(32)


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
def store_some(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _address(context, builder, signature, args, _KIND), _mask(builder, args[2])
        _call(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), args[3], address, _INT(4), mask)

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, b, s, a: _call(b, f"sqrt.v{vector.width}f32", a[0].type, a[0])


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer for `numba.carray`."""
    return types.CPointer(types.float32)(address), lambda _, b, s, a: b.inttoptr(a[0], ir.FloatType().as_pointer())
