"""Anything that can be scored on a task."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from metaopt.tasks.base import Problems, Task

Grid = list[dict[str, float]]  # Settings of hyperparameters. Every problem is solved once with each.


class Outcome(NamedTuple):
    metrics: dict[str, Tensor]  # [rows]
    curves: dict[str, Tensor]  # [rows, steps]
    pictures: dict[str, Tensor] = {}  # noqa: RUF012  As `Task.pictures`.


class Solver(nn.Module):
    """A method, a learner, or a `torch.optim` class. Its parameters are what meta-training learns."""

    name: str
    tunable = False

    def bind(self, task: Task, seed: int = 0) -> None:
        """Creates the meta-parameters whose shapes depend on the task, or refuses a task that does not fit."""

    def describe(self) -> dict[str, Any]:
        """The plain data from which a checkpoint builds it again."""
        raise NotImplementedError

    def solve(self, task: Task, problems: Problems, steps: int, grid: Grid, detailed: bool) -> Outcome:
        """One row for each problem and setting. Curves are recorded if `detailed`."""
        raise NotImplementedError
