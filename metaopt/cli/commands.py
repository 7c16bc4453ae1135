"""`train`, `evaluate` and `compare`. Each checks its whole config when it is made, before any work."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from metaopt.cli import building
from metaopt.cli.building import Section, checking
from metaopt.cli.settings import Entries, Evaluation, General, Pretraining
from metaopt.console import console
from metaopt.draws import key_of, seeded
from metaopt.errors import UserError
from metaopt.learners import LEARNERS, Learner
from metaopt.optimizees.weights import Weights
from metaopt.tasks import Task
from metaopt.tasks.solver import Solver
from metaopt.training import Checkpoint, Exam, Method, Start, Trainer, compare, ranks
from metaopt.training.comparison import Comparison, check_comparable
from metaopt.training.meta_step import MetaStep
from metaopt.training.trainer import Log, Standing


class Command:
    def __init__(self, config: Section, general: General, task: Task) -> None:
        self.config, self.general, self.task = config, general, task
        with checking("evaluation"):
            self.evaluation = Evaluation(**config["evaluation"])
        if not self.evaluation.tune_mean_loss:
            task.criteria = task.criteria[:1]
        self.solvers: dict[str, Solver] = {}
        self.tasks: dict[str, Task] = {}
        self.tuned: list[str] = []

    def run(self, folder: Path, log: Log, origin: Section, result: Section) -> Comparison:
        """Fills in `result` as it goes, so that an interruption keeps what is known, and returns the scores."""
        result["status"] = "finished"
        if len(self.solvers) == 1 and not self.tuned:
            settings = self.evaluation
            exam = Exam(
                next(iter(self.tasks.values())), "validation", settings.tuning_tasks, settings.steps, purpose="validate"
            )
            validation = exam.validate(*self.solvers.values())
            result |= {"validation": validation} if math.isfinite(validation) else {"status": "diverged"}
        return self.score()

    def enter(self, label: str, solver: Solver, tuned: bool = False, task: Task | None = None) -> None:
        solver.bind(task := task or self.task, self.general.seed)
        options = [label, f"{label} (tuned)" if tuned else label]
        options += [f"{label} ({n})" for n in range(2, len(self.solvers) + 2)]
        label = next(option for option in options if option not in self.solvers)
        self.solvers[label], self.tasks[label] = solver, task
        self.tuned += [label] if tuned else []

    def enter_rivals(self, entries: Entries, start: Start) -> None:
        for entry in entries:
            task = building.task_for(entry, self.task, self.config, self.general.typed)
            self.enter(*building.build_contestant(entry, task, start), task)
        check_comparable({label: self.solvers[label] for label in self.tuned}, self.evaluation.tune)

    def score(self) -> Comparison:
        settings = self.evaluation
        if not settings.tasks or ranks.index():
            return Comparison()
        size = settings.split, settings.tasks, settings.steps
        exam = Exam(self.task, *size, self.general.seed, curve_problems=settings.curve_tasks)
        grid = settings.tune, settings.rates_per_decade, settings.rates
        comparison = compare(exam, self.solvers, self.tuned, settings.tuning_tasks, *grid, tasks=self.tasks)
        if settings.published is not None:
            next(iter(comparison.scores.values()))["published"] = settings.published
        return comparison

    def configured(self) -> tuple[str, Solver]:
        with seeded(key_of(self.general.seed, "model"), self.task.device):
            model = building.build_model(self.config)
            model.bind(self.task, self.general.seed)
        return str((self.config["learner"] or self.config["optimizer"]).get("name", model.name)), model


class Evaluate(Command):
    def __init__(self, config: Section, general: General, task: Task) -> None:
        super().__init__(config, general, task)
        label, model = building.build_checkpoint(general.checkpoint, task) if general.checkpoint else self.configured()
        if not general.checkpoint and not (
            isinstance(model, Method) and model.rule.tunable and not model.start.pretrained
        ):
            raise UserError(f"{label} has to be trained first. Give checkpoint=RUN, or an optimizer such as adam.")
        self.enter(label, model)


class Compare(Command):
    """Hand-designed rules begin where the checkpoint does."""

    def __init__(self, config: Section, general: General, task: Task) -> None:
        super().__init__(config, general, task)
        start = Start()
        if general.checkpoint:
            label, model = building.build_checkpoint(general.checkpoint, task)
            start = getattr(model, "start", start)
            self.enter(label, model)
        self.enter_rivals(general.optimizers, start)
        if not self.solvers:
            raise UserError("There is nothing to compare. Give 'optimizers=[sgd,adam]', or a checkpoint.")


class Train(Command):
    def __init__(self, config: Section, general: General, task: Task) -> None:
        super().__init__(config, general, task)
        if general.checkpoint:
            raise UserError("`train` takes no checkpoint. Use init_from=CHECKPOINT for its weights, or resume=RUN.")
        with checking("trainer"):
            self.trainer = Trainer(**config["trainer"] | {"seed": general.seed})
        self.label, self.model = self.configured()
        self.estimator = building.build_estimator(config)
        self.meta_optimizer = building.build_rule("meta_optimizer", config["meta_optimizer"])
        self.lessons = building.build_lessons(config, task)
        self.learns = bool(self.trainer.source(task, self.model, self.estimator, self.lessons).parameters)
        MetaStep(self.model, self.meta_optimizer)
        self.enter(self.label, self.model)
        self.enter_rivals(self.evaluation.baselines, getattr(self.model, "start", Start()))
        self.pretrain: Callable[[Path, Log, Section], Standing] | None = None
        if general.init_from:
            (first := Checkpoint.read(general.init_from)).fill(self.model)
            first.check_suits(self.model, task)
        elif isinstance(self.model, Method) and self.model.start.pretrained:
            self._plan_pretraining(self.model.start)
        elif isinstance(self.model, Learner) and (path := self._pretraining().checkpoint):
            self.model.embedding.load_state_dict(self._embedding_in(path).state_dict())
        elif self._pretraining().checkpoint and "pretraining.checkpoint" in general.typed and "row" not in config:
            raise UserError(
                "This start is not pre-trained, so pretraining.checkpoint has no effect. Add start=pretrained."
            )

    def run(self, folder: Path, log: Log, origin: Section, result: Section) -> Comparison:
        before = Standing("finished")
        if self.pretrain:
            before = self.pretrain(folder / "pretraining", log, origin)
            result["pretraining"] = {"updates": before.updates, "seconds": round(before.seconds, 3)}
        standing = Standing(before.status)
        if before.status == "finished":
            if not self.learns:
                console.print(f"{self.label} has nothing to meta-learn, so it is scored as it is.")
            origin = origin | {"label": self.label}
            standing = self.trainer.fit(
                self.task, self.model, self.meta_optimizer, folder, self.estimator, log, origin, self.lessons
            )
        for name in "status", "updates", "validation", "last_validation", "skipped":
            result[name] = getattr(standing, name)
        result["train_seconds"] = round(before.seconds + standing.seconds, 3)
        if standing.status != "finished" or ranks.index():
            return Comparison()
        Checkpoint.read(folder).fill(self.model)
        return self.score()

    def _pretraining(self) -> Pretraining:
        with checking("pretraining"):
            return Pretraining(**self.config["pretraining"])

    def _embedding_in(self, path: Path) -> Weights:
        learner = Checkpoint.read(path).model(self.task)
        if not isinstance(learner, Learner):
            raise UserError(f"{path} is no learner's. Name RUN/pretraining, or use init_from instead.")
        return learner.embedding

    def _plan_pretraining(self, start: Start) -> None:
        plan = self._pretraining()
        if plan.checkpoint:
            return start.adopt(self._embedding_in(plan.checkpoint))
        learner = building.make("pretraining.learner", plan.learner, LEARNERS)
        rule = building.build_rule("pretraining.optimizer", plan.optimizer)
        whole, share = self.trainer, plan.share if self.learns else 1.0
        budget: dict[str, Any] = {
            "updates": whole.updates and whole.updates * plan.updates_each,
            "minutes": whole.minutes and whole.minutes * share,
        }
        budget |= {"stagger": False, "shortest_horizon": None, "curriculum": ()}
        trainer = dataclasses.replace(whole, meta_batch=1, validate_every=plan.validate_every, **budget)
        trainer.source(self.task, learner)
        if self.learns and whole.minutes:
            self.trainer = dataclasses.replace(whole, minutes=whole.minutes * (1 - share))

        def pretrain(folder: Path, log: Log, origin: Section) -> Standing:
            def log_apart(metrics: Section) -> None:
                log({f"pretraining/{name}": value for name, value in metrics.items()})

            console.print("Pre-training the start.")
            standing = trainer.fit(self.task, learner, rule, folder, log=log_apart, origin=origin)
            if standing.status == "finished":
                if ranks.index() == 0:
                    Checkpoint.read(folder).fill(learner)
                learner.load_state_dict(ranks.gather({k: x.cpu() for k, x in learner.state_dict().items()})[0])
                start.adopt(learner.embedding)
            return standing

        self.pretrain = pretrain


COMMANDS: dict[str, type[Command]] = {"train": Train, "evaluate": Evaluate, "compare": Compare}
