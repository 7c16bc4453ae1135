"""Scoring a solver on a fixed set of problems."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from metaopt.arguments import Split
from metaopt.draws import Draws, key_of, seeded
from metaopt.errors import UserError
from metaopt.tasks.base import Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.solver import Grid, Outcome, Solver
from metaopt.training.capture import Captured

_MOST_CAPTURED_STEPS = 200  # A longer graph takes more time to record than it saves.


@dataclass(frozen=True)
class Exam:
    """The same problems, starts and batches, for whichever solver sits it."""

    task: Task
    split: Split
    problems: int
    steps: int
    seed: int = 0
    purpose: str = "score"  # Exams of different purposes share no problem.
    curve_problems: int | None = None  # Batches of problems that begin past this many add nothing to the curves.
    _latest: dict[tuple[Solver, str], Captured[Outcome]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.split not in get_args(Split):
            raise UserError(f"There is no split {self.split!r}. Choose from: {', '.join(get_args(Split))}.")

    @torch.no_grad()
    def __call__(self, solver: Solver, grid: Grid | None = None, detailed: bool = False) -> Outcome:
        """Every tensor of the outcome begins [problems, settings]."""
        grid, task = grid or [{}], self.task
        solve = self._captured(solver) if self.steps <= _MOST_CAPTURED_STEPS else partial(solver.solve, task)
        copies = min(len(grid), task.rows_at_once)
        at_once, lines = task.rows_at_once // copies, []
        for first in range(0, self.problems, at_once):
            numbers = range(first, min(first + at_once, self.problems))
            problems = task.sample(
                Draws.of(self.seed, f"{self.purpose}/{self.split}", numbers, task.device), self.split
            )
            parts, watched = [], detailed and first < (self.curve_problems or self.problems)
            for index in range(0, len(grid), copies):
                with seeded(key_of(self.seed, self.purpose, first), task.device):
                    outcome = solve(problems, self.steps, grid[index : index + copies], watched)
                parts.append([{k: x.unflatten(0, (len(numbers), -1)) for k, x in d.items()} for d in outcome])
            lines.append(_joined(parts, axis=1))
        return _joined(lines, axis=0)

    def _captured(self, solver: Solver) -> Captured[Outcome]:
        """Graphs hold on to memory, so only the latest solver's are kept. They fix the settings that its repr shows."""
        if (key := (solver, repr(solver))) not in self._latest:
            self._latest.clear()
            label = f"Scoring {solver.name}"
            self._latest[key] = Captured(label, partial(solver.solve, self.task), solver, self.task.device)
        return self._latest[key]

    def validate(self, solver: Solver) -> float:
        """Lower is better, and a diverged problem makes it infinite."""
        return mean_or_inf(self(solver).metrics[self.task.validation_metric]).item()

    def score(self, outcome: Outcome) -> dict[str, Any]:
        """The figures of an outcome with one setting. A mean over a diverged problem is None."""
        metrics = {name: x[:, 0] for name, x in outcome.metrics.items()}
        shared = {"steps": self.steps, "split": self.split}
        if isinstance(self.task, Episodes):
            accuracy, ci95 = interval(metrics["accuracy"])
            diverged = int((~metrics["query_loss"].isfinite()).sum())
            figures = {"accuracy": accuracy, "ci95": ci95, "episodes": self.problems, "diverged": diverged}
            return figures | shared | {"transductive": self.task.transductive}
        (final, ci95), (mean, mean_ci95) = interval(metrics["final_loss"]), interval(metrics["mean_loss"])
        figures = {"final_loss": final, "ci95": ci95, "mean_loss": mean, "mean_loss_ci95": mean_ci95}
        figures |= {"problems": self.problems, "diverged": int((~metrics["final_loss"].isfinite()).sum())}
        return figures | shared | {k: plain(x.nanmean()) for k, x in metrics.items() if k not in figures}


def _joined(outcomes: list[Any], axis: int) -> Outcome:
    fields = zip(*outcomes, strict=True)
    return Outcome(*({k: torch.cat([d[k] for d in ds if k in d], axis) for k in ds[0]} for ds in fields))


def mean_or_inf(values: Tensor) -> Tensor:
    """Over problems."""
    return values.double().mean(0).nan_to_num(math.inf, math.inf, math.inf)


def interval(values: Tensor) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width 1.96·s/√n of its 95% interval."""
    values = values.double()
    mean = values.mean(0)
    variance = (values - mean).square().sum(0) / (len(values) - 1)
    return plain(mean), plain(1.96 * (variance / len(values)).sqrt())


def plain(x: Any) -> Any:
    """Numbers as JSON can hold them: None for what is not finite."""
    x = x.tolist() if isinstance(x, Tensor) else x
    return [plain(item) for item in x] if isinstance(x, list) else x if math.isfinite(x) else None
