"""An existing `torch.optim.Optimizer` class as a method, so that it can be tuned and compared."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from metaopt.errors import UserError
from metaopt.optimizers.base import Rule
from metaopt.optimizers.sgd import SGD
from metaopt.tasks.base import Batch, Task
from metaopt.training.callbacks import announced
from metaopt.training.method import Method
from metaopt.training.start import Start
from metaopt.training.unroll import Run, Step


class Looped(Method):
    """`Looped(torch.optim.LBFGS, max_iter=1)` makes one optimizer a row, and gives each step a closure."""

    def __init__(self, kind: type[torch.optim.Optimizer], start: Start | None = None, **arguments: Any) -> None:
        defaults = {name: x.default for name, x in inspect.signature(kind).parameters.items()}
        numbers = {name: x for name, x in (defaults | arguments).items() if type(x) in (int, float)}
        rate = arguments.pop("lr", numbers.get("lr", 1e-3))
        super().__init__(SGD(lr=rate), start)  # It only carries the rate, and a grid's other settings.
        self.kind, self.arguments, self.name = kind, arguments, kind.__name__
        self.hyperparameters = [name for name in numbers if name != "lr"]

    def optimizer(self, weights: list[nn.Parameter], **setting: float) -> torch.optim.Optimizer:
        arguments: dict[str, Any] = {"lr": self.rule.lr} | self.arguments | setting
        try:
            return self.kind(weights, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} cannot be built for this task ({error}). Change its arguments.") from error

    def bind(self, task: Task, seed: int = 0) -> None:
        super().bind(task, seed)
        _Row(self, task, torch.zeros(task.layout.size), {})

    def steps(self, task: Task, rule: Rule, run: Run, steps: int) -> Iterator[Step]:
        params = run.state.params
        copies = len(params) // len(run.problems.draws)
        grid = {name: x[:, 0].tolist() for name, x in vars(rule).items() if isinstance(x, Tensor)}
        rows = [_Row(self, task, start, {k: x[row] for k, x in grid.items()}) for row, start in enumerate(params)]
        for step in range(steps):
            batch, before = task.batch(run.problems, step), run.state.params
            loss, grad, buffers = task.gradient(before, run.buffers, batch)
            for index, row in enumerate(rows):
                own = _slice(run.buffers, index), _slice(batch, index // copies)
                row.step(loss[index], grad[index], *own)
            state = run.state._replace(params=torch.stack([row.flat for row in rows]))
            run = Run(run.problems, state, buffers, step + 1)
            yield announced(self, Step(before, loss, grad, run))


def _slice(tensors: Any, index: int) -> Any:
    return tree_map_only(Tensor, lambda x: x[index, None], tensors)


class _Row:
    def __init__(self, method: Looped, task: Task, start: Tensor, setting: dict[str, float]) -> None:
        self.task, self.flat = task, start.clone()
        self.weights = [nn.Parameter(x[0]) for x in task.layout.unflatten(self.flat[None]).values()]  # Views.
        self.optimizer = method.optimizer(self.weights, **setting)

    def step(self, loss: Tensor, grad: Tensor, buffers: dict[str, Tensor], batch: Batch) -> None:
        known = [(loss, grad)]

        def closure() -> Any:
            value, gradient = known.pop() if known else self.task.gradient(self.flat[None], buffers, batch)[:2]
            for weight, part in zip(
                self.weights, self.task.layout.unflatten(gradient.view(1, -1)).values(), strict=True
            ):
                weight.grad = part[0].clone()
            return value.sum()

        if loss.isfinite():
            try:
                self.optimizer.step(closure)
            except (OverflowError, RuntimeError) as error:  # L-BFGS raises when its step outgrows float32.
                if not isinstance(error, OverflowError) and "overflow" not in str(error):
                    raise
                self.flat.fill_(math.nan)
