"""Factors on the learning rate."""

import math
from typing import Literal

import torch
from torch import Tensor

from metaopt.arguments import Whole
from metaopt.optimizers.arithmetic import Value

Warmup = Whole | Literal["untuned_linear", "untuned_exponential"]
Decay = Literal["none", "linear", "quadratic", "cosine"]


def warmup(kind: Warmup, t: Tensor, beta2: Value) -> Tensor:
    """min(1, t/W) for a number of steps W, with t from 1, so that the first step is not lost.

    Ma & Yarats (2021) take the length from Adam's β2: W = 2/(1 − β2), or the factor 1 − exp(−(1 − β2)·t).
    """
    if kind == "untuned_exponential":
        return -torch.expm1((beta2 - 1) * t)
    return (t / (2 / (1 - beta2) if kind == "untuned_linear" else kind)).clamp(max=1)


def decay(kind: Decay, share: Value, progress: Tensor) -> Tensor:
    """Falls from 1 to 0 over the last `share` of a run, of which `progress` is done."""
    left = ((1 - progress) / share).clamp(0, 1)
    if kind == "cosine":
        return (1 - torch.cos(math.pi * left)) / 2
    return left if kind == "linear" else left.square()
