"""Adam's step as a function whose derivative takes one pass on a CPU. Autograd takes thirty."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.simd import Array, parallel
from metaopt.kernels.step_cpu import TINY, stepped

Step = Callable[..., tuple[Tensor, ...]]  # (x, g, m, v) → (x + factor·m/(√v + ε), m, v)


@parallel
def _backward(numbers: Array, g: Array, m: Array, v: Array, d_moved: Array, d_new_m: Array, d_new_v: Array,
              d_g: Array, d_m: Array, d_v: Array) -> None:  # fmt: skip
    """`m` and `v` are the new averages."""
    beta1, beta2, gain1, gain2, eps, factor = numbers
    for i in prange(len(g)):
        root = np.sqrt(v[i] + TINY)
        share = factor * d_moved[i] / (root + eps)
        d_mean, d_square = d_new_m[i] + share, d_new_v[i] - share * (m[i] / (root + eps)) / (root + root)
        d_g[i], d_m[i], d_v[i] = gain1 * d_mean + gain2 * (g[i] + g[i]) * d_square, beta1 * d_mean, beta2 * d_square


class FusedAdam(torch.autograd.Function):
    """`plain` is the same step in PyTorch, for higher derivatives."""

    @staticmethod
    def forward(ctx: Any, plain: Step, numbers: tuple[float, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        beta1, beta2, eps, factor = numbers
        ctx.plain, ctx.numbers = plain, np.array([beta1, beta2, 1 - beta1, 1 - beta2, eps, factor], np.float32)
        x, g, m, v = inputs
        moved, m, v = stepped(x, g, -factor, m, v, beta1, 1 - beta1, beta2, 1 - beta2, 1, 0, eps)
        ctx.save_for_backward(*inputs[1:], m, v)
        return moved, m, v

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        g, old_m, old_v, m, v = ctx.saved_tensors
        if torch.is_grad_enabled():
            _, pull_back = torch.func.vjp(partial(ctx.plain, torch.zeros_like(g)), g, old_m, old_v)[:2]
            return None, None, cotangents[0], *pull_back(cotangents)
        results = [np.empty(g.shape, np.float32) for _ in range(3)]
        simd.threads()
        _backward(ctx.numbers, *(x.numpy().ravel() for x in (g, m, v, *cotangents)), *(x.ravel() for x in results))
        return None, None, cotangents[0], *map(torch.from_numpy, results)
