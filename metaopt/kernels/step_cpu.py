"""A step of a rule that keeps averages, in one pass over the weights on a CPU. torch takes up to seven."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import prange
from torch import Tensor

from metaopt.kernels import simd
from metaopt.kernels.simd import FLUSHING, LANES, Array, compiled, float_mode, load_some, parallel, sqrt, store_some

TINY = np.finfo(np.float32).tiny
_ABSENT = np.empty((0, 0), np.float32)


@compiled
def _span(
    numbers: Array, rate: float, grad: Array, old: Sequence[Array], new: Sequence[Array], first: int, end: int
) -> None:
    (params, m, v), (new_params, new_m, new_v) = old, new
    keep_m, gain_m, keep_v, gain_v, of_m, of_grad, eps = numbers
    mode = float_mode(FLUSHING)
    for at in range(first, end, LANES):
        count = min(LANES, end - at)
        g = direction = load_some(grad, at, count)
        if len(m):
            mean = keep_m * load_some(m, at, count) + gain_m * g
            store_some(new_m, at, count, mean)
            direction = of_m * mean + of_grad * g if of_grad else mean
        if len(v):
            square = keep_v * load_some(v, at, count) + gain_v * g * g
            store_some(new_v, at, count, square)
            direction = direction / (sqrt(square + TINY) + eps)
        store_some(new_params, at, count, load_some(params, at, count) - rate * direction)
    float_mode(mode)


@parallel
def _rows(numbers: Array, rates: Array, grad: Array, params: Array, m: Array, v: Array,
          new_params: Array, new_m: Array, new_v: Array, parts: int) -> None:  # fmt: skip
    rows, size = params.shape
    for job in prange(rows * parts):
        first, end = np.intp(job) * size // parts, (np.intp(job) + 1) * size // parts
        _span(
            numbers,
            rates[np.intp(job) // parts % len(rates)],
            grad,
            (params, m, v),
            (new_params, new_m, new_v),
            first,
            end,
        )


def step(params: Tensor, grad: Tensor, lr: Tensor | float, m: Tensor | None, v: Tensor | None, *numbers: float) -> None:
    """As `arithmetic.step_at_once`. The tensors are contiguous, and `lr` has one rate or one for each row."""
    rates = lr.numpy(force=True).astype(np.float32).ravel() if isinstance(lr, Tensor) else np.array([lr], np.float32)
    arrays = [_ABSENT if x is None else x.numpy(force=True) for x in (grad, params, m, v)]
    _rows(np.array(numbers, np.float32), rates, *arrays, *arrays[1:], simd.threads())
    torch.autograd.graph.increment_version(params)  # So that autograd notices if it still needed the old weights.


def stepped(params: Tensor, grad: Tensor, lr: float, m: Tensor, v: Tensor, *numbers: float) -> tuple[Tensor, ...]:
    """As `step`, but the new weights and averages are tensors of their own."""
    results = [np.empty(params.shape, np.float32) for _ in range(3)]
    arrays = (x.contiguous().numpy(force=True) for x in (grad, params, m, v))
    _rows(np.array(numbers, np.float32), np.array([lr], np.float32), *arrays, *results, simd.threads())
    return tuple(map(torch.from_numpy, results))
