"""N-way K-shot episodes."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from metaopt.arguments import Count, Split, checked
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.conv4 import Conv4
from metaopt.optimizees.optimizee import Buffers, Mode, Network, Precision
from metaopt.tasks.base import Problems
from metaopt.tasks.classification import Classification, accuracy, cross_entropy
from metaopt.tasks.supervised import Labelled

BatchNorm = Literal["support", "transductive", "frozen"]
_PIXELS_AT_ONCE = 2**21
_CONV4: Callable[..., nn.Module] = Conv4  # It checks for itself that its inputs are images.


class Size(NamedTuple):
    ways: int
    shots: int
    queries: int  # A class.


class Episodes(Classification):
    """A problem has a support set to train on and a query set to be scored on. A subclass writes `draw`.

    Each step takes the whole support set, or `batch_size` of its images at random. `batch_norm` says which statistics
    normalise the queries when they are scored:

    - `support`: the running ones that the support steps left. Meta-training uses the queries' own, as Ravi &
      Larochelle do.
    - `transductive`: the queries' own, as MAML does. Each answer then depends on the other queries.
    - `frozen`: those of a pre-trained start, which the support steps use too.

    Inputs that are not floats of `input_shape` need an `example` of them, [1, 2, ...].
    """

    criteria = ("error",)
    validation_metric = "error"

    @checked
    def __init__(
        self,
        input_shape: tuple[int, ...],
        network: Network = _CONV4,
        ways: Count = 5,
        shots: Count = 1,
        queries: Count = 15,
        train_shots: Count | None = None,
        train_queries: Count | None = None,
        batch_size: Count | None = None,
        batch_norm: BatchNorm = "support",
        precision: Precision = "float32",
        example: Any = None,
    ) -> None:
        if ways < 2:
            raise UserError("An episode needs at least two classes. Set task.ways to 2 or more.")
        super().__init__(network, input_shape, ways, precision, example)
        self.input_shape, self.batch_size, self.batch_norm = input_shape, batch_size, batch_norm
        self.size = Size(ways, shots, queries)
        self.train_size = Size(ways, train_shots or shots, train_queries or queries)
        for name, layer in self.optimizee.module.named_modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not (
                layer.track_running_stats or self.transductive
            ):
                raise UserError(
                    f"The optimizee's layer '{name}' keeps no running statistics, so each query's answer depends on "
                    "the others. Set task.batch_norm=transductive, or give the layer track_running_stats=True."
                )

    def draw(self, draws: Draws, split: Split, size: Size) -> dict[str, Tensor]:
        """`support` and `query`, [problems, ways·count, ...], each in the order of its labels 0 … ways − 1."""
        raise NotImplementedError

    def classes(self, split: Split) -> int | None:
        """How many classes the split has. A task that knows also gives each episode's `classes` from `draw`."""
        return None

    def check(self, split: Split, size: Size) -> None:
        """Refuses episodes that the split cannot give."""

    def check_logits(self) -> None:
        """Methods that adapt weights need one for each class. Learners leave the last layer out."""
        shape = self.optimizee.output_shape
        if len(shape) != 1 or shape[0] < self.size.ways:
            raise UserError(
                f"The optimizee gives outputs of shape {shape} for each example, and an episode has "
                f"{self.size.ways} classes. Give it that many outputs, or change task.ways."
            )

    @property
    def transductive(self) -> bool:
        return self.batch_norm == "transductive"

    @property
    def scoring_mode(self) -> Mode:
        return "batch_norm" if self.transductive else False

    @property
    def rows_at_once(self) -> int:
        examples = self.size.ways * max(self.train_size[1:])
        if not self.convolutional:
            return max(1, min(super().rows_at_once, self.room.activations // (examples * self.optimizee.activations)))
        pixels = examples * math.prod(self.input_shape[-2:])
        return max(1, _PIXELS_AT_ONCE * (1 if self.device.type == "cpu" else 4) // pixels)

    @property
    def activations(self) -> int:
        ways, shots, _ = self.train_size
        return self.activations_of(min(ways * shots, self.batch_size or ways * shots))

    def sample(self, draws: Draws, split: Split, size: Size | None = None) -> Problems:
        size = size or (self.train_size if split == "train" else self.size)
        labels = torch.arange(size.ways, device=self.device).expand(len(draws), -1)
        counts = {"support_labels": size.shots, "query_labels": size.queries}
        data = self.draw(draws, split, size) | {name: labels.repeat_interleave(n, 1) for name, n in counts.items()}
        return Problems(draws, split, data)

    def batch(self, problems: Problems, step: int) -> Labelled:
        inputs, labels = problems.data["support"], problems.data["support_labels"]
        if self.batch_size and self.batch_size < labels.shape[1]:
            chosen = problems.draws.fork("batch", step).distinct(labels.shape[1], self.batch_size)
            each = torch.arange(len(labels), device=self.device)[:, None]
            inputs, labels = tree_map(lambda x: x[each, chosen], (inputs, labels))
        return Labelled(inputs, labels, train=self.batch_norm != "frozen")

    def held_out_batch(self, problems: Problems, step: int) -> Labelled:
        return Labelled(problems.data["query"], problems.data["query_labels"], train=self.batch_norm != "frozen")

    def metrics(self, params: Tensor, buffers: Buffers, problems: Problems) -> dict[str, Tensor]:
        return self.judge(self.optimizee(params, buffers, problems.data["query"], self.scoring_mode)[0], problems)

    def judge(self, logits: Tensor, problems: Problems) -> dict[str, Tensor]:
        labels = problems.data["query_labels"]
        right = accuracy(logits, labels)
        return {"accuracy": right, "error": 1 - right, "query_loss": cross_entropy(logits, labels)}
