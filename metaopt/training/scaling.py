"""The same problems, with gradients and steps of other sizes."""

from typing import Literal, NamedTuple

from torch import Tensor

from metaopt.arguments import Split
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.optimizee import Buffers
from metaopt.tasks.base import Batch, Problems, Task

ScalingOf = Literal["weight", "problem"]
_VANISHING_STEPS = 50


class _ScaledBatch(NamedTuple):
    plain: Batch
    scale: Tensor


class Scaled(Task):
    """Lv et al. 2017: f(c·θ) from θ_0/c, with c = exp(U(−spread, spread)) for each weight, or for each problem.

    With `vanishing`, a third of the problems begin as those of a deeper network do. The rule is shown the gradient of
    all but the last layer times e^−d, where d starts at 0.4 to 1 times `vanishing`, and falls to 0 over 50 steps.
    """

    def __init__(self, task: Task, spread: float, of: ScalingOf, vanishing: float = 0.0) -> None:
        self.task, self.spread, self.of, self.vanishing = task, spread, of, vanishing
        self.layout, self.device, self.dtype = task.layout, task.device, task.dtype
        self.body = self.layout.mask((name not in self.layout.head for name in self.layout.shapes), self.device)

    @property
    def rows_at_once(self) -> int:
        return self.task.rows_at_once

    def sample(self, draws: Draws, split: Split) -> Problems:
        problems = self.task.sample(draws, split)
        own = {"scale": self._scale(draws.fork("start"))}
        if self.vanishing:
            chance, share = draws.fork("vanishing").uniform(2).to(self.dtype).split(1, 1)
            own["depth"] = (chance < 1 / 3) * (0.4 + 0.6 * share) * self.vanishing
        if taken := own.keys() & problems.data.keys():
            raise UserError(f"Scaling keeps its own '{min(taken)}' among a problem's data. Rename the task's.")
        return problems._replace(data=problems.data | own)

    def initial_params(self, draws: Draws) -> Tensor:
        return self.task.initial_params(draws) / self._scale(draws)

    def initial_buffers(self) -> Buffers:
        return self.task.initial_buffers()

    def buffers_for(self, draws: Draws) -> Buffers:
        return self.task.buffers_for(draws)

    def batch(self, problems: Problems, step: int) -> _ScaledBatch:
        return _ScaledBatch(self.task.batch(problems, step), problems.data["scale"])

    def held_out_batch(self, problems: Problems, step: int) -> _ScaledBatch:
        return _ScaledBatch(self.task.held_out_batch(problems, step), problems.data["scale"])

    def loss(self, params: Tensor, buffers: Buffers, batch: _ScaledBatch) -> tuple[Tensor, Buffers]:
        return self.task.loss(_times(params, batch.scale), buffers, batch.plain)

    def gradient(
        self, params: Tensor, buffers: Buffers, batch: _ScaledBatch, differentiable: bool = False
    ) -> tuple[Tensor, Tensor, Buffers]:
        loss, grad, buffers = self.task.gradient(_times(params, batch.scale), buffers, batch.plain, differentiable)
        return loss, _times(grad, batch.scale), buffers

    def shown(self, grad: Tensor, problems: Problems, steps: Tensor) -> Tensor:
        if not self.vanishing:
            return grad
        depth = _times((1 - steps / _VANISHING_STEPS).clamp(min=0), problems.data["depth"])
        return grad * (-depth * self.body).exp()

    def _scale(self, draws: Draws) -> Tensor:
        uniform = draws.fork("scale").uniform(self.layout.size if self.of == "weight" else 1)
        return (self.spread * (2 * uniform.to(self.dtype) - 1)).exp()


def _times(rows: Tensor, scale: Tensor) -> Tensor:
    return (rows.unflatten(0, (len(scale), -1)) * scale[:, None]).flatten(0, 1)
