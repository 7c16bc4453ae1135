"""Two-dimensional test surfaces, on which an optimizer's path can be drawn."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from metaopt.arguments import checked
from metaopt.draws import Draws
from metaopt.optimizees.layout import Layout
from metaopt.optimizees.optimizee import Buffers
from metaopt.tasks.base import Batch, Task


class _Shape(NamedTuple):
    height: Callable[[Tensor, Tensor], Tensor]  # The least is 0.
    start: tuple[float, float]
    view: tuple[tuple[float, float], tuple[float, float]]


def _beale(x: Tensor, y: Tensor) -> Tensor:
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


_SHAPES = {
    "ravine": _Shape(lambda x, y: x**2 / 2 + 50 * y**2, (-4, 1), ((-5, 2), (-1.5, 1.5))),
    "saddle": _Shape(lambda x, y: x**2 + (y**2 - 1) ** 2, (-1.5, 0.01), ((-2, 1), (-1.5, 1.5))),
    "rosenbrock": _Shape(lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2, (-1.2, 1), ((-2, 2), (-1, 3))),
    "beale": _Shape(_beale, (1, 1.5), ((-1, 4.5), (-1.5, 2))),
}


class Surface(Task):
    """Problems differ only in their start, which lies within about 0.002 of a fixed point."""

    @checked
    def __init__(self, shape: Literal["ravine", "saddle", "rosenbrock", "beale"]) -> None:
        self.shape = _SHAPES[shape]
        self.layout = Layout({"point": (2,)})

    def initial_params(self, draws: Draws) -> Tensor:
        offsets = 0.002 * draws.normal(2).to(self.dtype)
        return torch.stack([x + at for x, at in zip(offsets.unbind(1), self.shape.start, strict=True)], 1)

    def loss(self, params: Tensor, buffers: Buffers, batch: Batch) -> tuple[Tensor, Buffers]:
        return self.shape.height(*params.unbind(1)), buffers

    def contours(self, points: int = 120) -> dict[str, list[float]]:
        x, y = (torch.linspace(low, high, points) for low, high in self.shape.view)
        return {"x": x.tolist(), "y": y.tolist(), "loss": self.shape.height(x, y[:, None]).tolist()}
