"""Meta-gradients by evolution strategies, which need no derivative of the rule or of the objective."""

import math
from typing import ClassVar, Literal, cast

import torch
from torch import Tensor
from torch.func import functional_call

from metaopt.arguments import Positive, checked
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers
from metaopt.optimizers.base import Hessian, Rule, State
from metaopt.tasks.base import Problems, Task
from metaopt.tasks.classification import Classification, Labelled, accuracy
from metaopt.training.estimators import Estimator, Objective, Surrogate, Weights, check_weights, window_weights
from metaopt.training.method import Method
from metaopt.training.unroll import Run, unroll


class ES(Estimator):
    """Antithetic ES: ĝ = ξ·(L⁺ − L⁻) / 2σ², where L⁺ and L⁻ are a window's losses under φ + ε and φ − ε.

    Each problem is a pair of rows that share their start and batches, with its own ε ~ N(0, σ²), σ being `noise`. Here
    ξ = ε, drawn anew for each window, which both rows begin from one state. That is unbiased if a window is the whole
    horizon, and else has the bias of truncation.

    `objective`, `weights` and `normalize` are those of `Truncated`. The objective may also be `error`, one minus the
    accuracy on held-out data. With `normalize`, a row that diverges counts as far worse than its partner.
    """

    persists: ClassVar[bool] = False

    @checked
    def __init__(
        self,
        objective: Objective | Literal["error"] = "train",
        weights: Weights = "uniform",
        normalize: bool = False,
        noise: Positive = 0.01,
    ) -> None:
        self.objective, self.weights, self.normalize, self.noise = objective, weights, normalize, noise

    def perturbation(self, fresh: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """This window's ε and ξ, given a fresh draw and the last ξ, which is 0 in a problem's first window."""
        return fresh, fresh

    def check(self, method: Method, horizon: int, window: int) -> None:
        check_weights(self.weights, horizon)
        if method.start.learned:
            raise UserError("Evolution strategies learn a rule, not a start. Use start=random or estimator=truncated.")

    def begin(self, task: Task, method: Method, problems: Problems, horizon: int) -> Run:
        if self.objective == "error" and not isinstance(task, Classification):
            raise UserError("objective=error needs episodes or images to classify, unscaled. Use objective=train.")
        run = method.begin(task, problems, horizon, copies=2)
        size = sum(x.numel() for x in _learned(method.rule).values())
        return run._replace(carried={"xi": run.state.params.new_zeros(len(problems.draws), size)})

    @torch.no_grad()
    def __call__(self, task: Task, method: Method, run: Run, steps: int) -> Surrogate:
        learned, xi = _learned(method.rule), run.carried["xi"]
        fresh = self.noise * run.problems.draws.fork("noise", run.step).normal(xi.shape[1]).to(xi)
        epsilon, xi = self.perturbation(fresh, xi)
        shifts = _shaped(torch.stack([epsilon, -epsilon], 1).flatten(0, 1), learned)
        particles = _Particles(method.rule, {name: x + shifts[name] for name, x in learned.items()})
        losses, run = self._losses(task, cast(Rule, particles), run, steps)
        loss, difference = self._compared(losses.view(-1, 2))
        cotangents = _shaped(difference[None] @ xi / (2 * self.noise**2), learned)
        if not self.persists:
            run = run._replace(
                state=run.state.map(_as_first), buffers={k: _as_first(x) for k, x in run.buffers.items()}
            )
        return Surrogate(
            [*learned.values()], [x[0] for x in cotangents.values()], loss, run._replace(carried={"xi": xi})
        )

    def _losses(self, task: Task, rule: Rule, run: Run, steps: int) -> tuple[Tensor, Run]:
        weights, total = (
            window_weights(self.weights, run.step, steps),
            run.state.params.new_zeros(len(run.state.params)),
        )
        for step in unroll(task, rule, run, steps):
            if self.objective == "train" and run.step in weights:  # This step has just measured the one before.
                total.add_(step.loss, alpha=weights[run.step])
            run = step.after
            if self.objective != "train" and run.step in weights:
                at = rule.solution(run.state), run.buffers, task.held_out_batch(run.problems, run.step)
                value = _error(cast(Classification, task), *at) if self.objective == "error" else task.loss(*at)[0]
                total.add_(value, alpha=weights[run.step])
        if self.objective == "train" and run.step in weights:
            last = task.loss(run.state.params, run.buffers, task.batch(run.problems, run.step))[0]
            total.add_(last, alpha=weights[run.step])
        return total, run

    def _compared(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's mean loss, and L⁺ − L⁻."""
        if self.normalize:
            finite = pairs.nan_to_num(math.inf, math.inf, math.inf)
            pairs = finite.where(finite.isfinite(), 3 * finite.flip(1).abs())
        difference = pairs[:, 0] - pairs[:, 1]
        return pairs.mean(1), difference / pairs.abs().mean(1).clamp(min=1e-12) if self.normalize else difference


class PES(ES):
    """Persistent ES (Vicol et al. 2021): a pair's states drift apart, and ξ is the sum of all its ε so far.

    It is unbiased for any window, at a variance that grows with the number of windows.
    """

    persists = True

    def perturbation(self, fresh: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        return fresh, last + fresh


class ESSingle(ES):
    """ES-Single (Vicol et al. 2023): a pair keeps one ε = ξ throughout. It is unbiased, whatever the window."""

    persists = True

    def perturbation(self, fresh: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        epsilon = last.where(last.any(1, keepdim=True), fresh)
        return epsilon, epsilon


class _Particles:
    """A rule in which each row has its own meta-parameters."""

    def __init__(self, rule: Rule, values: dict[str, Tensor]) -> None:
        self.rule, self.values, self.solution = rule, values, rule.solution
        rowwise = rule.rowwise and (rule.built_in or "rowwise" in vars(type(rule)))  # A subclass may add layers.
        self.at_once = rowwise or all(name.startswith("learned.") for name in values)

    def forward(self, state: State, grad: Tensor, loss: Tensor, hessian: Hessian) -> State:
        if self.at_once:
            return functional_call(self.rule, self.values, (state, grad, loss, hessian), tie_weights=False)
        rows = [self._row(slice(row, row + 1), state, grad, loss, hessian) for row in range(len(grad))]
        memory = {name: torch.cat([row.memory[name] for row in rows]) for name in state.memory}
        return state._replace(params=torch.cat([row.params for row in rows]), memory=memory, step=state.step + 1)

    def _row(self, row: slice, state: State, grad: Tensor, loss: Tensor, hessian: Hessian) -> State:
        inputs = state.map(lambda x: x[row]), grad[row], loss[row], lambda: hessian()[row]
        return functional_call(self.rule, {name: x[row.start] for name, x in self.values.items()}, inputs)


def _error(task: Classification, params: Tensor, buffers: Buffers, batch: Labelled) -> Tensor:
    return 1 - accuracy(task.optimizee(params, buffers, batch.inputs, batch.train)[0], batch.labels)


def _learned(rule: Rule) -> dict[str, Tensor]:
    return {name: x for name, x in rule.named_parameters() if x.requires_grad}


def _shaped(flat: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    return Layout({name: tuple(x.shape) for name, x in like.items()}).unflatten(flat)


def _as_first(rows: Tensor) -> Tensor:
    return rows[::2].repeat_interleave(2, 0)
