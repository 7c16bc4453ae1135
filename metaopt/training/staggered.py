"""Unrolls whose problems end at different updates, so that every update sees early and late training."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizers.base import State
from metaopt.tasks.base import Problems, Task
from metaopt.training import ranks
from metaopt.training.estimators import Estimator
from metaopt.training.gradients import Gradient, Unrolls
from metaopt.training.method import Method
from metaopt.training.unroll import Run


class Staggered(Unrolls):
    """A problem that has ended gives its rows to a fresh one. The first ones are cut short at random.

    Horizons are whole numbers of windows, drawn log-uniformly from `shortest` up if that is given.
    """

    def __init__(
        self,
        task: Task,
        method: Method,
        estimator: Estimator,
        horizon: int,
        window: int,
        meta_batch: int,
        seed: int,
        shortest: int | None = None,
    ) -> None:
        if isinstance(getattr(estimator, "weights", None), list):
            raise UserError("Staggered problems share no step count. Set estimator.weights to uniform or last.")
        _check_batches(task)
        self.shortest = shortest
        self.left: list[int] = []  # Windows, for each open problem.
        super().__init__(task, method, estimator, horizon, window, meta_batch, seed)

    def lengthen(self, horizon: int) -> None:
        if horizon % self.window or horizon == self.window:
            raise UserError(
                f"Staggering needs a horizon of two or more whole unrolls, not {horizon} steps in unrolls of "
                f"{self.window}. Set trainer.unroll to a divisor of trainer.horizon."
            )
        super().lengthen(horizon)

    def __call__(self) -> Gradient:
        self.batches += 1
        if not self.runs or 0 in self.left:
            self._renew()
        # Each window counts its steps from 0, with draws of its own, so that one CUDA graph serves them all.
        problems = self.runs[0].problems
        problems = problems._replace(draws=problems.draws.fork("window", self.batches))
        total, self.runs = self.captured(self.runs[0]._replace(problems=problems, step=0))
        self.left = [windows - 1 for windows in self.left]
        return self.mean([total])

    def _renew(self) -> None:
        ended = [slot for slot in range(self.meta_batch) if not self.runs or not self.left[slot]]
        purpose = f"train/{self.batches}/{ranks.index()}"
        lengths, cuts = Draws.of(self.seed, f"{purpose}/horizon", range(len(ended))).uniform(2).T
        windows = (self.horizon / self.window * ((self.shortest or self.horizon) / self.horizon) ** lengths).round()
        windows = windows.clamp(min=1).long()
        fresh = self.begin(Draws.of(self.seed, purpose, range(len(ended)), self.task.device))
        horizons = (windows * self.window).repeat_interleave(len(fresh.state.params) // len(ended))
        fresh = fresh._replace(state=fresh.state._replace(horizon=horizons[:, None].to(self.task.device)))
        if not self.runs:
            self.runs, self.left = [fresh], [math.ceil(x) for x in (windows * cuts).tolist()]
            return
        slots = torch.tensor(ended, device=self.task.device)

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            by_problem = old.unflatten(0, (self.meta_batch, -1))
            return by_problem.index_copy(0, slots, new.unflatten(0, (len(ended), -1))).flatten(0, 1)

        self.runs = [self._assembled(tree_map(replaced, _tensors(self.runs[0]), _tensors(fresh)))]
        for slot, count in zip(ended, windows.tolist(), strict=True):
            self.left[slot] = count

    def state(self) -> dict[str, Any]:
        return {"batches": self.batches, "left": self.left, "runs": [_tensors(run) for run in self.runs]}

    def restore(self, state: dict[str, Any]) -> None:
        self.batches, self.left, self.runs = state["batches"], state["left"], [*map(self._assembled, state["runs"])]

    def _assembled(self, tensors: list[Any]) -> Run:
        keys, data, buffers, carried, *state = tensors
        return Run(Problems(Draws(keys), "train", data), State._make([*state, self.task.layout]), buffers, 0, carried)


def _check_batches(task: Task) -> None:
    """Each window has new draws and counts from 0, which suits a batch that depends on both or on neither."""
    problems = task.sample(Draws.of(0, "trial", range(1), task.device), "train")
    first, tries = tree_leaves(task.batch(problems, 0)), range(1, 20)

    def differs(problems: Problems, step: int) -> bool:
        pairs = zip(first, tree_leaves(task.batch(problems, step)), strict=True)
        return any(isinstance(x, Tensor) and not x.equal(y) for x, y in pairs)

    redrawn = (problems._replace(draws=problems.draws.fork(n)) for n in tries)
    if any(differs(problems, step) for step in tries) != any(differs(other, 0) for other in redrawn):
        raise UserError(
            "Staggered problems share no step count, so each batch must be drawn at random, by "
            "problems.draws.fork(step), from what `sample` drew. Change the task, or leave staggering off."
        )


def _tensors(run: Run) -> list[Any]:
    state = run.state._replace(memory=dict(sorted(run.state.memory.items())))
    return [run.problems.draws.keys, run.problems.data, run.buffers, run.carried, *state[:-1]]
