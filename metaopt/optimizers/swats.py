"""Rules that start as Adam and switch to SGD."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from metaopt.arguments import Count, Decay, NonNegative, Positive
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.adam import Moments
from metaopt.optimizers.arithmetic import ema, filled, plus_scaled, root, zeros
from metaopt.optimizers.base import Memory, Now, Scope, State, rule


class Switching(Moments):
    """Adam's step p, until `rate` (Λ) is set. From then on: b ← β1·b + g; θ ← θ − (1 − β1)·Λ·b.

    The switch follows the schedule of η: Λ is kept as a multiple of η.
    """

    thresholds = ("tolerance", "cap")

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "m", "v", "velocity")

    def steps(self, now: Now, memory: Memory) -> tuple[Tensor, Tensor, Memory]:
        """The new weights, Adam's step at η = 1, and the new averages."""
        m, v = self.moments(now.grad, memory)
        adam = -filled(self.beta2, now.t).sqrt() / filled(self.beta1, now.t) * m / (root(v) + self.eps)
        switched = memory["rate"] > 0
        velocity = plus_scaled(now.grad, self.beta1, memory["velocity"]) * switched
        step = torch.where(switched, (self.beta1 - 1) * memory["rate"] * velocity, adam)
        return plus_scaled(now.params, now.lr, step), adam, {"m": m, "v": v, "velocity": velocity}


@rule("swats")
class SWATS(Switching):
    """Keskar & Socher 2017: Adam for its fast start, then SGD with momentum at a rate that Adam reveals.

    γ = pᵀp/(−pᵀg) is the SGD rate whose step, projected on Adam's step p, equals p. Once γ meets its own corrected
    average λ̂, the rule switches for good, with Λ = λ̂. The products run over the whole model; popular packages take
    them per tensor. The paper's test, |λ̂ − γ| < 1e-9, hardly ever passes in a short run, so by default it is
    |λ̂ − γ| < tolerance·λ̂. `relative=False, tolerance=1e-9` gives the paper's. λ̂ must be positive.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-9
    tolerance: NonNegative = 1e-3
    relative: bool = True

    couples: ClassVar[Scope] = "model"

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return super().remember(params, layout) | zeros(params[:, :1], "average", "rate", "switch_step", "switch_rate")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        params, adam, new = self.steps(now, memory)
        descent = -(adam * now.grad).sum(1, keepdim=True)
        watching = (descent != 0) & (memory["rate"] == 0)
        gamma = (adam * adam).sum(1, keepdim=True) / descent.where(watching, 1)
        average = torch.where(watching, ema(memory["average"], gamma, self.beta2), memory["average"])
        estimate = average / filled(self.beta2, now.t)
        gap = (estimate - gamma).abs()
        close = gap < self.tolerance * estimate if self.relative else gap * now.lr < self.tolerance
        switch = watching & close & (estimate > 0) & (now.t > 1)
        found = {"rate": estimate, "switch_step": now.t, "switch_rate": estimate * now.lr}
        return params, new | {"average": average} | {key: x.where(switch, memory[key]) for key, x in found.items()}

    def observe(self, state: State) -> dict[str, Tensor]:
        switched = state.memory["rate"][:, 0] > 0
        found = {key: state.memory[key][:, 0].where(switched, math.nan) for key in ("switch_step", "switch_rate")}
        return found | {"switched": switched.to(state.params.dtype)}


@rule("local_swats")
class LocalSWATS(Switching):
    """SWATS in which each weight switches by itself. No paper defines it.

    One weight's ratio −p/g explodes whenever g is near 0, so A = EMA(p²) and B = EMA(−p·g) are averaged apart. Every
    `check_every` steps L = A/B is read, and the weight switches, with Λ = L, if L has moved by less than
    tolerance·L since the last check. `cap` keeps rarely active weights on Adam: L may be at most that many times its
    tensor's ΣA/ΣB. A tolerance of 0 gives Adam.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-9
    tolerance: NonNegative = 0.02
    check_every: Count = 50
    cap: Positive = 10.0

    couples: ClassVar[Scope] = "tensor"

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return super().remember(params, layout) | zeros(params, "length", "descent", "checked", "rate")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        params, adam, new = self.steps(now, memory)
        length = ema(memory["length"], adam * adam, self.beta2)
        descent = ema(memory["descent"], -adam * now.grad, self.beta2)
        ratio, sizes = _ratio(length, descent), now.before.layout.sizes
        tensors = zip(length.split(sizes, 1), descent.split(sizes, 1), strict=True)
        typical = torch.cat(
            [_ratio(a.sum(1, keepdim=True), b.sum(1, keepdim=True)).expand_as(a) for a, b in tensors], 1
        )
        checking = (now.before.step + 1) % self.check_every == 0
        steady = (ratio - memory["checked"]).abs() < self.tolerance * ratio
        switch = checking & steady & (ratio <= self.cap * typical) & (memory["rate"] == 0)
        checked, rate = ratio.where(checking, memory["checked"]), ratio.where(switch, memory["rate"])
        return params, new | {"length": length, "descent": descent, "checked": checked, "rate": rate}

    def observe(self, state: State) -> dict[str, Tensor]:
        return {"switched": (state.memory["rate"] > 0).to(state.params.dtype).mean(1)}


def _ratio(length: Tensor, descent: Tensor) -> Tensor:
    return length / descent.where(descent > 0, math.inf)
