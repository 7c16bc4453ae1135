"""Adam and AdamW."""

from functools import partial

import torch
from torch import Tensor

from metaopt.arguments import Decay, NonNegative
from metaopt.kernels.backend import cpu_kernel, fusing_on_cpu
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import (
    FEWEST_FUSED,
    Value,
    ema,
    ema_of_square,
    filled,
    plus_ratio,
    plus_scaled,
    root_plus,
    step_at_once,
    zeros,
)
from metaopt.optimizers.base import Memory, Now, Rule, rule


class Moments(Rule):
    """The base of rules that keep Adam's averages: m of the gradient and v of its square."""

    beta1: float
    beta2: float
    eps: float

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return zeros(params, "m", "v")

    def moments(self, grad: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        m = ema(memory["m"], grad, self.beta1, self.in_place)
        return m, ema_of_square(memory["v"], grad, self.beta2, self.in_place)


@rule("adam")
class Adam(Moments):
    """Kingma & Ba 2015: m ← β1·m + (1 − β1)·g; v ← β2·v + (1 − β2)·g²; θ ← θ − η·m̂/(√v̂ + ε).

    Momentum over RMSprop: each weight moves about η a step, whatever its gradient's scale. Both averages start at 0,
    so m̂ = m/(1 − β1^t) and v̂ = v/(1 − β2^t) correct them. Without `bias_correction`, early steps are up to 6.6 times
    too long. TensorFlow adds ε to √v rather than √v̂; this is torch's form.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8
    bias_correction: bool = True

    def shrink(self, params: Tensor, lr: Value) -> Tensor:
        return params.mul_(1 - lr * self.weight_decay) if self.in_place else super().shrink(params, lr)

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        lr, eps = now.lr, self.eps
        if self.bias_correction:  # Correcting η and ε instead of m and v saves two passes over the weights.
            t = now.plain_t
            correction = filled(self.beta2, t) ** 0.5
            lr, eps = correction * lr / filled(self.beta1, t), correction * eps
        if self.in_place:
            averages = (memory["m"], self.beta1, 1 - self.beta1), (memory["v"], self.beta2, 1 - self.beta2)
            if step_at_once(now.params, now.grad, lr, *averages, eps=eps):
                return now.params, memory
        inputs = now.grad, memory["m"], memory["v"]
        if not self._fuses(now.params, *inputs, eps=eps):
            params, m, v = self._step(eps, -lr, now.params, *inputs)
        elif isinstance(lr, Tensor):  # Autograd takes the rate's derivative.
            ratio, m, v = self._fused(eps, 1.0, torch.zeros_like(now.params), *inputs)
            params = plus_scaled(now.params, -lr, ratio)
        else:
            params, m, v = self._fused(eps, -lr, now.params, *inputs)
        return params, {"m": m, "v": v}

    def _step(self, eps: Value, factor: Value, x: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m, v = self.moments(grad, {"m": m, "v": v})
        return plus_ratio(x, factor, m, root_plus(v, eps), self.in_place), m, v

    def _fuses(self, params: Tensor, *others: Tensor, eps: Value) -> bool:
        if self.in_place or params.numel() < FEWEST_FUSED or type(self).moments is not Moments.moments:
            return False
        plain = not any(isinstance(x, Tensor) for x in (self.beta1, self.beta2, eps))
        alike = all((x.shape, x.dtype) == (params.shape, params.dtype) for x in others)
        return plain and alike and fusing_on_cpu(params)

    def _fused(self, eps: float, factor: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        numbers = self.beta1, self.beta2, eps, factor
        return cpu_kernel("adam").FusedAdam.apply(partial(self._step, eps, factor), numbers, *inputs)


@rule("adamw")
class AdamW(Adam):
    """Loshchilov & Hutter 2019: θ ← (1 − η·λ)·θ, then Adam's step.

    Adam divides an L2 penalty by √v̂, so weights with large gradients hardly decay. Here all decay alike. As in torch,
    λ is multiplied by η; the paper's is multiplied by the schedule alone.
    """

    weight_decay: NonNegative = 0.01
