"""What meta-training sees besides the task as it is."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import pydantic

from metaopt.arguments import STRICT, Count, Decay
from metaopt.draws import Draws, key_of
from metaopt.errors import UserError
from metaopt.optimizers.base import Rule
from metaopt.tasks.base import Task
from metaopt.training.estimators import Estimator
from metaopt.training.gradients import Gradient, Source
from metaopt.training.imitation import Imitation
from metaopt.training.method import Method
from metaopt.training.scaling import Scaled, ScalingOf


@pydantic.dataclasses.dataclass(config=STRICT, kw_only=True, frozen=True)
class Lessons:
    """Validation is on the task alone, whatever these say.

    - `mixture`: tasks to train on in its place. They take turns, `tasks_per_update` at a time.
    - `scaling`: the spread of random scaling, with a factor for each weight or for each problem.
    - `vanishing`: the most by which the logarithms of some problems' first gradients are lowered. See `Scaled`.
    - `imitation`: the share of updates in which the rule imitates `teacher`.
    """

    mixture: Sequence[Task] = ()
    tasks_per_update: Count = 1
    scaling: Annotated[float, pydantic.Field(ge=0, le=20)] = 0.0
    scaling_of: ScalingOf = "weight"
    vanishing: Annotated[float, pydantic.Field(ge=0, le=20)] = 0.0
    imitation: Decay = 0.0
    teacher: Rule | None = None

    def __bool__(self) -> bool:
        return bool(self.mixture or self.scaling or self.vanishing or self.imitation)

    def source(
        self,
        task: Task,
        method: Method,
        estimator: Estimator,
        seed: int,
        unrolls: Callable[[Task, Estimator, int], Source],
    ) -> Source:
        if self and (method.start.weights is not None or method.start.head != "network"):
            raise UserError(
                "A mixture, scaling, vanishing and imitation teach a rule, from random starts. Set start=random."
            )
        if self.imitation and not (self.teacher and self.teacher.tunable and not self.teacher.learn):
            raise UserError("Imitation needs a hand-designed teacher, such as {name: adam, lr: 0.01}.")
        for other in self.mixture:
            method.check(other)
        tasks = list(self.mixture or [task])
        if self.scaling or self.vanishing:
            tasks = [Scaled(x, self.scaling, self.scaling_of, self.vanishing) for x in tasks]
        if not (self.mixture or self.imitation):
            return unrolls(tasks[0], estimator, seed)
        estimators = [estimator, Imitation(self.teacher)] if self.imitation and self.teacher else [estimator]
        members = [[unrolls(x, e, key_of(seed, i, j)) for j, x in enumerate(tasks)] for i, e in enumerate(estimators)]
        return _Mixture(task, method, seed, members, self)


class _Mixture(Source):
    """Each member keeps its own open problems."""

    def __init__(self, task: Task, method: Method, seed: int, members: list[list[Source]], lessons: Lessons) -> None:
        super().__init__(task, method, lessons.tasks_per_update, seed)
        self.members, self.imitation, self.latest = members, lessons.imitation, list[Source]()
        self.everyone = [member for group in members for member in group]

    def __call__(self) -> Gradient:
        imitating = Draws.of(self.seed, "imitation", range(self.batches, self.batches + 1)).uniform() < self.imitation
        group, first = self.members[int(imitating)], self.batches * self.meta_batch
        self.batches += 1
        self.latest = [group[turn % len(group)] for turn in range(first, first + self.meta_batch)]
        return self.mean([member() for member in self.latest])

    def abandon(self) -> None:
        for member in self.latest:
            member.abandon()

    def lengthen(self, horizon: int) -> None:
        for member in self.everyone:
            member.lengthen(horizon)

    def state(self) -> dict[str, Any]:
        return super().state() | {"members": [member.state() for member in self.everyone]}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for member, own in zip(self.everyone, state["members"], strict=True):
            member.restore(own)
