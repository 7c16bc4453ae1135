"""Vectors of channels: memory that holds bfloat16 or bytes, and the choices of a ReLU and max-pooling."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from metaopt.kernels.simd import LANES, Array, Vector, _VectorType, if_equal, if_greater, inlined

Window = tuple[Vector, ...]  # The corners of 2×2 pixels.
_DEAD = 4
_VECTOR = _VectorType(LANES)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


def as_array(tensor: Tensor) -> Array:
    """The tensor's values in row-major order. numpy has no bfloat16, so its bits travel as uint16."""
    tensor = (tensor.detach() if torch.is_grad_enabled() else tensor).contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _pointer(context: Any, builder: Any, array: Any, args: Any) -> Any:
    start = context.make_array(array)(context, builder, args[0]).data
    stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
    return builder.bitcast(builder.gep(start, [args[1]]), stored.as_pointer())


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


@intrinsic
def read(_: Any, array: Any, offset: Any) -> Any:
    """A float32 vector from an array of float32, bfloat16 or uint8."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored = builder.load(_pointer(context, builder, array, args), align=1)
        if array.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _words(16)), _FLOATS)
        return builder.uitofp(stored, _FLOATS) if array.dtype == types.uint8 else stored

    return _VECTOR(array, types.intp), emit


@intrinsic
def write(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer, value = _pointer(context, builder, array, args), args[2]
        if array.dtype == types.uint16:
            rounded = builder.add(builder.bitcast(value, _WORDS), _words(0x8000))
            value = builder.trunc(builder.lshr(rounded, _words(16)), pointer.type.pointee)
        elif array.dtype == types.uint8:
            value = builder.trunc(builder.fptosi(value, _WORDS), pointer.type.pointee)
        builder.store(value, pointer, align=1)

    return types.void(array, types.intp, vector), emit


@inlined
def offset(maps: Array, image: int, y: int, x: int, channel: int) -> int:
    _, height, width, channels = maps.shape
    return ((image * height + y) * width + x) * channels + channel


@inlined
def _largest(window: Window) -> Vector:
    """The corner of the largest value; the first among equals, as in torch."""
    upper, lower = (
        if_greater(window[1], window[0], window[1], window[0]),
        if_greater(window[3], window[2], window[3], window[2]),
    )
    return if_greater(lower, upper, if_greater(window[3], window[2], 3, 2), if_greater(window[1], window[0], 1, 0))


@inlined
def _pick(window: Window, choice: Vector) -> Vector:
    lower = if_equal(choice, 2, window[2], if_equal(choice, 3, window[3], 0))
    return if_equal(choice, 0, window[0], if_equal(choice, 1, window[1], lower))


@inlined
def chosen(window: Window, choose: bool, choices: Array, at: int) -> Vector:
    """The corner that `choices` name. With `choose` they are made first: the largest, or none if it is not positive."""
    if not choose:
        return _pick(window, read(choices, at))
    choice = _largest(window)
    value = _pick(window, choice)
    write(choices, at, if_greater(value, 0, choice, _DEAD))
    return if_greater(0, value, 0, value)
