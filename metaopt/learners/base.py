"""What every learner is: an embedding, and a way to label queries from the embedded support set."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, cast, dataclass_transform

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map

from metaopt.arguments import Count, Positive, check_defaults, checked_fields, register
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.weights import Weights
from metaopt.tasks.base import Problems, Task
from metaopt.tasks.classification import cross_entropy
from metaopt.tasks.episodes import Episodes, Size
from metaopt.tasks.solver import Grid, Outcome, Solver

LEARNERS: dict[str, type["Learner"]] = {}


@dataclass_transform(kw_only_default=True, eq_default=False)
def learner[L: type[Learner]](name: str) -> Callable[[L], L]:
    """Makes a class's annotated fields its checked arguments, and registers it for configs and checkpoints."""
    return partial(register, LEARNERS, name)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    return functional.normalize(a, dim=-1) @ functional.normalize(b, dim=-1).mT


@contextmanager
def _scoring(learner: nn.Module, transductive: bool) -> Iterator[None]:
    """Puts its own layers in evaluation mode. A transductive batch norm uses the batch, and remembers none of it."""
    modes = {layer: layer.training for layer in learner.modules()}
    norms = {x: x.track_running_stats for x in modes if transductive and isinstance(x, _BatchNorm) and x.training}
    learner.eval()
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
        for norm, tracking in norms.items():
            norm.track_running_stats = tracking


@checked_fields
class Learner(Solver):
    """A subclass writes `logits`. The embedding is the optimizee without its last layer.

    Training episodes may have other sizes than the task's. `train_ways` is capped at the number of training classes.
    `logit_scale` multiplies the logits. That changes no answer, only how sure of it the loss takes the learner to be.
    """

    train_ways: Count | None = None
    train_shots: Count | None = None
    train_queries: Count | None = None
    logit_scale: Positive = 1.0

    name: ClassVar[str]  # type: ignore[misc]

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)  # With its parent's, its checkpoints would load as that.

    def __post_init__(self) -> None:
        super().__init__()
        check_defaults(self, "@learner")

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        """From features [problems, ways, shots, F] and [problems, Q, F] to [problems, Q, ways]."""
        raise NotImplementedError

    def build(self, task: Episodes, features: int) -> None:
        """Creates any parameters beside the embedding."""

    def bind(self, task: Task, seed: int = 0) -> None:
        if not isinstance(task, Episodes):
            raise UserError(f"{self.name} labels few-shot episodes. Use a task such as omniglot, or drop `learner`.")
        if hasattr(self, "embedding"):
            return self.embedding.check_fits(task.layout.body)
        _, features = task.layout.shapes[task.optimizee.head[0]]
        whole = task.initial_params(draws := Draws.of(seed, "start", range(1), task.device))
        params = task.layout.body.flatten(task.layout.unflatten(whole))
        self.embedding: Weights = Weights(params, task.buffers_for(draws), learned=params.numel() > 0)
        self.build(task, features)
        self.to(task.device, task.dtype)

    def describe(self) -> dict[str, Any]:
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {"learner": {"name": self.name, **arguments}}

    def train_size(self, task: Episodes) -> Size:
        ways, shots, queries = task.train_size
        ways = min(self.train_ways or ways, task.classes("train") or ways)
        return Size(ways, self.train_shots or shots, self.train_queries or queries)

    def loss(self, task: Episodes, draws: Draws) -> Tensor:
        """The loss of one training episode."""
        problems = task.sample(draws, "train", self.train_size(task))
        return cross_entropy(self._answer(task, problems, train=True), problems.data["query_labels"])[0]

    def solve(self, task: Task, problems: Problems, steps: int, grid: Grid, detailed: bool) -> Outcome:
        task = cast(Episodes, task)
        with _scoring(self, task.transductive):
            return Outcome(task.judge(self._answer(task, problems, train=False), problems), {})

    def embed(self, task: Episodes, images: Any, train: bool) -> Tensor:
        """Training updates the running statistics. Scoring uses them, unless the task is transductive."""
        count = len(tree_leaves(images)[0])
        buffers = {name: x.expand(count, *x.shape[1:]) for name, x in self.embedding.statistics.items()}
        rows = self.embedding.params.expand(count, -1)
        features, buffers = task.optimizee.features(rows, buffers, images, train or task.scoring_mode)
        if train:
            self.embedding.keep(buffers)
        return features

    def _answer(self, task: Episodes, problems: Problems, train: bool) -> Tensor:
        both = tree_map(lambda *parts: torch.cat(parts, 1), problems.data["support"], problems.data["query"])
        support, query = self.embed(task, both, train).tensor_split([problems.data["support_labels"].shape[1]], 1)
        ways = self.train_size(task).ways if train else task.size.ways
        return self.logit_scale * self.logits(support.unflatten(1, (ways, -1)), query)
