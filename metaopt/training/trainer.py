"""The outer loop: meta-updates, validation and checkpoints."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, cast

import pydantic
import torch
from rich.progress import Progress

from metaopt.arguments import STRICT, Count, NonNegative, Positive, Whole
from metaopt.console import console
from metaopt.draws import key_of, seeded
from metaopt.errors import UserError
from metaopt.files import append, writing
from metaopt.interrupts import deferred_interrupts
from metaopt.learners.base import Learner
from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Task
from metaopt.tasks.episodes import Episodes
from metaopt.tasks.solver import Solver
from metaopt.training import checkpoints, ranks, setting
from metaopt.training.curriculum import Curriculum
from metaopt.training.estimators import Estimator, Truncated
from metaopt.training.evaluation import Exam, plain
from metaopt.training.gradients import LearnerLosses, Source, Unrolls
from metaopt.training.lessons import Lessons
from metaopt.training.looped import Looped
from metaopt.training.meta_step import MetaStep
from metaopt.training.method import Method, check_solver, describe_rule
from metaopt.training.staggered import Staggered

MOST_SKIPS_IN_A_ROW = 20
Log = Callable[[dict[str, Any]], None]


@dataclass
class Standing:
    """How far training has come."""

    status: Literal["running", "finished", "diverged", "interrupted"] = "running"
    updates: int = 0
    seconds: float = 0.0
    validation: float | None = None  # The best so far.
    last_validation: float | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    logged_bytes: int = 0
    unlogged: list[tuple[float, float]] = field(default_factory=list)  # Losses and gradient norms.


@pydantic.dataclasses.dataclass(config=STRICT, kw_only=True, frozen=True)
class Trainer:
    """Training ends at `updates` or `minutes`, whichever comes first, and the meta-optimizer's decay follows that.

    A problem lasts `horizon` steps, and each meta-update covers `unroll` of them, by default all. Validation runs
    `validation_tasks` problems of their own split for `validation_steps`, by default the horizon. A learned start's
    rate is `start_rate` times the meta-optimizer's.

    With `stagger`, problems end at different updates. With `shortest_horizon` they do so too, and each draws its
    horizon, log-uniformly from there up. `curriculum` lists longer horizons to go on to; see `Curriculum`.
    """

    updates: Whole | None = None
    minutes: Positive | None = None
    horizon: Count = 100
    unroll: Count | None = None
    meta_batch: Count = 1
    stagger: bool = False
    shortest_horizon: Count | None = None
    curriculum: tuple[Count, ...] = ()
    start_rate: NonNegative = 1.0
    validate_every: Count = 500
    validation_tasks: Count = 8
    validation_steps: Whole | None = None
    log_every: Count = 50
    save_seconds: NonNegative = 30.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.updates is None and self.minutes is None:
            raise UserError("Training needs a budget. Set trainer.updates or trainer.minutes.")
        if (self.shortest_horizon or 0) > self.horizon:
            raise UserError("trainer.shortest_horizon is longer than trainer.horizon. Lower it.")
        if any(later <= earlier for earlier, later in pairwise([self.horizon, *self.curriculum])):
            raise UserError("trainer.curriculum must rise from trainer.horizon, as in [200, 500] after 100.")

    def source(
        self, task: Task, model: Solver, estimator: Estimator | None = None, lessons: Lessons | None = None
    ) -> Source:
        check_solver(model)
        if isinstance(model, Looped):
            raise UserError(f"torch's {model.name} can be scored, but not trained. Use a Method with a rule instead.")
        with seeded(key_of(self.seed, "bind"), task.device):
            model.bind(task, self.seed)
        if isinstance(model, Learner):
            if self.stagger or self.shortest_horizon or self.curriculum or lessons:
                raise UserError(
                    "A learner takes no steps, so it has no use for staggering, a curriculum, a mixture, scaling or a "
                    "teacher. Leave them out."
                )
            return LearnerLosses(cast(Episodes, task), model, self.meta_batch, self.seed)

        def unrolls(task: Task, estimator: Estimator, seed: int) -> Source:
            method = cast(Method, model)
            common = task, method, estimator, self.horizon, self.unroll or self.horizon, self.meta_batch, seed
            for horizon in self.curriculum:
                estimator.check(method, horizon, self.unroll or self.horizon)
            return (
                Staggered(*common, self.shortest_horizon) if self.stagger or self.shortest_horizon else Unrolls(*common)
            )

        return (lessons or Lessons()).source(task, cast(Method, model), estimator or Truncated(), self.seed, unrolls)

    def fit(
        self,
        task: Task,
        model: Solver,
        meta_optimizer: Rule,
        folder: str | Path,
        estimator: Estimator | None = None,
        log: Log = lambda metrics: None,
        origin: dict[str, Any] | None = None,
        lessons: Lessons | None = None,
    ) -> Standing:
        """Trains `model` in place, going on from the folder's `last.safetensors` if there is one.

        Only the budget may then differ, and a larger one takes a finished run further. `best.safetensors` holds the
        weights that validated best. `origin` is plain data to keep in the checkpoints, which then identifies the run.
        """
        source = self.source(task, model, estimator, lessons)
        if self.updates != 0 and not source.parameters and isinstance(model, Method) and [*model.rule.parameters()]:
            raise UserError("The rule is frozen, as `metaopt.load` gives it. Call rule.requires_grad_() to train it.")
        training = _Training(self, task, source, model, meta_optimizer, Path(folder).expanduser(), log, origin)
        if origin is None:
            training.setting = setting.described(
                model=model.describe(),
                task=task,
                fixed_problem=setting.probe(task),
                meta_optimizer=describe_rule(meta_optimizer),
                estimator=estimator or Truncated(),
                lessons=lessons or Lessons(),
                trainer=self,
            )
        return training.run()


class _Training:
    def __init__(
        self, plan: Trainer, task: Task, source: Source, model: Solver, rule: Rule, folder: Path, log: Log, origin: Any
    ) -> None:
        self.plan, self.source, self.model = plan, source, model
        self.folder, self.log, self.origin = folder, log, origin
        self.step, self.standing = MetaStep(model, rule, plan.start_rate), Standing()
        steps = plan.horizon if plan.validation_steps is None else plan.validation_steps
        self.exam = Exam(task, "validation", plan.validation_tasks, steps, purpose="validate")
        self.curriculum = Curriculum([plan.horizon, *plan.curriculum])
        if plan.curriculum:
            self.exam = replace(self.exam, steps=self.curriculum.next_horizon)
        self.writes, self.marks, self.setting = ranks.index() == 0, checkpoints.marks_of(task), dict[str, Any]()

    def run(self) -> Standing:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        self._restore()
        now, plan = self.standing, self.plan
        began, saved = time.monotonic() - now.seconds, now.seconds
        with (
            deferred_interrupts() as interrupted,
            Progress(console=console, transient=True, disable=not (self.writes and console.is_terminal)) as bar,
        ):
            shown = bar.add_task("Training", total=1)
            while now.status == "running":
                if self._progress() < 1:
                    self._update()
                now.seconds, asked = self._agreed(time.monotonic() - began, interrupted.is_set())
                if now.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
                    now.status = "diverged"
                elif self._progress() >= 1:
                    now.status = "finished"
                self._report()
                bar.update(shown, completed=self._progress(), description=self._caption())
                if asked or now.status != "running" or now.seconds - saved >= plan.save_seconds:
                    self._save()
                    saved = now.seconds
                if asked and now.status == "running":
                    now.status = "interrupted"
        if self._agreed(0.0, interrupted.is_set())[1]:  # A signal in the last update must still stop what follows.
            now.status = "interrupted"
        return now

    def _progress(self) -> float:
        now, plan = self.standing, self.plan
        if plan.updates == 0 or not self.source.parameters:
            return 1.0
        return max(now.updates / (plan.updates or math.inf), now.seconds / (60 * (plan.minutes or math.inf)))

    def _agreed(self, seconds: float, asked: bool) -> tuple[float, bool]:
        """Ranks must stop, and decay their rates, together."""
        if ranks.count() == 1:
            return seconds, asked
        ranks.average([both := torch.tensor([seconds, asked], device=self.source.task.device)])
        return both[0].item(), bool(both[1])

    def _update(self) -> None:
        now = self.standing
        with seeded(key_of(self.plan.seed, "update", now.updates, ranks.index()), self.source.task.device):
            loss, norm = self.step(self.source(), self._progress())
        now.updates += 1
        if math.isfinite(loss + norm):
            now.skipped_in_a_row = 0
            now.unlogged.append((loss, norm))
        else:
            now.skipped, now.skipped_in_a_row = now.skipped + 1, now.skipped_in_a_row + 1
            self.source.abandon()

    def _report(self) -> None:
        now = self.standing
        validating = now.status != "running" or now.updates % self.plan.validate_every == 0
        if not validating and now.updates % self.plan.log_every:
            return
        means = [sum(column) / len(column) for column in zip(*now.unlogged, strict=True)] or [None, None]
        metrics = {
            "update": now.updates,
            "seconds": round(now.seconds, 3),
            "meta_loss": means[0],
            "grad_norm": means[1],
        }
        metrics |= {"lr": self.step.rate, "skipped": now.skipped}
        metrics |= {"horizon": self.curriculum.horizon} if self.plan.curriculum else {}
        now.unlogged = []
        if validating:
            metrics["validation"] = self._validate()
        if self.writes:
            now.logged_bytes = append(self.folder / "metrics.jsonl", json.dumps(metrics) + "\n", at=now.logged_bytes)
            self.log(metrics)

    def _validate(self) -> float | None:
        now = self.standing
        now.last_validation = value = ranks.gather(plain(self.exam.validate(self.model)))[0]
        if improved := value is not None and self._finite() and (now.validation is None or value < now.validation):
            now.validation = value
            if self.writes:
                self._write("best", updates=now.updates, validation=value)
        if now.status == "finished" and now.validation is None:
            now.status = "diverged"
        if self.writes and not console.is_terminal:
            console.print(f"{self._caption()}, {now.seconds:.0f} s")
        if self.plan.curriculum and now.status == "running":
            self._follow_curriculum(improved)
        return value

    def _follow_curriculum(self, improved: bool) -> None:
        now, verdict = self.standing, self.curriculum.judge(improved)
        if verdict == "stop":
            now.status = "finished" if now.validation is not None else "diverged"
        elif verdict == "advance":
            ranks.gather(None)  # The first rank has written the best weights by now.
            checkpoints.Checkpoint.read(self.folder).fill(self.model)
            self._enter_stage()
            now.validation = ranks.gather(plain(self.exam.validate(self.model)))[0]

    def _enter_stage(self) -> None:
        self.source.lengthen(self.curriculum.horizon)
        self.exam = replace(self.exam, steps=self.curriculum.next_horizon)

    def _caption(self) -> str:
        value = self.standing.last_validation
        return f"Update {self.standing.updates}" + ("" if value is None else f", validation {value:.4g}")

    def _finite(self) -> bool:
        return all(x.isfinite().all() for x in self.model.state_dict().values())

    def _save(self) -> None:
        resume = {
            "standing": asdict(self.standing),
            "step": self.step.state(),
            "curriculum": asdict(self.curriculum),
            "ranks": ranks.gather(self.source.state()),
            "setting": self.setting,
        }
        if self.writes and self._finite():
            self._write("last", resume=resume)

    def _write(self, name: str, **contents: Any) -> None:
        checkpoints.save(self.folder / f"{name}.safetensors", self.model, origin=self.origin, **self.marks, **contents)

    def _restore(self) -> None:
        if not (path := self.folder / "last.safetensors").exists():
            return
        remedy = "Put back the run's own, or delete it to train from the beginning."
        try:
            checkpoint = checkpoints.Checkpoint.read(path, self.source.task.device)
        except checkpoints.Damaged as error:
            raise UserError(f"{path} is cut off, or is not a metaopt checkpoint. {remedy}") from error
        resume = checkpoint.contents.get("resume")
        if not resume or checkpoint.contents.get("origin") not in (None, json.loads(json.dumps(self.origin))):
            raise UserError(f"{path} is not where this run left off. {remedy}")
        if len(resume["ranks"]) != ranks.count():
            raise UserError(
                f"{path} cannot go on with {ranks.count()} process(es). Launch it as it was first launched."
            )
        was = resume.get("setting") or setting.described(model=checkpoint.contents["model"])
        setting.check_same(self.folder, was, self.setting)
        checkpoint.fill(self.model)
        checkpoint.check_suits(self.model, self.exam.task)
        self.standing = Standing(**resume["standing"])
        rebudgeted = any(was.get(name, self.setting.get(name)) != self.setting.get(name) for name in setting.BUDGET)
        if self.standing.status == "finished" and rebudgeted and self._progress() < 1:
            self.standing.status = "running"
        self.step.restore(resume["step"])
        if self.plan.curriculum:
            self.curriculum = Curriculum(**resume["curriculum"])
            self._enter_stage()
        self.source.restore(resume["ranks"][ranks.index()])
