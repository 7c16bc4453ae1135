"""Max-pooling and the sums that batch norm needs, in one pass over a map, differentiable to any order.

Batch norm is monotone in each channel, so a map can be pooled first and normalised at a quarter of the size.
"""

from typing import Any

import torch
from torch import Tensor

from metaopt.kernels import conv_cpu, simd
from metaopt.kernels.conv_simd import as_array


def summarise(maps: Tensor, signs: Tensor, pool: bool) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Maps [images, height, width, channels], pooled if asked by the largest of signs·maps; their mean and variance."""
    images, height, width, channels = maps.shape
    choices = torch.empty(images, height // 2 if pool else 0, width // 2, channels, dtype=torch.uint8)
    pooled, sums = _Summarise.apply(maps, None, choices, signs)
    mean, square = sums / (images * height * width)
    return pooled if pool else maps, (mean, torch.addcmul(square, mean, mean, value=-1).clamp(min=0))


class _Summarise(torch.autograd.Function):
    """The chosen values, and [Σ maps, Σ maps·others]. Others default to the maps. Signs, if any, fill the choices."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, others: Tensor | None, choices: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(maps, others, choices)
        pooled = torch.empty(choices.shape, dtype=torch.float32)
        sums = torch.zeros(len(maps) * conv_cpu.BANDS, 2, maps.shape[-1], dtype=torch.float32)
        simd.threads()
        conv_cpu.summarise(*map(as_array, (maps, maps if others is None else others, signs, choices, pooled, sums)))
        return pooled, sums.sum(0)

    @staticmethod
    def backward(ctx: Any, pooled: Tensor, line: Tensor) -> tuple[Tensor | None, ...]:
        maps, others, choices = ctx.saved_tensors
        if others is None:
            return _Spread.apply(pooled, line * line.new_tensor([[1], [2]]), maps, choices), None, None, None
        return _Spread.apply(pooled, line, others, choices), line[1] * maps, None, None


class _Spread(torch.autograd.Function):
    """The pooled values put back where they were chosen, plus line[0] + line[1]·maps."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, line: Tensor, maps: Tensor, choices: Tensor) -> Tensor:
        ctx.save_for_backward(line, maps, choices)
        out = maps.new_empty(maps.shape)
        conv_cpu.spread(*map(as_array, (pooled, choices, line, maps, out)))
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        line, maps, choices = ctx.saved_tensors
        pooled, sums = _Summarise.apply(cotangent, maps, choices, line.new_empty(0))
        return pooled, sums, line[1].to(cotangent.dtype) * cotangent, None
