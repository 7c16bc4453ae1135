"""What every task distribution is."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from metaopt import memory
from metaopt.arguments import Split
from metaopt.draws import Draws
from metaopt.errors import UserError
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers

Batch = Any


class Room(NamedTuple):
    """How much is worked on at once."""

    weights: int  # Over all rows.
    activations: int  # Over all rows and examples.
    examples: int  # When a convolutional network is scored on a whole split. Others take four times as many.


_FEW_ROWS, _MORE_ROOM = 6, 4
_CPU_ROOM = Room(2**18, 2**26, 500)
_GPU_ROOM = Room(2**22, 2**29, 10_000)  # The activations take 2 GiB, which a 16 GB card can spare.


class Problems(NamedTuple):
    """Problems drawn from a task. Each tensor has the problem axis first."""

    draws: Draws
    split: Split
    data: dict[str, Tensor]


class Task:
    """A distribution of problems. It keeps no state: everything random comes from the problems' `draws`.

    Parameters are [rows, P]. There may be several consecutive rows to a problem, which then share its batches.
    A subclass sets `layout` and writes `initial_params` and `loss`; one with data adds `sample` or `batch`.
    """

    layout: Layout
    device = torch.device("cpu")
    dtype = torch.float32
    criteria: tuple[str, ...] = ("final_loss", "mean_loss")  # Baselines are tuned for each. Lower is better.
    validation_metric = "final_loss"
    fingerprint: str | None = None  # Of the data.

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        if dtype not in (None, torch.float32, torch.float64):
            raise UserError(f"Weights cannot be {dtype}. Use float32 or float64, or the task's precision=bfloat16.")
        self.device, self.dtype = torch.device(device), dtype or self.dtype
        return self

    @property
    def frozen_digest(self) -> float:
        """Of the weights that the optimizee has besides its layout's."""
        return 0.0

    def class_keys(self, split: Split) -> list[int]:
        """A number for each class of a few-shot split, by which another copy of the data can recognise it."""
        return []

    @property
    def room(self) -> Room:
        return _CPU_ROOM if self.device.type == "cpu" else _GPU_ROOM

    @property
    def rows_at_once(self) -> int:
        """More rows than this are run in turns, which bounds memory. Large rows get more room, to keep threads busy."""
        weights, size = self.room.weights, self.layout.size
        return max(1, weights // size, min(_FEW_ROWS, _MORE_ROOM * weights // size))

    @property
    def activations(self) -> int:
        """A lower bound on the numbers that one row's gradient holds at once, besides the weights."""
        return 0

    def check_fits(self, what: str, numbers: int, remedy: str) -> None:
        memory.check_fits(what, numbers * self.dtype.itemsize, self.device, remedy)

    def check_second_derivative(self) -> None:
        """Refuses if the loss has none."""

    def sample(self, draws: Draws, split: Split) -> Problems:
        return Problems(draws, split, {})

    def initial_params(self, draws: Draws) -> Tensor:
        raise NotImplementedError

    def initial_buffers(self) -> Buffers:
        """One row of whatever the optimizee keeps beside its weights."""
        return {}

    def buffers_for(self, draws: Draws) -> Buffers:
        """Those that go with `initial_params(draws)`: one row, or one for each problem."""
        return self.initial_buffers()

    def batch(self, problems: Problems, step: int) -> Batch:
        return problems.data

    def held_out_batch(self, problems: Problems, step: int) -> Batch:
        """Data that no step trains on, where the task has any."""
        return self.batch(problems, step)

    def loss(self, params: Tensor, buffers: Buffers, batch: Batch) -> tuple[Tensor, Buffers]:
        """Each row's loss, and the new buffers."""
        raise NotImplementedError

    def metrics(self, params: Tensor, buffers: Buffers, problems: Problems) -> dict[str, Tensor]:
        """Each row's scores, once it has been optimized."""
        return {"final_loss": self.loss(params, buffers, self.batch(problems, 0))[0]}

    def pictures(self, params: Tensor, problems: Problems) -> dict[str, Tensor]:
        """uint8 [rows, height, width, 3] for pictures.png: what each row was given, and its `result`."""
        return {}

    def gradient(
        self, params: Tensor, buffers: Buffers, batch: Batch, differentiable: bool = False
    ) -> tuple[Tensor, Tensor, Buffers]:
        """Each row's loss and gradient, and the new buffers."""
        differentiable = differentiable and params.requires_grad
        with torch.enable_grad():
            params = params if differentiable else params.detach().requires_grad_()
            loss, buffers = self.loss(params, buffers, batch)
            (grad,) = torch.autograd.grad(loss.sum(), params, create_graph=differentiable)
        return loss if differentiable else loss.detach(), grad, buffers

    def shown(self, grad: Tensor, problems: Problems, steps: Tensor) -> Tensor:
        """The gradient as the rule gets it, after that many steps [rows, 1]."""
        return grad

    def hessian(self, params: Tensor, buffers: Buffers, batch: Batch, differentiable: bool = False) -> Tensor:
        """[rows, P, P]."""
        differentiable = differentiable and params.requires_grad
        with torch.enable_grad():
            params = params if differentiable else params.detach().requires_grad_()
            entries = self.gradient(params, buffers, batch, differentiable=True)[1].sum(0)
            lines = [torch.autograd.grad(x, params, retain_graph=True, create_graph=differentiable)[0] for x in entries]
        return torch.stack(lines, 1)
