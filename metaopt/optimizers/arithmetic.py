"""Small operations that rules share. A hyperparameter is a float, or a tensor when it is tuned or learned."""

import math
from typing import Any

import torch
from torch import Tensor

Value = Any  # float | Tensor


def is_set(value: Value) -> bool:
    return isinstance(value, Tensor) or value != 0


def zeros(like: Tensor, *names: str) -> dict[str, Tensor]:
    return {name: torch.zeros_like(like) for name in names}


def plus_scaled(x: Tensor, factor: Value, y: Tensor) -> Tensor:
    """x + factor·y, in one pass."""
    return torch.addcmul(x, factor, y) if isinstance(factor, Tensor) else x.add(y, alpha=factor)


def ema(average: Tensor, x: Tensor, beta: Value) -> Tensor:
    """β·average + (1 − β)·x."""
    return average.lerp(x, 1 - beta)


def root(x: Tensor) -> Tensor:
    """The square root. Its derivative stays finite at 0, where a plain one turns meta-gradients into NaN."""
    return (x + torch.finfo(x.dtype).tiny if x.requires_grad else x).sqrt()


def filled(beta: Value, t: Tensor) -> Tensor:
    """1 − β^t: the weight that an average from 0 has gathered in t steps. `expm1` keeps float32 accurate."""
    log = beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
    return -torch.expm1(t * log)
