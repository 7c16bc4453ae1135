"""A network's first block on a CPU, without its full-size map.

The batch statistics of a convolution follow from those of its input patches, so batch norm folds into the filters
beforehand. Once the ReLU and the pooling have made their choices, the block is linear in those filters.
"""

import math
from typing import Any

import torch
from torch import Tensor

from metaopt.kernels import conv_stem_cpu as loops
from metaopt.kernels import simd
from metaopt.kernels.conv_simd import as_array


class Stem:
    """Images [problems, B, height, width, channels], for filters [rows, count, 3·3·channels] to run over."""

    def __init__(self, images: Tensor) -> None:
        self.problems, self.batch, self.height, self.width, channels = images.shape
        self.depth = 9 * channels + 1
        shape = self.problems * self.batch, self.height + 2, self.width + 2, channels
        memory = torch.zeros(math.prod(shape) + simd.LANES, dtype=torch.float32)  # The last vector reads past the end.
        padded = memory[: -simd.LANES].view(shape)
        padded[:, 1:-1, 1:-1] = images.flatten(0, 1)
        self.padded = as_array(padded)
        simd.threads()

    def moments(self, filters: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance [rows, count] of the convolution, in float64 because its terms nearly cancel."""
        sums = self.band_sums(self.problems, loops.PATCH)
        loops.patch_products(self.padded, as_array(sums.flatten(0, 1)))
        products = sums.sum(1, dtype=torch.float64)[:, : self.depth, : self.depth - 1] / (
            self.batch * self.height * self.width
        )
        mean = products[:, -1:]
        covariance = products[:, :-1] - mean.mT * mean
        precise = filters.double().reshape(self.problems, -1, self.depth - 1)
        moments = (precise * mean).sum(-1), (precise @ covariance * precise).sum(-1).clamp(min=0)
        return moments[0].float().view(len(filters), -1), moments[1].float().view(len(filters), -1)

    def __call__(self, filters: Tensor, biases: Tensor, dtype: torch.dtype) -> Tensor:
        """Convolution, ReLU and pooling: [B, height / 2, width / 2, rows·count]."""
        choices = torch.empty(self.batch, self.height // 2, self.width // 2, biases.numel(), dtype=torch.uint8)
        return _Apply.apply(torch.cat([filters.mT, biases[:, None]], 1), self, choices, dtype, True)

    def band_sums(self, rows: int, count: int) -> Tensor:
        return torch.zeros(rows, self.batch * loops.BANDS, 4 * math.ceil(self.depth / 4), count, dtype=torch.float32)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filters: Tensor, stem: Stem, choices: Tensor, dtype: torch.dtype, choose: bool) -> Tensor:
        ctx.constants = stem, choices, len(filters)
        out = torch.empty(choices.shape, dtype=dtype)
        loops.stem(stem.padded, as_array(filters), choose, as_array(choices), as_array(out))
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _Transposed.apply(cotangent, *ctx.constants), None, None, None, None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, stem: Stem, choices: Tensor, rows: int) -> Tensor:
        ctx.constants = stem, choices, pooled.dtype
        sums = stem.band_sums(rows, pooled.shape[-1] // rows)
        loops.stem_transposed(stem.padded, as_array(pooled), as_array(choices), as_array(sums))
        return sums.sum(1)[:, : stem.depth]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _Apply.apply(cotangent, *ctx.constants, False), None, None, None
