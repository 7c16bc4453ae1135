"""Estimators turn a window of an unroll into a meta-gradient.

Each returns a `Surrogate`: weights θ_t with cotangents c_t, such that the meta-gradient is that of Σ⟨c_t, θ_t⟩.
"""

from collections import deque
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from metaopt.arguments import NonNegative, checked
from metaopt.errors import UserError
from metaopt.tasks.base import Problems, Task
from metaopt.training.callbacks import watched
from metaopt.training.method import Method
from metaopt.training.unroll import Run, unroll

Objective = Literal["train", "held_out", "query"]
Weights = Literal["uniform", "last"] | list[NonNegative]


class Surrogate(NamedTuple):
    params: list[Tensor]
    cotangents: list[Tensor]
    loss: Tensor  # [rows]
    after: Run


class Estimator:
    def begin(self, task: Task, method: Method, problems: Problems, horizon: int) -> Run:
        return method.begin(task, problems, horizon)

    def check(self, method: Method, horizon: int, window: int) -> None:
        """Refuses what it cannot train."""

    def kept_a_step(self, task: Task, method: Method) -> int:
        """A lower bound on the numbers that each step of a window keeps, for one row."""
        return 0

    def __call__(self, task: Task, method: Method, run: Run, steps: int) -> Surrogate:
        raise NotImplementedError


def check_weights(weights: Weights, horizon: int) -> None:
    if isinstance(weights, list) and (len(weights) != horizon or not any(weights)):
        raise UserError(f"estimator.weights needs {horizon} weights, one a step of the horizon and not all 0.")


def window_weights(weights: Weights, done: int, steps: int) -> dict[int, float]:
    """By the number of steps taken, without zeros. They add up to 1."""
    window = range(done + 1, done + steps + 1)
    if isinstance(weights, list):
        raw = {t: weights[t - 1] for t in window if weights[t - 1]}
    else:
        raw = dict.fromkeys(window if weights == "uniform" else window[-1:], 1.0)
    total = sum(raw.values())
    return {t: weight / total for t, weight in raw.items()}


class Truncated(Estimator):
    """Backpropagation through one window, of the mean Σ w_t·f(θ_t) / Σ w_t over its steps.

    f is the training loss, or the loss on held-out data, which for an episode is its query set. `weights` are uniform,
    on each window's last step, or a list with one for each step of the horizon. With `normalize`, each problem's
    window loss is divided by its own detached value, so that late windows count as much as early ones.
    """

    @checked
    def __init__(
        self,
        objective: Objective = "train",
        weights: Weights = "uniform",
        second_order: bool = False,
        normalize: bool = False,
    ) -> None:
        self.objective, self.weights, self.second_order, self.normalize = objective, weights, second_order, normalize

    def check(self, method: Method, horizon: int, window: int) -> None:
        check_weights(self.weights, horizon)
        if self.second_order and method.rule.no_derivative:
            raise UserError(
                f"{method.name} passes on no second derivative: {method.rule.no_derivative}. "
                "Set estimator.second_order=false, or use another optimizer."
            )

    def kept_a_step(self, task: Task, method: Method) -> int:
        vectors = 3 if self.weights == "uniform" else int(any(x.requires_grad for x in method.rule.parameters()))
        return vectors * task.layout.size + self.second_order * task.activations

    def __call__(self, task: Task, method: Method, run: Run, steps: int) -> Surrogate:
        weights, visited, cotangents, losses = window_weights(self.weights, run.step, steps), [], [], []

        def count(params: Tensor, loss: Tensor, grad: Tensor, *_: object) -> None:
            visited.append(params)
            cotangents.append(grad.detach() * weights[run.step])
            losses.append(loss.detach())

        # A callback may keep the states that it is shown.
        rule = method.rule.replace(one_way=True) if torch.is_grad_enabled() and not watched() else method.rule
        for step in unroll(task, rule, run, steps, self.second_order):
            if self.objective == "train" and run.step in weights:  # This step has just measured the one before.
                count(step.params, step.loss, step.grad)
            run = step.after
            if self.objective != "train" and run.step in weights:
                params = method.rule.solution(run.state)
                count(params, *task.gradient(params, run.buffers, task.held_out_batch(run.problems, run.step)))
        if self.objective == "train" and run.step in weights:
            params = run.state.params
            count(params, *task.gradient(params, run.buffers, task.batch(run.problems, run.step)))
        loss = torch.zeros_like(step.loss.detach())
        for value, weight in zip(losses, weights.values(), strict=True):
            loss.add_(value, alpha=weight)
        if self.normalize:
            size = loss.abs().clamp(min=1e-12)[:, None]
            for cotangent in cotangents:
                cotangent.div_(size)
        return Surrogate(visited, cotangents, loss, run)


class Reptile(Estimator):
    """Nichol et al. 2018: the start's gradient is θ_0 − θ_T. It needs no query set and no derivative of the rule."""

    @checked
    def __init__(self) -> None:
        pass

    def check(self, method: Method, horizon: int, window: int) -> None:
        if not method.start.learned or method.start.head != "network" or list(method.rule.parameters()):
            raise UserError(
                "Reptile learns a start and nothing else. Use start.learned=true and start.head=network, with a "
                "hand-designed optimizer."
            )
        if window < horizon:
            raise UserError("Reptile takes whole unrolls. Set trainer.unroll to trainer.horizon.")

    def __call__(self, task: Task, method: Method, run: Run, steps: int) -> Surrogate:
        with torch.no_grad():
            (last,) = deque(unroll(task, method.rule, run, steps), maxlen=1)
            moved = run.state.params - method.rule.solution(last.after.state)
        return Surrogate([run.state.params], [moved], last.loss, last.after)
