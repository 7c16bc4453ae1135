"""Random scaling (Lv et al. 2017): the same problem, with gradients and steps of other sizes."""

from typing import Literal, NamedTuple

from torch import Tensor

from metaopt.arguments import Split
from metaopt.draws import Draws
from metaopt.optimizees.optimizee import Buffers
from metaopt.tasks.base import Batch, Problems, Task

ScalingOf = Literal["weight", "problem"]


class _ScaledBatch(NamedTuple):
    plain: Batch
    scale: Tensor


class Scaled(Task):
    """f(c·θ) from θ_0/c, with c = exp(U(−spread, spread)) drawn for each weight, or once for a problem."""

    def __init__(self, task: Task, spread: float, of: ScalingOf) -> None:
        self.task, self.spread, self.of = task, spread, of
        self.layout, self.device, self.dtype = task.layout, task.device, task.dtype

    @property
    def rows_at_once(self) -> int:
        return self.task.rows_at_once

    def sample(self, draws: Draws, split: Split) -> Problems:
        problems = self.task.sample(draws, split)
        return problems._replace(data=problems.data | {"scale": self._scale(draws.fork("start"))})

    def initial_params(self, draws: Draws) -> Tensor:
        return self.task.initial_params(draws) / self._scale(draws)

    def initial_buffers(self) -> Buffers:
        return self.task.initial_buffers()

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

    def _scale(self, draws: Draws) -> Tensor:
        uniform = draws.fork("scale").uniform(self.layout.size if self.of == "weight" else 1)
        return (self.spread * (2 * uniform.to(self.dtype) - 1)).exp()


def _times(rows: Tensor, scale: Tensor) -> Tensor:
    return (rows.unflatten(0, (len(scale), -1)) * scale[:, None]).flatten(0, 1)
