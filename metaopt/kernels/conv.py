"""A grouped 3×3 convolution whose derivatives of every order are three first-order kernels.

⟨conv(maps, filters), outputs⟩ is linear in each of its three operands. Its gradient in one is the convolution, in the
others the two backward kernels, and the derivative of any of these is again one of the three. torch's own double
backward recasts the filters' gradient as a convolution with a map-sized kernel, which is many times slower.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaopt.kernels import conv_cpu
from metaopt.kernels.backend import fusing


class _Geometry(NamedTuple):
    maps: torch.Size
    filters: torch.Size
    stride: int


def convolve(maps: Tensor, filters: Tensor, stride: int) -> Tensor:
    """Maps are [images, groups·channels, height, width], and are padded by one."""
    filters = filters.to(maps.dtype)
    if not fusing():
        return torch.conv2d(maps, _channels_last(filters), None, stride, 1, groups=maps.shape[1] // filters.shape[1])
    return _Gradient.apply(_Geometry(maps.shape, filters.shape, stride), maps, filters, None)


def _channels_last(operand: Tensor | None) -> Any:
    return None if operand is None else operand.contiguous(memory_format=torch.channels_last)


def _gradient(geometry: _Geometry, *operands: Any) -> Tensor:
    """The gradient in the operand that is None."""
    if conv_cpu.takes(*geometry, *operands):
        return conv_cpu.gradient(*geometry, *operands)
    maps, filters, outputs = map(_channels_last, operands)
    settings = [geometry.stride] * 2, [1, 1], [1, 1], False, [0, 0], geometry.maps[1] // geometry.filters[1]
    if outputs is None:
        return torch.convolution(maps, filters, None, *settings)
    wanted = [maps is None, filters is None, False]
    maps, filters = (
        torch.empty(shape, dtype=outputs.dtype, device=outputs.device, memory_format=torch.channels_last)
        if x is None
        else x
        for x, shape in ((maps, geometry.maps), (filters, geometry.filters))
    )
    return torch.ops.aten.convolution_backward(outputs, maps, filters, None, *settings, wanted)[wanted.index(True)]


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, geometry: _Geometry, *operands: Any) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(*operands)
        return _gradient(geometry, *operands)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        operands = [cotangent if x is None else x for x in ctx.saved_tensors]
        gradient = _Gradient.apply if torch.is_grad_enabled() else _gradient
        return None, *(
            gradient(ctx.geometry, *operands[:i], None, *operands[i + 1 :]) if needed else None
            for i, needed in enumerate(ctx.needs_input_grad[1:])
        )
