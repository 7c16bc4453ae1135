"""Gradient descent, plain and with momentum."""

from typing import cast

import torch
from torch import Tensor

from metaopt.arguments import Decay
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import plus_scaled, step_at_once, zeros
from metaopt.optimizers.base import Memory, Now, Rule, rule


@rule("sgd")
class SGD(Rule):
    """θ ← θ − η·g.

    One rate serves every direction, so the steepest one limits it and the flattest sets the time to converge.
    """

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        return plus_scaled(now.params, -now.lr, now.grad, self.in_place), memory


def descend(weights: list[Tensor], lr: float) -> None:
    """SGD's step on a model's own tensors. It needs no state, and laying them out in rows would take longer than it."""
    if moving := [weight for weight in weights if weight.grad is not None]:
        torch._foreach_add_(moving, [cast(Tensor, weight.grad) for weight in moving], alpha=-float(lr))


@rule("momentum")
class Momentum(Rule):
    """The heavy ball (Polyak 1964): b ← μ·b + g; θ ← θ − η·b.

    Gradients that agree add up, to at most 1/(1 − μ) times their size, and those that alternate cancel. Papers put η
    inside b. That differs from this form, which is torch's, only when η changes.
    """

    momentum: Decay = 0.9

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "velocity")

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        m = memory["velocity"], self.momentum, 1.0
        if self.in_place and step_at_once(now.params, now.grad, now.lr, m, mix=self._mix()):
            return now.params, memory
        if self.in_place and not isinstance(self.momentum, Tensor):
            velocity = torch.add(now.grad, memory["velocity"], alpha=self.momentum, out=memory["velocity"])
        else:
            velocity = plus_scaled(now.grad, self.momentum, memory["velocity"])
        direction = self.direction(now.grad, velocity)
        return plus_scaled(now.params, -now.lr, direction, self.in_place), {"velocity": velocity}

    def direction(self, grad: Tensor, velocity: Tensor) -> Tensor:
        return velocity

    def _mix(self) -> tuple[float, float]:
        return 1.0, 0.0


@rule("nesterov")
class Nesterov(Momentum):
    """Nesterov's accelerated gradient (Sutskever et al. 2013): b ← μ·b + g; θ ← θ − η·(g + μ·b).

    It takes the gradient where the momentum is about to lead, and so brakes sooner. As in torch, θ is that look-ahead
    point; the textbook's θ lies one momentum step behind it.
    """

    def direction(self, grad: Tensor, velocity: Tensor) -> Tensor:
        return plus_scaled(grad, self.momentum, velocity)

    def _mix(self) -> tuple[float, float]:
        return self.momentum, 1.0
