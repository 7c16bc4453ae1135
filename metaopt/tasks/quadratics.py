"""Random least-squares problems."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from metaopt.arguments import Count, Split, checked
from metaopt.draws import Draws
from metaopt.kernels.backend import cpu_kernel, fusing_on_cpu
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers
from metaopt.tasks.base import Batch, Problems, Task

_ENTRIES_AT_ONCE = 2**21
_MOST_FUSED = 32  # Dimensions. Beyond them, a library's products win.


class Quadratics(Task):
    """f(θ) = ‖Wθ − y‖², with W square, from θ ~ N(0, 0.01²).

    Andrychowicz et al. 2016 draw W and y from U[0, 1) in their code, and from N(0, 1) in their text.
    """

    @checked
    def __init__(
        self,
        dimension: Annotated[Count, Field(le=10_000)] = 10,
        distribution: Literal["uniform", "gaussian"] = "uniform",
    ) -> None:
        self.dimension, self.distribution = dimension, distribution
        self.layout = Layout({"theta": (dimension,)})

    @property
    def rows_at_once(self) -> int:
        return max(1, min(super().rows_at_once, _ENTRIES_AT_ONCE // self.dimension**2))

    def sample(self, draws: Draws, split: Split) -> Problems:
        draw, n = Draws.uniform if self.distribution == "uniform" else Draws.normal, self.dimension
        data = {"W": draw(draws.fork("W"), n, n), "y": draw(draws.fork("y"), 1, n)}
        return Problems(draws, split, {name: x.to(self.dtype) for name, x in data.items()})

    def initial_params(self, draws: Draws) -> Tensor:
        return 0.01 * draws.normal(self.dimension).to(self.dtype)

    def loss(self, params: Tensor, buffers: Buffers, batch: Batch) -> tuple[Tensor, Buffers]:
        return self.gradient(params, buffers, batch, differentiable=True)[0], buffers

    def gradient(
        self, params: Tensor, buffers: Buffers, batch: Batch, differentiable: bool = False
    ) -> tuple[Tensor, Tensor, Buffers]:
        """In closed form, since autograd's overhead would be most of a step."""
        matrix, theta = batch["W"], params.detach() if params.requires_grad and not differentiable else params
        if self.dimension <= _MOST_FUSED and not differentiable and fusing_on_cpu(theta):
            loss, grad = cpu_kernel("quadratics").derivative(matrix, batch["y"], theta)
            return loss, grad, buffers
        residual = torch.baddbmm(batch["y"], theta.reshape(len(matrix), -1, self.dimension), matrix.mT, beta=-1)
        grad = torch.baddbmm(residual, residual, matrix, beta=0, alpha=2)
        return (residual * residual).sum(2).view(-1), grad.view_as(params), buffers
