"""Imitation of a hand-designed teacher (Chen et al. 2020)."""

import torch

from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Problems, Task
from metaopt.training.estimators import Estimator, Surrogate
from metaopt.training.method import Method
from metaopt.training.unroll import Run, unroll


class Imitation(Estimator):
    """The teacher runs the problem. The rule reads the teacher's gradients, and minimises ½·(Δ − Δ_teacher)².

    That is divided by the teacher's mean Δ², so that it weighs about as much as a normalised meta-loss.
    """

    def __init__(self, teacher: Rule) -> None:
        self.teacher = teacher

    def begin(self, task: Task, method: Method, problems: Problems, horizon: int) -> Run:
        run = method.begin(task, problems, horizon).detach()
        return run._replace(carried=self.teacher.init(run.state.params, task.layout, horizon).memory)

    def __call__(self, task: Task, method: Method, run: Run, steps: int) -> Surrogate:
        state, proposals, errors, sizes = run.state, [], [], []
        for step in unroll(task, self.teacher, run._replace(state=state._replace(memory=run.carried)), steps):
            taught, grad = step.after.state, task.shown(step.grad, run.problems, state.step)
            state = method.rule.forward(state._replace(params=step.params), grad, step.loss)
            proposals.append(state.params)
            errors.append(state.params.detach() - taught.params)
            sizes.append((taught.params - step.params).square().sum(1))
        size = torch.stack(sizes).sum(0).clamp(min=1e-20)
        loss = sum(error.square().sum(1) for error in errors) / (2 * size)
        after = step.after._replace(state=state._replace(params=taught.params), carried=taught.memory)
        return Surrogate(proposals, [error / size[:, None] for error in errors], loss, after)
