"""Fitting a network to one split of a data set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.optimizee import Buffers, Network, Precision
from metaopt.tasks.base import Problems
from metaopt.tasks.supervised import Labelled, Supervised

Measure = Callable[[Tensor, Tensor], Tensor]  # As `Supervised.criterion`.

_HELD_OUT = {"train": "validation", "validation": "train", "test": "validation"}
_MOST_HELD_OUT = 10_000
_EXAMPLES_FOR_STATISTICS = 512


class Fitting(Supervised):
    """A problem is a fresh network and its own stream of batches, drawn with replacement from one split.

    As in Andrychowicz et al. 2016, an optimizer is meta-trained on the training split and scored by how well it fits
    the test split. `final_loss` is over the whole of that split, and `held_out_…` is measured on another.
    A subclass writes `count`, `examples` and `criterion`.
    """

    validation_metric = "mean_loss"

    def __init__(
        self, network: Network, input_shape: tuple[int, ...], outputs: int, batch_size: int, precision: Precision
    ) -> None:
        self.batch_size = batch_size
        inputs, _ = self.examples("train", torch.zeros(1, 2, dtype=torch.long))
        super().__init__(network, input_shape, outputs, precision, inputs)

    def count(self, split: str) -> int:
        raise NotImplementedError

    def examples(self, split: str, numbers: Tensor) -> tuple[Any, Any]:
        """The inputs and targets [problems, B, ...] with these numbers [problems, B]."""
        raise NotImplementedError

    def scored(self, split: str) -> Tensor:
        """The numbers of the examples that make up the whole split."""
        return torch.arange(self.count(split), device=self.device)

    def counted(self, targets: Any) -> Tensor:
        """How many terms a measure's mean over these targets [1, B, ...] has."""
        return torch.full((), tree_leaves(targets)[0].shape[1], device=self.device)

    def held_out_measures(self) -> dict[str, Measure]:
        return {"held_out_loss": self.criterion}

    def check_outputs(self, *shape: int) -> None:
        if self.optimizee.output_shape != shape:
            raise UserError(
                f"The optimizee gives outputs of shape {self.optimizee.output_shape} for each example, "
                f"and this task needs {shape}. Choose another optimizee."
            )

    @property
    def rows_at_once(self) -> int:
        return min(super().rows_at_once, self._fitting_beside(self.batch_size))

    @property
    def activations(self) -> int:
        return self.activations_of(self.batch_size)

    def batch(self, problems: Problems, step: int) -> Labelled:
        return self._draw(problems.draws.fork("batch", step), problems.split, self.batch_size)

    def held_out_batch(self, problems: Problems, step: int) -> Labelled:
        return self._draw(problems.draws.fork("held out", step), _HELD_OUT[problems.split], self.batch_size)

    def metrics(self, params: Tensor, buffers: Buffers, problems: Problems) -> dict[str, Tensor]:
        """Running statistics lag behind the weights, the more so the higher the rate, so they are measured anew."""
        split, other = problems.split, _HELD_OUT[problems.split]
        if self.optimizee.keeps_statistics:
            sample = self._draw(problems.draws.fork("statistics"), split, _EXAMPLES_FOR_STATISTICS)
            buffers = self.optimizee.fresh_statistics(params, buffers, sample.inputs)
        final = self._means({"final_loss": self.criterion}, params, buffers, split, None)
        return final | self._means(self.held_out_measures(), params, buffers, other, _MOST_HELD_OUT)

    def _fitting_beside(self, taken: int) -> int:
        """Rows × examples is bounded, and this is the one factor given the other."""
        return max(1, self.room.activations // (taken * self.optimizee.activations))

    def _draw(self, draws: Draws, split: str, size: int) -> Labelled:
        return Labelled(*self.examples(split, draws.integers(self.count(split), size)), train=True)

    def _means(
        self, measures: dict[str, Measure], params: Tensor, buffers: Buffers, split: str, most: int | None
    ) -> dict[str, Tensor]:
        numbers, count = self.scored(split)[:most], params.new_zeros((), dtype=torch.float64)
        sums = {name: params.new_zeros(len(params), dtype=torch.float64) for name in measures}
        at_once = self.room.examples * (1 if self.convolutional else 4)
        for part in numbers.split(min(at_once, self._fitting_beside(len(params)))):
            inputs, targets = self.examples(split, part[None])
            outputs, _ = self.optimizee(params, buffers, inputs, train=False)
            count += (terms := self.counted(targets))
            for name, measure in measures.items():
                sums[name] += terms * measure(outputs, targets).double().where(terms > 0, 0)
        return {name: (total / count).to(params.dtype) for name, total in sums.items()}
