"""Sources of meta-gradients: what the trainer asks, once an update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaopt.draws import Draws
from metaopt.learners.base import Learner
from metaopt.optimizers.base import State
from metaopt.tasks.base import Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.solver import Solver
from metaopt.training import ranks
from metaopt.training.capture import Captured
from metaopt.training.estimators import Estimator
from metaopt.training.method import Method
from metaopt.training.unroll import Run

Gradients = list[Tensor | None]


class Gradient(NamedTuple):
    loss: Tensor
    values: Gradients  # One for each of the source's `parameters`.


class _Pairing(torch.autograd.Function):
    """Has the gradient of Σ⟨c, θ⟩, once. Its value is not computed."""

    @staticmethod
    def forward(ctx: Any, cotangents: list[Tensor], *params: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        cotangents, ctx.cotangents = ctx.cotangents, None
        return None, *cotangents


class Source:
    """Walks through the training problems, `meta_batch` at a time on each rank, and averages over them."""

    def __init__(self, task: Task, model: Solver, meta_batch: int, seed: int) -> None:
        self.task, self.meta_batch, self.seed = task, meta_batch, seed
        self.parameters = [x for x in model.parameters() if x.requires_grad]
        self.batches = 0  # Begun so far.

    def __call__(self) -> Gradient:
        raise NotImplementedError

    def abandon(self) -> None:
        """Drops unfinished problems."""

    def lengthen(self, horizon: int) -> None:
        """Drops unfinished problems, and makes new ones last this long."""

    def state(self) -> dict[str, Any]:
        return {"batches": self.batches}

    def restore(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]

    def draws(self, at_once: int) -> list[Draws]:
        """Those of the latest batch."""
        first = ((self.batches - 1) * ranks.count() + ranks.index()) * self.meta_batch
        numbers = range(first, first + self.meta_batch)
        parts = (numbers[index : index + at_once] for index in range(0, self.meta_batch, at_once))
        return [Draws.of(self.seed, "train", part, self.task.device) for part in parts]

    def mean(self, sums: list[Gradient]) -> Gradient:
        def averaged(parts: Any) -> Any:
            return None if parts[0] is None else sum(parts[1:], parts[0]) / self.meta_batch

        losses, values = zip(*sums, strict=True)
        return Gradient(averaged(losses), [averaged(parts) for parts in zip(*values, strict=True)])


class Unrolls(Source):
    """Each call takes the open problems one window further, and fresh ones follow at the horizon."""

    runs: list[Run]
    captured: Captured[tuple[Gradient, list[Run]]]

    def __init__(
        self, task: Task, method: Method, estimator: Estimator, horizon: int, window: int, meta_batch: int, seed: int
    ) -> None:
        super().__init__(task, method, meta_batch, seed)
        self.method, self.estimator, self.window = method, estimator, window
        if getattr(estimator, "second_order", False):
            task.check_second_derivative()
        self.lengthen(horizon)

    def __call__(self) -> Gradient:
        fresh = not self.runs
        self.batches += fresh
        waiting: list[Any] = self.draws(self.task.rows_at_once) if fresh else self.runs
        self.runs, sums = [], []
        while waiting:
            # A random start is drawn outside the graph, since a user's layers reset themselves on the host.
            ahead = fresh and self.method.start.weights is None
            total, unfinished = self.captured(self.begin(waiting.pop(0)) if ahead else waiting.pop(0))
            sums.append(total)
            self.runs += unfinished
        return self.mean(sums)

    def _next_window(self, origin: Draws | Run) -> tuple[Gradient, list[Run]]:
        total, run = self.advance(self.begin(origin) if isinstance(origin, Draws) else origin)
        return total, [run] if run.step < self.horizon else []

    def begin(self, draws: Draws) -> Run:
        return self.estimator.begin(self.task, self.method, self.task.sample(draws, "train"), self.horizon)

    def advance(self, run: Run) -> tuple[Gradient, Run]:
        """The sum of one window's meta-gradients over the run's problems."""
        surrogate = self.estimator(self.task, self.method, run, min(self.window, self.horizon - run.step))
        root = _Pairing.apply(surrogate.cotangents, *surrogate.params) if surrogate.params else None
        loss, after = surrogate.loss.detach().sum(), surrogate.after.detach()
        del surrogate  # The backward pass needs none of the weights, and lets go of each cotangent in turn.
        if root is None or not root.requires_grad:
            return Gradient(loss, [None] * len(self.parameters)), after
        return Gradient(loss, list(torch.autograd.grad(root, self.parameters, allow_unused=True))), after

    def abandon(self) -> None:
        self.runs = []

    def lengthen(self, horizon: int) -> None:
        self.estimator.check(self.method, horizon, self.window)
        self._check_memory(horizon)
        self.horizon = horizon
        self.runs = []
        self.captured = Captured("Training", self._next_window, self.method, self.task.device)

    def _check_memory(self, horizon: int) -> None:
        task, at_once = self.task, min(self.meta_batch, self.task.rows_at_once)
        states = self.method.state_size(task) * (self.meta_batch if self.window < horizon else at_once)
        windows = at_once * min(self.window, horizon) * self.estimator.kept_a_step(task, self.method)
        remedy = "Lower trainer.meta_batch or trainer.unroll, or use a smaller optimizee."
        task.check_fits("A meta-update", states + windows, remedy)

    def state(self) -> dict[str, Any]:
        runs = [run._asdict() | {"problems": None, "state": run.state[:-1]} for run in self.runs]
        return super().state() | {"runs": runs}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        rows = [len(run["state"][0]) for run in state["runs"]] or [1]
        at_once = self.meta_batch * rows[0] // sum(rows)  # Another device may have taken another number at once.
        self.runs = [
            Run(
                **run
                | {
                    "problems": self.task.sample(draws, "train"),
                    "state": State._make([*run["state"], self.task.layout]),
                }
            )
            for draws, run in zip(self.draws(at_once), state["runs"], strict=False)
        ]


class LearnerLosses(Source):
    def __init__(self, task: Episodes, learner: Learner, meta_batch: int, seed: int) -> None:
        super().__init__(task, learner, meta_batch, seed)
        task.check("train", learner.train_size(task))
        ways, shots, queries = learner.train_size(task)
        remedy = "Lower the ways, shots, queries or image size, or use a smaller optimizee."
        task.check_fits("A training episode", task.activations_of(ways * (shots + queries)), remedy)
        self.episodes, self.learner = task, learner
        self.captured = Captured("Training", self._episode, learner, task.device)

    def __call__(self) -> Gradient:
        self.batches += 1
        return self.mean([self.captured(draws) for draws in self.draws(at_once=1)])

    def _episode(self, draws: Draws) -> Gradient:
        loss = self.learner.loss(self.episodes, draws)
        return Gradient(loss.detach(), list(torch.autograd.grad(loss, self.parameters, allow_unused=True)))
