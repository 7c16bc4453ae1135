"""Schedule-Free AdamW."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from metaopt.arguments import Decay, NonNegative, Positive
from metaopt.optimizees.layout import Layout
from metaopt.optimizers.arithmetic import Value, ema, filled, plus_scaled, root
from metaopt.optimizers.base import Memory, Now, Rule, State, rule


@rule("schedule_free")
class ScheduleFree(Rule):
    """Defazio et al. 2024: z ← z − η·(g/(√v̂ + ε) + λ·y); x ← (1 − c)·x + c·z; y = (1 − β1)·z + β1·x.

    z runs at a constant rate and x is its average, with c = η_t²/Σ η². Averaging does what a decaying rate would,
    without knowing when the run ends. Gradients are taken at y, the `params`; the `solution` is x. Batch-norm
    statistics belong to y, so recompute them at x. torch.optim does not have it.
    """

    lr: NonNegative = 0.0025
    beta1: Annotated[Positive, Field(lt=1)] = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8

    def remember(self, params: Tensor, layout: Layout) -> Memory:
        return {"z": params.clone(), "v": torch.zeros_like(params), "weight": torch.zeros_like(params[:, :1])}

    def shrink(self, params: Tensor, lr: Value) -> Tensor:
        return params  # Weight decay acts on z, in `update`.

    def update(self, now: Now, memory: Memory) -> tuple[Tensor, Memory]:
        v = ema(memory["v"], now.grad * now.grad, self.beta2)
        direction = now.grad / (root(v / filled(self.beta2, now.t)) + self.eps)
        z = plus_scaled(memory["z"], -now.lr, plus_scaled(direction, self.weight_decay, now.params))
        weight = memory["weight"] + now.lr**2
        x = self.solution(now.before).lerp(z, now.lr**2 / weight.where(weight > 0, 1))
        return z.lerp(x, self.beta1), {"z": z, "v": v, "weight": weight}

    def solution(self, state: State) -> Tensor:
        return state.memory["z"].lerp(state.params, 1 / self.current().beta1)
