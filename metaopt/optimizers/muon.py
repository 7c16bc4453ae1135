"""Muon."""

import math
from fnmatch import fnmatchcase
from typing import ClassVar, Literal

import torch
from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.adam import Adam
from metaopt.optimizers.arithmetic import ema, plus_scaled, root, zeros
from metaopt.optimizers.base import Memory, Now, Rule, Scope, rule
from metaopt.optimizers.grouped import Partitioned


def orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of matrices [rows, R, C] close to 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / root(x.square().sum((1, 2), keepdim=True)).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


@rule("orthogonal_momentum")
class OrthogonalMomentum(Rule):
    """Muon's step for matrices. A convolution kernel counts as the matrix (outputs, rest)."""

    momentum: Decay = 0.95
    nesterov: bool = True
    scaling: Literal["match_adamw", "original"] = "match_adamw"

    couples: ClassVar[Scope] = "tensor"

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "m")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        m, layout = ema(memory["m"], now.grad, self.momentum), now.before.layout
        named = layout.unflatten(ema(m, now.grad, self.momentum) if self.nesterov else m)
        step = layout.flatten({name: self._scaled(orthogonalise(x.flatten(2))) for name, x in named.items()})
        return plus_scaled(now.params, -now.lr, step), {"m": m}

    def _scaled(self, x: Tensor) -> Tensor:
        _, outputs, inputs = x.shape
        return x * math.sqrt(max(1, outputs / inputs) if self.scaling == "original" else 0.04 * max(outputs, inputs))


@rule("muon")
class Muon(Partitioned):
    """Jordan et al. 2024: m ← μ·m + (1 − μ)·g; W ← W − η·s·orthogonalise(μ·m + (1 − μ)·g), for each matrix W.

    A few directions dominate a layer's gradient. Setting all singular values to about 1 lets the rest move too.
    Vectors, and tensors whose names match `adam_for` (the output layer, embeddings), take Adam's step instead.
    s = 0.2·√max(R, C) gives the step Adam's size, so one rate serves both. `scaling="original"` gives torch's default,
    s = √max(1, R/C). torch takes matrices alone, iterates in bfloat16, and decays weights by 0.1 by default.
    """

    lr: NonNegative = 1e-3
    momentum: Decay = 0.95
    nesterov: bool = True
    scaling: Literal["match_adamw", "original"] = "match_adamw"
    adam_for: tuple[str, ...] = ("*head.*", "fc.*", "classifier.*", "*embed*")

    couples: ClassVar[Scope] = "tensor"

    def parts(self, layout: Layout) -> dict[str, tuple[Rule, list[str]]]:
        matrices = [
            name
            for name, shape in layout.shapes.items()
            if len(shape) > 1 and not any(fnmatchcase(name, pattern) for pattern in self.adam_for)
        ]
        inner = _MATRIX_RULE.replace(momentum=self.momentum, nesterov=self.nesterov, scaling=self.scaling)
        return {"matrices": (inner, matrices), "rest": (_REST_RULE, [n for n in layout.shapes if n not in matrices])}


_MATRIX_RULE, _REST_RULE = OrthogonalMomentum(lr=1.0), Adam(lr=1.0)
