"""A method: a start, and a rule that goes on from it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from metaopt.errors import UserError
from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Problems, Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.solver import Grid, Outcome, Solver
from metaopt.tasks.supervised import Supervised
from metaopt.tasks.surfaces import Surface
from metaopt.training.callbacks import watched
from metaopt.training.start import Start
from metaopt.training.unroll import Run, Step, unroll

_LARGE = 2**20


def check_solver(solver: object) -> None:
    if not isinstance(solver, Solver):
        raise UserError(
            f"{solver!r} is neither a Method nor a learner. Wrap a rule as Method(rule), and a torch.optim class as "
            "Looped(the_class)."
        )


def describe_rule(rule: Rule) -> dict[str, Any]:
    arguments = rule.arguments()
    if "rules" in arguments:
        arguments["rules"] = {pattern: describe_rule(part) for pattern, part in arguments["rules"].items()}
    return {"name": rule.name, **arguments}


class Method(Solver):
    """MAML is `Method(SGD(lr=0.05), Start(learned=True))`; a learned optimizer is `Method(CoordinatewiseLSTM())`."""

    def __init__(self, rule: Rule, start: Start | None = None) -> None:
        super().__init__()
        self.rule, self.start, self.name = rule, start or Start(), rule.name
        self.tunable = rule.tunable and not rule.learn

    def bind(self, task: Task, seed: int = 0) -> None:
        self.layout = task.layout
        self.rule.bind(task.layout)
        self.start.bind(task, seed)
        self.to(task.device, task.dtype)
        self.check(task)

    def check(self, task: Task) -> None:
        """Lets the rule refuse a network that it cannot step."""
        remedy = "Use a smaller optimizee, batch or image size, or an optimizer that remembers less."
        task.check_fits(f"One step of {self.name}", self.state_size(task) + task.activations, remedy)

    def state_size(self, task: Task) -> int:
        """The numbers that one row carries from step to step."""
        device = task.device if task.layout.size < _LARGE else "meta"  # Which takes no memory, but is slow to load.
        state = self.rule.init(
            torch.zeros(1, task.layout.size, dtype=task.dtype, device=device), task.layout, horizon=1
        )
        return sum(x.numel() for x in (state.params, *state.memory.values()))

    def describe(self) -> dict[str, Any]:
        network = {"layout": self.layout.shapes, "head": self.layout.head}
        return {"rule": describe_rule(self.rule), "start": self.start.arguments(), **network}

    def begin(self, task: Task, problems: Problems, horizon: int, rule: Rule | None = None, copies: int = 1) -> Run:
        params, buffers = self.start(task, problems)
        if copies > 1:
            params = params.repeat_interleave(copies, 0)
            buffers = {name: x.repeat_interleave(copies, 0) for name, x in buffers.items()}
        return Run(problems, (rule or self.rule).init(params, task.layout, horizon), buffers, 0)

    def steps(self, task: Task, rule: Rule, run: Run, steps: int) -> Iterator[Step]:
        return unroll(task, rule, run, steps)

    def solve(self, task: Task, problems: Problems, steps: int, grid: Grid, detailed: bool) -> Outcome:
        rule = self.rule.replace(**{name: _column(task, grid, name).repeat(len(problems.draws), 1) for name in grid[0]})
        run = self.begin(task, problems, steps, rule, copies=len(grid))
        if rule.built_in and _may_overwrite(task):
            rule = rule.replace(in_place=True)
            run = run._replace(state=run.state._replace(params=run.state.params.clone()))
        curves, losses = defaultdict[str, list[Tensor]](list), []

        def record() -> None:
            for name, value in _traced(task, rule, run).items() if detailed else ():
                curves[name].append(value)

        record()
        for step in self.steps(task, rule, run, steps):
            run = step.after
            losses.append(step.loss)
            record()
        solution = rule.solution(run.state)
        curves["loss"] = [*losses, task.loss(solution, run.buffers, task.batch(problems, steps))[0]]
        metrics = task.metrics(solution, run.buffers, problems) | rule.observe(run.state)
        metrics["mean_loss"] = torch.stack(losses or curves["loss"]).mean(0)
        if not detailed:
            return Outcome(metrics, {})
        stacked = {name: torch.stack(values, 1) for name, values in curves.items()}
        return Outcome(metrics, stacked, task.pictures(solution, problems))


def _may_overwrite(task: Task) -> bool:
    """Other tasks' losses and paths may be views of the weights, and a callback may keep what it is shown."""
    return isinstance(task, Supervised) and task.device.type == "cpu" and not (torch.is_grad_enabled() or watched())


def _column(task: Task, grid: Grid, name: str) -> Tensor:
    """Filled on the device, since a CUDA graph cannot copy from the host."""
    return torch.cat([torch.full((1, 1), setting[name], dtype=task.dtype, device=task.device) for setting in grid])


def _traced(task: Task, rule: Rule, run: Run) -> dict[str, Tensor]:
    figures = rule.trace(run.state) if run.step else {}
    if isinstance(task, Episodes):
        figures["accuracy"] = task.metrics(rule.solution(run.state), run.buffers, run.problems)["accuracy"]
    if isinstance(task, Surface):
        figures["x"], figures["y"] = rule.solution(run.state).unbind(1)
    return figures
