"""`coordinatewise_lstm.log_and_sign` and its derivative on a CPU, each in one pass. torch takes six for either."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.simd import LANES, Array, at_least, at_most, if_greater, load_some, log, store_some


@simd.cached
def _forward(numbers: Array, p: float, both: Array) -> None:
    count, least, gain = len(numbers), math.exp(-p), math.exp(p)
    for at in range(0, count, LANES):
        x = load_some(numbers, at, min(LANES, count - at))
        store_some(both, at, count - at, log(at_least(at_least(x, 0 - x), least)) / p)
        store_some(both, count + at, count - at, at_least(at_most(x * gain, 1), -1))


@simd.cached
def _backward(numbers: Array, p: float, d_both: Array, out: Array) -> None:
    count, least, gain = len(numbers), math.exp(-p), math.exp(p)
    for at in range(0, count, LANES):
        some = min(LANES, count - at)
        x, d_size, d_sign = (
            load_some(numbers, at, some),
            load_some(d_both, at, some),
            load_some(d_both, count + at, some),
        )
        store_some(out, at, some, if_greater(least, at_least(x, 0 - x), d_sign * gain, d_size / (x * p)))


def _flat(x: Tensor) -> Array:
    return x.numpy().ravel()


def log_and_sign(x: Tensor, p: float) -> Tensor:
    both = x.new_empty(2, *x.shape)
    _forward(_flat(x), float(p), _flat(both))
    return both


class LogAndSign(torch.autograd.Function):
    """`plain` is the same in PyTorch, for higher derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, plain: Callable[[Tensor, float], Tensor]) -> Tensor:
        ctx.p, ctx.plain = p, plain
        ctx.save_for_backward(x)
        return log_and_sign(x, p)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch.autograd.grad(ctx.plain(x, ctx.p), x, cotangent, create_graph=True)[0], None, None
        out = x.new_empty(x.shape)
        _backward(_flat(x), float(ctx.p), _flat(cotangent), _flat(out))
        return out, None, None
