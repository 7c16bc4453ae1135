"""Adadelta."""

from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import ema_of_square, plus_scaled, zeros
from metaopt.optimizers.base import Memory, Now, Rule, rule


@rule("adadelta")
class Adadelta(Rule):
    """Zeiler 2012: v ← ρ·v + (1 − ρ)·g²; d = g·√(u + ε)/√(v + ε); θ ← θ − η·d; u ← ρ·u + (1 − ρ)·d².

    RMSprop's step has no unit. Multiplying by the size of past steps gives it the unit of θ, as Newton's step has.
    ε sets the first step, about √(ε/(1 − ρ)). The paper has no η; torch adds it.
    """

    lr: NonNegative = 1.0
    rho: Decay = 0.9
    eps: NonNegative = 1e-6

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "squares", "steps")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        squares = ema_of_square(memory["squares"], now.grad, self.rho, self.in_place)
        scale = (squares + self.eps).div_(memory["steps"] + self.eps).rsqrt_()
        step = scale.mul_(now.grad) if self.in_place else scale * now.grad
        steps = ema_of_square(memory["steps"], step, self.rho, self.in_place)
        return plus_scaled(now.params, -now.lr, step, self.in_place), {"squares": squares, "steps": steps}
