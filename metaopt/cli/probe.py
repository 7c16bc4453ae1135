"""`metaopt probe`: a comparison that also records how each rule's update depends on the gradient."""

from pathlib import Path

from metaopt.cli.building import Section
from metaopt.cli.commands import Compare
from metaopt.cli.settings import General
from metaopt.draws import Draws, key_of, seeded
from metaopt.errors import UserError
from metaopt.tasks import Task
from metaopt.training import Looped, Method
from metaopt.training.comparison import Comparison
from metaopt.training.probing import responses
from metaopt.training.trainer import Log


class Probe(Compare):
    def __init__(self, config: Section, general: General, task: Task) -> None:
        super().__init__(config, general, task)
        self.methods = {k: x for k, x in self.solvers.items() if isinstance(x, Method) and not isinstance(x, Looped)}
        if others := [label for label in self.solvers if label not in self.methods]:
            raise UserError(f"{others[0]} is not one of metaopt's update rules, so it cannot be probed. Leave it out.")
        if not (self.evaluation.tasks and self.evaluation.steps):
            raise UserError("A probe needs a problem and a step. Raise evaluation.tasks and evaluation.steps from 0.")

    def run(self, folder: Path, log: Log, origin: Section, result: Section) -> Comparison:
        comparison = super().run(folder, log, origin, result)
        if not comparison.scores:  # Only the first rank scores.
            return comparison
        rules = {label: method.rule for label, method in self.methods.items()}
        for label in self.tuned:
            score = comparison.scores[label]
            rules[label] = rules[label].replace(lr=score["lr"], **score.get("tuned", {}))
        task, seed, steps = next(iter(self.tasks.values())), self.general.seed, self.evaluation.steps
        problem = task.sample(Draws.of(seed, "probe", range(1), task.device), self.evaluation.split)
        start = next(iter(self.methods.values())).begin(task, problem, steps)
        with seeded(key_of(seed, "probe"), task.device):
            comparison.details["responses"] = responses(task, rules, start, steps)
        return comparison
