"""Small operations that rules share. A hyperparameter is a float, or a tensor when it is tuned or learned."""

import math
from typing import Any

import torch
from torch import Tensor

from metaopt.kernels.backend import cpu_kernel, fusing_on_cpu

Value = Any  # float | Tensor
Average = tuple[Any, Value, Value]  # x or None, with the factors of x ← keep·x + gain·(what it averages).

FEWEST_FUSED = 2**13  # Weights. Fewer do not repay loading a kernel.
_NO_AVERAGE = None, 0.0, 0.0


def is_set(value: Value) -> bool:
    return isinstance(value, Tensor) or value != 0


def zeros(like: Tensor, *names: str) -> dict[str, Tensor]:
    return {name: torch.zeros_like(like) for name in names}


def plus_scaled(x: Tensor, factor: Value, y: Tensor, in_place: bool = False) -> Tensor:
    """x + factor·y, in one pass."""
    if isinstance(factor, Tensor):
        return x.addcmul_(factor, y) if in_place else torch.addcmul(x, factor, y)
    return x.add_(y, alpha=factor) if in_place else x.add(y, alpha=factor)


def plus_ratio(x: Tensor, factor: Value, y: Tensor, z: Tensor, in_place: bool = False) -> Tensor:
    """x + factor·y/z, in one pass if the factor is a float."""
    if isinstance(factor, Tensor):
        return plus_scaled(x, factor, y / z, in_place)
    return x.addcdiv_(y, z, value=factor) if in_place else x.addcdiv(y, z, value=factor)


def ema(average: Tensor, x: Tensor, beta: Value, in_place: bool = False) -> Tensor:
    """β·average + (1 − β)·x."""
    return average.lerp_(x, 1 - beta) if in_place else average.lerp(x, 1 - beta)


def ema_of_square(average: Tensor, x: Tensor, beta: Value, in_place: bool = False) -> Tensor:
    """β·average + (1 − β)·x², with no temporary if β is a float."""
    if isinstance(beta, Tensor):
        return ema(average, x * x, beta)
    return (average.mul_(beta) if in_place else average * beta).addcmul_(x, x, value=1 - beta)


def step_at_once(
    params: Tensor,
    grad: Tensor,
    lr: Value,
    m: Average = _NO_AVERAGE,
    v: Average = _NO_AVERAGE,
    mix: tuple[Value, Value] = (1.0, 0.0),
    eps: Value = 0.0,
) -> bool:
    """Takes a whole step in place if a kernel can, and says whether it did.

    m averages g, and v averages g². Then θ ← θ − η·d/(√v + ε), where d mixes m and g. Without m, d is g, and without v
    nothing divides it.
    """
    numbers = *m[1:], *v[1:], *mix, eps
    if params.numel() < FEWEST_FUSED or not fusing_on_cpu(params) or any(isinstance(x, Tensor) for x in numbers):
        return False
    if isinstance(lr, Tensor) and lr.shape not in ((), (params.shape[0], 1)):
        return False
    for x in params, grad, m[0], v[0]:
        if not (x is None or (type(x) is Tensor and x.is_contiguous() and x.shape == params.shape)):
            return False
    cpu_kernel("step").step(params, grad, lr, m[0], v[0], *numbers)
    return True


def root(x: Tensor) -> Tensor:
    """The square root, kept off an exact 0. There its derivative turns meta-gradients into NaN, and MKL is slow."""
    return (x + torch.finfo(x.dtype).tiny).sqrt_()


def root_plus(x: Tensor, eps: Value) -> Tensor:
    """√x + ε, with one new tensor on a CPU if no derivative needs the root."""
    if x.requires_grad or isinstance(eps, Tensor) or not fusing_on_cpu(x):
        return root(x) + eps
    # On AMD's CPUs, these two passes take less time than MKL's one root.
    return x.rsqrt().reciprocal_().add_(max(eps, torch.finfo(x.dtype).tiny ** 0.5))


def filled(beta: Value, t: Value) -> Value:
    """1 − β^t: the weight that an average from 0 has gathered in t steps. `expm1` keeps float32 accurate."""
    log = beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
    exponent = t * log
    return -(exponent.expm1() if isinstance(exponent, Tensor) else math.expm1(exponent))
