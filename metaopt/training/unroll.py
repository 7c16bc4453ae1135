"""The one inner loop, shared by meta-training, tuning and evaluation."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizers.base import Rule, State
from metaopt.tasks.base import Problems, Task
from metaopt.training.callbacks import announced


class Run(NamedTuple):
    """Problems part of the way through being optimized."""

    problems: Problems
    state: State
    buffers: Buffers
    step: int
    carried: dict[str, Tensor] = {}  # noqa: RUF012  What an estimator keeps between windows, for each problem.

    def detach(self) -> "Run":
        return self._replace(state=self.state.map(Tensor.detach))


class Step(NamedTuple):
    params: Tensor  # Before the step.
    loss: Tensor  # At `params`.
    grad: Tensor
    after: Run


def unroll(task: Task, rule: Rule, run: Run, steps: int, second_order: bool = False) -> Iterator[Step]:
    """The rule's inputs are detached, unless `second_order` keeps their dependence on the weights."""
    for step in range(run.step, run.step + steps):
        params = run.state.params
        at = params, run.buffers, task.batch(run.problems, step), second_order
        loss, grad, buffers = task.gradient(*at)
        state = rule.forward(
            run.state, task.shown(grad, run.problems, run.state.step), loss, partial(task.hessian, *at)
        )
        run = Run(run.problems, state, buffers, step + 1, run.carried)
        yield announced(rule, Step(params, loss, grad, run))
