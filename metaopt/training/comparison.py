"""Solvers side by side on the same problems, the hand-designed ones tuned on others."""

import base64
import io
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image
from rich.progress import track

from metaopt.arguments import Split
from metaopt.console import console
from metaopt.errors import UserError
from metaopt.tasks.base import Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.solver import Outcome, Solver
from metaopt.tasks.surfaces import Surface
from metaopt.training.evaluation import Exam, interval, plain
from metaopt.training.looped import Looped
from metaopt.training.method import Method, check_solver
from metaopt.training.tuning import FIRST_RATES, tune

Others = Mapping[str, Sequence[float]]
_PICTURED_PROBLEMS = 4


@dataclass
class Comparison:
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=lambda: {"format": 1, "methods": {}})


def compare(
    exam: Exam,
    solvers: Mapping[str, Solver],
    tuned: Collection[str] | None = None,
    tuning_problems: int = 16,
    others: Others | None = None,
    per_decade: int = 2,
    rates: tuple[float, float] = FIRST_RATES,
    tasks: Mapping[str, Task] | None = None,
) -> Comparison:
    """Tunes the solvers labelled in `tuned`, by default all that are tunable, for each of the task's criteria.

    `others` gives values to try for hyperparameters beside the rate. A score's `gap` is its paired difference from the
    first solver's, in accuracy or in final loss. `tasks` gives solvers the exam's task with networks of their own.
    """
    for solver in solvers.values():
        check_solver(solver)
    tuned = [label for label, solver in solvers.items() if solver.tunable] if tuned is None else tuned
    split: Split = "validation" if exam.split == "test" else exam.split  # The best rate depends on a split's size.
    tasks = dict.fromkeys(solvers, exam.task) | dict(tasks or {})
    for label, solver in solvers.items():
        solver.bind(tasks[label])
    grids = check_comparable({label: solvers[label] for label in tuned}, others or {})
    main, comparison, first = "accuracy" if isinstance(exam.task, Episodes) else "final_loss", Comparison(), None
    for label, solver in track(
        solvers.items(), "Scoring", console=console, transient=True, disable=not console.is_terminal
    ):
        exam = replace(exam, task=tasks[label])
        practice = replace(exam, split=split, problems=tuning_problems, purpose="tune")
        tuning = tune(practice, solver, grids[label], per_decade, rates) if label in tuned else None
        best = {criterion: tuning.best(criterion) for criterion in exam.task.criteria} if tuning else {}
        setting = best.get(exam.task.criteria[0], {})
        began = time.perf_counter()
        outcome = exam(solver, [setting], detailed=True)
        outcome.metrics[main].sum().item()  # Waits for the device.
        seconds = time.perf_counter() - began
        if best.get("mean_loss", setting) != setting:
            outcome.metrics["mean_loss"] = exam(solver, [best["mean_loss"]]).metrics["mean_loss"]
        score, details = exam.score(outcome) | {"seconds": round(seconds, 3)}, _details(outcome)
        if tuning:
            criterion = exam.task.criteria[0]
            tried = tuning.by_rate(criterion)
            details["tuning"] = {"metric": criterion, "lr": list(tried), "value": plain(list(tried.values()))}
            score |= {"lr": setting["lr"]} | ({"mean_loss_lr": best["mean_loss"]["lr"]} if "mean_loss" in best else {})
            score |= {"tuned": {name: setting[name] for name in grids[label]}} if grids[label] else {}
        elif isinstance(solver, Method) and solver.rule.tunable:
            score["lr"] = torch.as_tensor(solver.rule.current().lr, dtype=torch.float64).item()
            score["fixed_lr"] = True
        if not isinstance(solver, Method):
            score["steps"] = 0
        if first is None:
            first = outcome.metrics[main][:, 0]
        else:
            score["gap"], score["gap_ci95"] = interval(outcome.metrics[main][:, 0] - first)
        comparison.scores[label], comparison.details["methods"][label] = score, details
        for name, pictures in outcome.pictures.items():
            comparison.details.setdefault("pictures", {})[label if name == "result" else name] = _png(pictures)
    if isinstance(exam.task, Surface):
        comparison.details["surface"] = exam.task.contours()
    return comparison


def check_comparable(solvers: Mapping[str, Any], others: Others) -> dict[str, Others]:
    """Gives each solver those of the other hyperparameters that it has, and refuses any that none has."""
    if "lr" in others:
        raise UserError("Rates are always tuned, on a grid that widens by itself. Remove 'lr' from the values to try.")
    grids: dict[str, Others] = {}
    for label, solver in solvers.items():
        grids[label] = {name: values for name, values in others.items() if name in _hyperparameters(solver)}
        for name, values in grids[label].items():
            for value in values:
                _check_value(solver, name, value)
    if unused := [name for name in others if not any(grid.get(name) for grid in grids.values())]:
        raise UserError(
            f"No compared optimizer has '{unused[0]}' to tune. Give values for one such as beta1 or momentum."
        )
    return grids


def _hyperparameters(method: Method) -> list[str]:
    if isinstance(method, Looped):
        return method.hyperparameters
    return [name for name, value in method.rule.arguments().items() if isinstance(value, float)]


def _check_value(method: Method, name: str, value: float) -> None:
    if isinstance(method, Looped):
        method.optimizer([torch.nn.Parameter(torch.zeros(1, 1))], **{name: value})
    else:
        method.rule.adjusted("the values to tune over", **{name: value})


def _png(pictures: torch.Tensor) -> str:
    """Those of the first problems, one above the other, in base64."""
    content = io.BytesIO()
    Image.fromarray(pictures[:_PICTURED_PROBLEMS, 0].flatten(0, 1).cpu().numpy()).save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def _details(outcome: Outcome) -> dict[str, Any]:
    curves = {name: x[:, 0] for name, x in outcome.curves.items()}
    path = (
        {"path": list(zip(plain(curves.pop("x")[0]), plain(curves.pop("y")[0]), strict=True))} if "x" in curves else {}
    )
    return path | {
        "problems": {name: plain(x[:, 0]) for name, x in outcome.metrics.items()},
        "curves": {name: dict(zip(("mean", "ci95"), interval(x), strict=True)) for name, x in curves.items()},
    }
